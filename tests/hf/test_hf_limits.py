"""Wrong types and absurd counts in a folder's JSON get a quick error that names the file."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mutations import mutated, seeded
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, logits, tiny

from mxquant import MXConfig, quantize_

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def root(hf, tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    tiny(num_hidden_layers=1).save_pretrained(root / "shards", max_shard_size="60KB")
    tiny("vit").save_pretrained(root / "vit")
    for name, model, config, format in [
        ("experts", tiny("mixtral", num_local_experts=2), MXConfig(), None),
        ("nvfp4", tiny(num_hidden_layers=1), MXConfig(round_scales_to_power_of_2=False), None),
        ("own", tiny("gpt_oss", num_hidden_layers=1), MXConfig(), "mxquant"),
    ]:
        quantize_(model, config)
        hf.save(model, root / name, format)
    return root


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(num_hidden_layers=1e6), "num_hidden_layers is 1000000.0"),
        (dict(num_hidden_layers=float("inf")), "num_hidden_layers is inf"),
        (dict(num_hidden_layers="1000000"), "num_hidden_layers"),
        (dict(num_hidden_layers=[10**6]), "num_hidden_layers is 1000000"),
        (dict(num_hidden_layers=-1), "num_hidden_layers cannot be -1"),
        (dict(num_hidden_layers=True), "num_hidden_layers"),
        (dict(num_labels=1e9), "num_labels is 1000000000.0"),
        (dict(num_local_experts=10**6), "num_local_experts is 1000000"),
        (dict(num_experts=1e6), "num_local_experts"),
        (dict(num_experts_per_tok=1e6), "num_experts_per_tok is 1000000"),
        (dict(num_key_value_heads=10**9), "num_key_value_heads is 1000000000"),
        (dict(rms_norm_eps=float("nan")), "rms_norm_eps cannot be nan"),
        (dict(rope_parameters={"rope_type": "default", "rope_theta": "big"}), "TypeError"),
        (dict(model_type="llava", text_config={"num_hidden_layers": 1e6}), "num_hidden_layers is 1000000.0"),
        (dict(model_type="llava", vision_config={"num_attention_heads": 2**20}), "(heads is 1048576|not a multiple)"),
        (dict(model_type="t5gemma", encoder={"num_hidden_layers": 10**9}), "num_hidden_layers is 1000000000"),
        (dict(model_type="swin", depths=[2, 10**9]), "depths is 1000000000"),
        (dict(model_type="gpt_neo", attention_types=[[["global"], 10**9]]), "attention_types is 1000000000"),
        (dict(model_type="levit", image_size=10**9), "image_size is 1000000000"),
        pytest.param(dict(model_type="albert", inner_group_num=10**9), "over .* tensors", marks=pytest.mark.slow),
        (dict(model_type="gptj", max_position_embeddings=10**9, rotary_dim=8), "GB of buffers"),
        (dict(auto_map={"AutoConfig": "x"}, model_type=[]), "'model_type' must be a string"),
        (dict(architectures=7), "architectures|not iterable"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_absurd_configs(hf, root, tmp_path, changes, message):
    folder = shutil.copytree(root / "experts", tmp_path / "model")
    edit_json(folder / "config.json", lambda record: record.update(changes))
    with pytest.raises(ValueError, match=rf"(?s)config\.json: .*({message})"):
        hf.load(folder)


def test_whole_numbers_with_a_point_in_lists_and_nested_configs(hf):
    record = {"model_type": "clip", "text_config": {"hidden_size": 64.0, "eos_token_id": [2.0, 7.0]}, "notes": [1.0]}
    hf.folder.config._match_number_types(record)
    assert json.dumps(list(record.values())) == '["clip", {"hidden_size": 64, "eos_token_id": [2, 7]}, [1.0]]'


def test_large_numbers_that_cost_nothing_are_accepted(hf, root, tmp_path):
    folder = shutil.copytree(root / "shards", tmp_path / "model")
    notes = dict(max_position_embeddings=10**7, num_parameters=10**12, training={"num_steps": 1e6, "loss": None})
    edit_json(folder / "config.json", lambda record: record.update(notes))
    assert torch.equal(logits(hf.load(folder)), logits(hf.load(root / "shards")))


@pytest.mark.slow
def test_every_architectures_default_config_is_accepted(hf, oracle):
    limits, accepted = hf.folder.limits.Limits({}), 0
    for config_class in oracle("transformers").CONFIG_MAPPING.values():
        try:
            config = config_class()
        except Exception:  # It has no defaults, or needs another package.
            continue
        limits.check_json(config.to_dict())
        limits.check_config(config)
        accepted += 1
    assert accepted > 300


def assert_loads_or_names_a_file(hf, folder):
    try:
        model = hf.load(folder)
    except (ValueError, OSError) as error:
        assert str(folder) in str(error)
    else:
        assert not any(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        *(f"{model}/config.json" for model in ("shards", "vit", "experts", "own")),
        "shards/generation_config.json",
        "shards/model.safetensors.index.json",
    ],
)
@seeded(10)
@given(data=st.data())
def test_mutated_json(hf, root, name, data):
    file = root / name
    original = file.read_text()
    try:
        file.write_text(json.dumps(data.draw(mutated(json.loads(original)))))
        assert_loads_or_names_a_file(hf, file.parent)
    finally:
        file.write_text(original)


@pytest.mark.parametrize(("name", "key"), [("own", "mxquant"), ("nvfp4", "mxquant.origin")])
@seeded(10)
@given(data=st.data())
def test_mutated_metadata(hf, root, name, key, data):
    source, folder = root / name / "model.safetensors", root / f"mutated-{name}"
    shutil.copytree(source.parent, folder, dirs_exist_ok=True)
    with safe_open(source, "pt") as handle:
        record = data.draw(mutated(json.loads(handle.metadata()[key])))
    save_file(load_file(source), folder / source.name, {key: json.dumps(record)})
    assert_loads_or_names_a_file(hf, folder)
