"""A checkpoint is the whole folder: each file and tensor is applied, carried along or named, and never overwritten."""

import copy
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from file_faults import visible
from gguf_models import byte_level
from hypothesis import given
from hypothesis import strategies as st
from mutations import seeded
from safetensors.torch import load_file, save, save_file
from tiny_models import IDS, edit_json, logits, snapshot, tiny

from mxquant import Float8Config, MXConfig, cli, dequantize_, quantize_

PUBLISHED = Path(__file__).parent / "published"
HEAD = save({"v_head.weight": torch.ones(1, 64)})
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original(hf, tmp_path_factory):
    tiny(num_hidden_layers=1, vocab_size=640).save_pretrained(folder := tmp_path_factory.mktemp("original"))
    byte_level().save_pretrained(folder)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "src")


@pytest.fixture
def tokenizer_in(oracle):
    return oracle("transformers").AutoTokenizer.from_pretrained


def run(*arguments):
    return cli.main([str(argument) for argument in arguments])


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())


def all_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def from_pretrained(name, **options):
    quantize_(model := type(tiny()).from_pretrained(name, use_kernels=False, **options), MXConfig())
    return model


@pytest.mark.slow
def test_an_adapter_is_applied_or_refused(hf, oracle, source, tmp_path, capsys):
    peft = oracle("peft")
    hf.save(base := hf.load(source, MXConfig()), packed := tmp_path / "packed", "mxquant")
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    for folder in source, packed, tmp_path / "alone":
        tuned.save_pretrained(folder)
        for load in hf.load, hf.quantize:
            with pytest.raises(ValueError, match=r"holds a PEFT adapter \(adapter_config\.json\)"):
                load(folder, MXConfig())
        assert run("quantize", folder, tmp_path / "out") == 1 and "adapter_config.json" in capsys.readouterr().err
        options = {} if folder == packed else {"quantization_config": MXConfig()}
        plugged = oracle("transformers").AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)
        torch.testing.assert_close(logits(plugged), logits(tuned), rtol=0, atol=0.05)
        with tuned.disable_adapter():
            assert (logits(plugged) - logits(tuned)).abs().max() > 0.2
    with pytest.warns(UserWarning):
        merged = tuned.merge_and_unload()
    with pytest.raises(FileExistsError, match="holds an adapter"):  # It would be applied a second time.
        hf.save(merged, tmp_path / "alone")


def test_a_checkpoints_own_generate_is_used_if_trusted(hf, source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    fill(source, {"custom_generate/generate.py": b"def generate(*args, model, **kwargs):\n    return 'theirs'\n"})
    assert hf.load(source, trust_remote_code=True).generate(IDS) == "theirs"
    assert hf.load(source).generate(IDS, max_new_tokens=1).shape == (2, 13)


COPIED = ["value_head.safetensors", "model_mtp.safetensors", "heads/reward.safetensors", "projector.bin", "a b/ü [1]"]
COPIED += ["README.md", "LICENSE", "code/x.py", "preprocessor_config.json", "vocab.txt", "lora/adapter_model.bin"]
LEFT = ["model.fp16.safetensors", "pytorch_model.bin", "onnx/model.onnx", "optimizer.pt", ".env", "code/.token"]
TENSORS = ["mtp.fc.weight", "v_head.summary.bias", "model.layers.1.enorm.weight", "model.layers.0.self_attn.gain"]
KEYS = {"notes": {"a": [1, None]}, "max_length": 77, "_private": 1, "attn_implementation": "eager", "empty": None}
KEYS |= {"architectures": ["LlamaWithValueHead"]}


@pytest.mark.slow
@seeded(12)
@given(
    files=st.dictionaries(st.sampled_from(COPIED + LEFT), st.binary(max_size=8), min_size=4),
    tensors=st.sets(st.sampled_from(TENSORS)),
    keys=st.sets(st.sampled_from(sorted(KEYS))),
    load=st.sampled_from(["load", "quantize", "copy", "from_pretrained", "plugin"]),
    format=st.sampled_from([None, "mxquant"]),
    overwrite=st.sampled_from([None, True]),
)
def test_any_folder_survives_with_nothing_lost(
    hf, original, tmp_path_factory, files, tensors, keys, load, format, overwrite
):
    root = tmp_path_factory.mktemp("survives")
    fill(source := shutil.copytree(original, root / "source"), files)
    extra = {name: torch.arange(4.0) + len(name) for name in tensors}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    edit_json(source / "config.json", lambda record: record.update({key: KEYS[key] for key in keys}))
    model = {
        "load": lambda: hf.load(source, MXConfig()),
        "quantize": lambda: hf.quantize(source, "mxfp4"),
        "copy": lambda: copy.deepcopy(hf.load(source, MXConfig())),
        "from_pretrained": lambda: from_pretrained(source),
        "plugin": lambda: type(tiny()).from_pretrained(source, quantization_config=MXConfig(), use_kernels=False),
    }[load]()
    left = hf.save(model, out := root / "out", format, overwrite=overwrite).not_copied

    saved = visible(out)
    for name, data in files.items():
        is_named = name in left or name.partition("/")[0] in left
        assert (saved.get(name) == data) != is_named, name
        assert is_named == (name in LEFT), name
    assert all(torch.equal(load_file(out / "model.safetensors")[name], extra[name]) for name in extra)
    assert {key: json.loads(saved["config.json"]).get(key, ...) for key in keys} == {key: KEYS[key] for key in keys}
    assert saved["chat_template.jinja"].decode() == byte_level().chat_template
    again = hf.load(out)
    assert not hf.save(again, root / "again", format, overwrite=overwrite).not_copied
    assert snapshot(again) == snapshot(model)
    assert not {name for name, _ in visible(root / "again").items() ^ saved.items()}


def test_extra_weights_get_an_index_that_keeps_servers_from_loading_them(hf, source, tmp_path):
    fill(source, {"value_head.safetensors": HEAD})
    assert run("quantize", source, out := tmp_path / "out", "--elem-dtype", "mxfp4") == 0
    assert (out / "value_head.safetensors").read_bytes() == HEAD
    assert set(json.loads((out / INDEX).read_text())["weight_map"].values()) == {"model.safetensors"}


@pytest.mark.filterwarnings("ignore:GGUF has no place")
def test_what_a_file_or_a_part_of_the_model_cannot_hold_is_named(hf, source, tmp_path):
    fill(source, {"value_head.safetensors": HEAD})
    save_file(load_file(source / "model.safetensors") | {"mtp.bias": torch.ones(2)}, source / "model.safetensors")
    model = hf.load(source, MXConfig())
    for part, name in (model, "out.gguf"), (model.model, "decoder"):
        assert hf.save(part, tmp_path / name).not_copied == ("value_head.safetensors", "mtp.bias")


@pytest.mark.filterwarnings("ignore:.*stays? unquantized")
@pytest.mark.parametrize(("name", "format"), [("modelopt-llama", None), ("modelopt-qwen3_moe", "mxquant")])
def test_calibrated_scales_are_kept(hf, tmp_path, name, format):
    folder = shutil.copytree(PUBLISHED / name, tmp_path / "source")
    scales = {k: v for k, v in all_tensors(folder).items() if k.endswith(("input_scale", "k_scale", "v_scale"))}
    model = copy.deepcopy(hf.load(folder))
    hf.save(model, tmp_path / "out", format)
    hf.save(hf.load(tmp_path / "out"), tmp_path / "again", format)
    hf.save(model, folder, format)
    for saved in tmp_path.iterdir():
        assert len(scales) > 6 and all(torch.equal(all_tensors(saved)[key], scales[key]) for key in scales)
        assert not scales.keys() & json.loads((saved / INDEX).read_text())["weight_map"].keys()


@pytest.mark.filterwarnings("ignore:.*stays? unquantized")
def test_a_pickled_model_does_not_take_its_own_experts_for_extra_tensors(hf, tmp_path):
    hf.save(model := hf.load(PUBLISHED / "modelopt-granitemoe"), tmp_path / "loaded", "mxquant")
    hf.save(pickle.loads(pickle.dumps(model)), tmp_path / "pickled", "mxquant")
    assert all_tensors(tmp_path / "pickled").keys() == all_tensors(tmp_path / "loaded").keys()


def describe(tokenizer):
    added = {
        index: (token.content, token.special, token.lstrip) for index, token in tokenizer.added_tokens_decoder.items()
    }
    return tokenizer.special_tokens_map, added, tokenizer.chat_template, tokenizer("a <pad> b<new>")["input_ids"]


@pytest.mark.parametrize("older_file", [None, "added_tokens.json", "ignored"])
def test_the_carried_tokenizer_is_the_same_and_gives_way_to_the_users(hf, source, tmp_path, tokenizer_in, older_file):
    special = {"pad_token": {"content": "<pad>", "lstrip": True}, "eos_token": "<s>"}
    fill(source, {"special_tokens_map.json": special, "additional_chat_templates/tools.jinja": b"tools"})
    if older_file:
        fill(source, {"added_tokens.json": {"<new>": len(byte_level())}})
    if older_file == "ignored":
        edit_json(source / "tokenizer_config.json", lambda record: record.update(added_tokens_decoder={}))
    out = tmp_path / "out"
    assert not hf.save(hf.load(source, MXConfig()), out).not_copied
    mine = tokenizer_in(out)
    assert describe(mine) == describe(tokenizer_in(source))
    assert (mine.pad_token == "<pad>") == (older_file != "ignored") and mine.chat_template["tools"] == "tools"
    mine.add_special_tokens({"pad_token": "<mine>", "eos_token": "</s>"})
    mine.save_pretrained(out)
    assert describe(tokenizer_in(out)) == describe(mine)


def test_a_save_replaces_the_earlier_models_files_and_none_of_the_users(hf, original, source, tmp_path, tokenizer_in):
    fill(source, {"value_head.safetensors": HEAD, "LICENSE": b"first", "README.md": b"first", "code.py": b"first"})
    hf.save(hf.load(source, MXConfig()), tmp_path / "first")
    out = shutil.copytree(tmp_path / "first", tmp_path / "out", copy_function=shutil.copyfile)  # without the dates
    fill(out, mine := {"README.md": b"mine", "notes.txt": b"mine"})
    second = shutil.copytree(original, tmp_path / "second")
    fill(
        second, {"LICENSE": b"second", "README.md": b"second", "notes.txt": b"second", "chat_template.jinja": b"second"}
    )
    model = hf.load(second, MXConfig())
    assert hf.save(model, out).not_copied == ("README.md", "notes.txt")
    assert (mine | {"LICENSE": b"second"}).items() <= visible(out).items()
    assert tokenizer_in(out).chat_template == "second"
    assert not {"value_head.safetensors", "code.py", INDEX} & visible(out).keys()

    byte_level(chat_template="mine").save_pretrained(out)
    before = visible(out)
    assert "tokenizer.json" in hf.save(model, out).not_copied and visible(out) == before


@pytest.mark.parametrize("record", [b"{", {"../src/config.json": "0", "notes.txt": "0", "heads": None}])
def test_a_damaged_record_of_copies_costs_no_file(hf, source, tmp_path, record):
    fill(out := tmp_path / "out", {".mxquant-copied.json": record, "notes.txt": b"mine", "heads/a": b"mine"})
    before = visible(out), visible(source)
    hf.save(hf.load(source, MXConfig()), out)
    assert before[0].items() < visible(out).items() and visible(source) == before[1]


def test_links_among_the_files(hf, source, tmp_path, capsys):
    fill(source, {"1_Pooling/config.json": b"mean", "modules.json": [{"path": "1_Pooling"}]})
    (farm := tmp_path / "farm").mkdir()
    for entry in source.iterdir():
        (farm / entry.name).symlink_to(entry)
    (farm / "gone.txt").symlink_to("nowhere")
    assert hf.save(hf.load(farm, MXConfig()), tmp_path / "out").not_copied == ("gone.txt",)
    assert visible(tmp_path / "out")["1_Pooling/config.json"] == b"mean"
    (source / "chat_template.jinja").unlink()
    assert run("quantize", farm, tmp_path / "other") == 1
    assert "chat_template.jinja is a link" in capsys.readouterr().err


def test_files_of_a_model_that_replaced_the_source_are_not_mixed_in(hf, source, tmp_path):
    model = hf.load(source, MXConfig())
    tiny("gpt2").save_pretrained(tmp_path / "other")
    shutil.copytree(tmp_path / "other", source, dirs_exist_ok=True)
    fill(source, {"value_head.safetensors": HEAD})
    assert hf.save(model, tmp_path / "out").not_copied == ("value_head.safetensors",)


def spellings(source):
    """Pairs of a name for the source, and one for a destination that holds its files."""
    home = source.parent
    (home / "link").symlink_to(source)
    shutil.copytree(source, home / "farm", copy_function=os.symlink)
    shutil.copytree(source, home / "hard", copy_function=os.link)
    (home / "alias.gguf").symlink_to(source / "model.safetensors")
    yield from [("~/src", "src"), ("src", "~/src"), ("link", "src"), ("src", "link/"), ("./src/../src", source)]
    yield from [("farm", "src"), ("src", "hard"), ("src", "alias.gguf")]


def test_no_spelling_of_a_path_replaces_the_source(hf, source, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    before = visible(source)
    for name, destination in spellings(source):
        assert run("quantize", name, destination, "--overwrite") == 1
        assert "is the model itself" in capsys.readouterr().err
        model = hf.load(name, MXConfig())
        for overwrite in None, True:
            with pytest.raises(ValueError, match="is the model itself"):
                hf.save(model, destination, overwrite=overwrite)
    for file in "model.safetensors", "config.json", "tokenizer.json":
        with pytest.raises(ValueError, match="is the model itself"):
            hf.save(model, source / file, "gguf")
    assert visible(source) == before
    for name in "model.gguf", "packed", "packed":  # Beside the source's files, nothing is replaced.
        hf.save(model, source / name)
    assert before.items() < visible(source).items() and not (source / "packed" / "packed").exists()


def test_no_way_of_making_the_model_replaces_the_source(hf, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded, before = hf.load("src", MXConfig()), visible(source)
    dequantize_(rounded := copy.deepcopy(loaded))
    inner = hf.load(".", MXConfig(), subfolder="src"), from_pretrained(tmp_path, subfolder="src")
    models = [loaded, loaded.model, copy.deepcopy(loaded), from_pretrained("src"), hf.quantize("src", "mxfp4"), *inner]
    pickled = pickle.loads(pickle.dumps(loaded))
    monkeypatch.chdir(source)
    for model, saver in itertools.product([*models, pickled], [hf.save, type(loaded).save_pretrained]):
        with pytest.raises(ValueError, match="is the model itself"):
            saver(model, ".")
    moved = source.rename(tmp_path / "moved")
    for model in *models, rounded:
        with pytest.raises(ValueError, match="is the model itself"):
            hf.save(model, moved)
    assert visible(moved) == before


def test_a_packed_source_is_replaced_only_if_no_dense_weight_is_lost(hf, source, tmp_path):
    hf.save(hf.load(source, MXConfig(), filter_fn=lambda _, name: "mlp" in name), out := tmp_path / "out")
    before = visible(out)
    hf.save(hf.load(out), out)
    with pytest.raises(ValueError, match="is the model itself"):
        hf.save(hf.load(out, MXConfig()), out)
    assert visible(out) == before


@pytest.mark.parametrize("settings", [{"top_p": 0.5}, {"temperature": 0.25, "length_penalty": 2.0}])
def test_generation_settings_without_effect_are_saved(hf, source, tmp_path, settings):
    edit_json(source / "generation_config.json", lambda record: record.update(settings))
    assert run("quantize", source, tmp_path / "command", "--elem-dtype", "mxfp4") == 0
    (model := hf.load(source, MXConfig())).save_pretrained(tmp_path / "theirs")
    model.generation_config.max_new_tokens = 5
    hf.save(model, tmp_path / "changed")
    for name in "command", "theirs", "changed":
        assert settings.items() <= json.loads((tmp_path / name / "generation_config.json").read_text()).items()


def test_an_absurd_vocabulary_is_refused_on_every_path(hf, source, tmp_path, capsys):
    edit_json(source / "config.json", lambda record: record.update(vocab_size=10**12))
    out = tmp_path / "out"
    quantizing = [("quantize", source, out, *flags) for flags in (["--gptq"], ["--bits", 5], ["--format", "gguf"])]
    for command in ("eval", source), ("generate", source, "a"), *quantizing:
        assert run(*command) == 1 and "config.json" in capsys.readouterr().err, command
    with pytest.raises(ValueError, match=r"config\.json.*embed_tokens"):
        hf.load(source, ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match=r"config\.json.*embed_tokens"):
        type(tiny()).from_pretrained(source, quantization_config=MXConfig(), use_kernels=False)


@pytest.mark.slow
@pytest.mark.parametrize("saver", ["save_pretrained", "mxquant", "compressed-tensors"])
def test_shards_do_not_repeat_the_metadata(hf, tmp_path, monkeypatch, saver):
    def saved(name, shard_bytes, config):
        quantize_(model := tiny(num_hidden_layers=12), config)
        monkeypatch.setattr("mxquant.hf.models.saving._SHARD_BYTES", shard_bytes)
        if saver == "save_pretrained":
            model.save_pretrained(tmp_path / name, max_shard_size=shard_bytes)
        else:
            hf.save(model, tmp_path / name, saver)
        return model, sorted((tmp_path / name).glob("*.safetensors"))

    _, (whole,) = saved("whole", 10**9, MXConfig(scale_rounding="floor"))
    model, shards = saved("shards", 20_000, MXConfig(scale_rounding="floor"))
    assert len(shards) > 10 and sum(shard.stat().st_size for shard in shards) < 1.01 * whole.stat().st_size
    assert snapshot(hf.load(tmp_path / "shards")) == snapshot(model)
    shutil.copyfile(saved("other", 20_000, MXConfig(scale_rounding="ceil"))[1][3], shards[3])
    with pytest.raises(ValueError, match="come from different checkpoints"):
        hf.load(tmp_path / "shards")


def test_the_memory_footprint_is_the_packed_size(hf, source):
    for model in hf.load(source, MXConfig()), from_pretrained(source):
        layers = (2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 128) * 17 // 32
        assert model.get_memory_footprint(return_buffers=False) == layers + 2 * (640 * 64 + 3 * 64)


@pytest.mark.slow
def test_trainer_evaluates_a_packed_model(hf, oracle, source, tmp_path):
    transformers, model = oracle("transformers"), hf.load(source, MXConfig(), dtype="float32")
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True)
    trainer = transformers.Trainer(model, arguments, eval_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(IDS, labels=IDS).loss.item())


def test_a_float8_layer_of_an_old_pickle_keeps_its_update_in_a_merge(hf, oracle):
    quantize_(base := torch.nn.Sequential(torch.nn.Linear(64, 64)), config := Float8Config())
    (marker := hf.models.plugin.MXQuantizationConfig()).requantize = config
    layer = oracle("peft.tuners.lora.torchao").TorchaoLoraLinear(
        base[0], "default", config=oracle("peft").LoraConfig(), r=2, get_apply_tensor_subclass=marker._requantize
    )
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-3)
    expected = layer(x := torch.randn(4, 64))
    layer.merge()
    torch.testing.assert_close(layer(x), expected)
