import copy
import json

import pytest
import torch
import torchao.quantization
from expecttest import assert_expected_inline
from tiny_models import IDS, logits, packed, snapshot, tiny
from torch import nn
from torchao.core.config import config_from_dict, config_to_dict
from torchao.quantization import FqnToConfig

from mxquant import Float8Config, MXConfig, MXTensor, gptq_, quantize_
from mxquant.quantize.recipes import recipe_of

pytestmark = pytest.mark.filterwarnings("error", "ignore:Config Deprecation", "ignore::DeprecationWarning")

FP4, FP6, INT8 = (MXConfig(elem_dtype=name) for name in ("fp4_e2m1", "fp6_e2m3", "int8"))
NVFP4 = MXConfig(round_scales_to_power_of_2=False)


def elements(model):
    return {name.removesuffix(".weight"): weight.elem_dtype for name, weight in packed(model).items()}


def mixed():
    rules = {"lm_head": INT8, r"re:.*\.(k_proj|down_proj)": FP6, "model.layers.1.mlp.down_proj": None}
    return FqnToConfig({**rules, "re:.*o_proj": Float8Config(), "_default": NVFP4})


@pytest.mark.parametrize("apply", [quantize_, lambda model, recipe: gptq_(model, recipe, [torch.randn(64, 32)])])
def test_a_compiled_model_has_the_names_of_the_one_inside(apply):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    summary = apply(torch.compile(model, backend="eager"), FqnToConfig({"0": INT8, "_default": FP4}))
    assert elements(model) == {"0": "int8", "1": "fp4_e2m1"} and summary.quantized == ("0.weight", "1.weight")


def test_keys_take_precedence_as_in_torchao():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(6)))
    theirs = copy.deepcopy(model)
    patterns = {"re:[0-3]": FP6, "re:[34]": None, r"re:[0-2]\.weight": MXConfig(elem_dtype="fp8_e4m3")}
    recipe = FqnToConfig({"_default": FP4, **patterns, "1": INT8, "0": FP6, "0.weight": FP4})
    summary = quantize_(model, recipe)
    torchao.quantization.quantize_(theirs, recipe, filter_fn=None)
    assert snapshot(model) == snapshot(theirs)
    assert elements(model) == {"0": "fp4_e2m1", "1": "int8", "2": "fp8_e4m3", "3": "fp6_e2m3", "5": "fp4_e2m1"}
    assert summary.skipped == {"4.weight": "dense in the recipe"}


@pytest.mark.parametrize("key", ["lm_head", "model.embed_tokens", "re:.*(head|tokens)"])
def test_naming_either_tied_weight_packs_both(hf, key):
    model = tiny()
    quantize_(model, FqnToConfig({key: INT8}))
    assert isinstance(model.lm_head.weight, MXTensor) and model.lm_head.weight is model.model.embed_tokens.weight
    assert len(packed(model)) == 1


def test_the_default_covers_what_one_config_would(hf):
    model, expected = tiny("mixtral"), tiny("mixtral")
    assert quantize_(model, FqnToConfig({"_default": FP4})) == quantize_(expected, FP4)
    assert snapshot(model) == snapshot(expected)


def test_filter_fn_narrows_a_recipe(hf):
    model = tiny()
    quantize_(model, mixed(), lambda _, fqn: ".0.mlp." in fqn)
    assert list(elements(model).values()) == ["fp4_e2m1", "fp4_e2m1", "fp6_e2m3"]


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"lm_head": INT8, "model.embed_tokens": None}, ValueError, "tied weights need one config.*elem_dtype='int8'"),
        ({"re:(": INT8}, ValueError, "'re:\\(' is not a valid regular expression"),
        ({"lm_head": torchao.quantization.Int8WeightOnlyConfig()}, TypeError, "'lm_head' needs.*Int8WeightOnlyConfig"),
        ({"lm_head": MXConfig}, TypeError, "the class MXConfig; call it"),
    ],
)
def test_a_bad_recipe_changes_nothing(hf, rules, error, message):
    model = tiny()
    with pytest.raises(error, match=message):
        quantize_(model, FqnToConfig({"_default": FP4, **rules}))
    assert not packed(model)


def test_a_key_that_matches_nothing_is_named(hf):
    with pytest.warns(UserWarning, match="matches the recipe's 'q_proj'. A key is a layer's whole name"):
        quantize_(tiny(), FqnToConfig({"q_proj": INT8, "_default": FP4}))


@pytest.mark.parametrize("stores_both", [False, True])
def test_loading_by_a_recipe_equals_quantizing_by_it(hf, tmp_path, stores_both):
    from safetensors.torch import save_file

    expected = tiny()
    expected.save_pretrained(tmp_path)
    if stores_both:
        state = {name: tensor.clone() for name, tensor in expected.state_dict().items()}
        save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    summary = quantize_(expected, mixed())
    for model in hf.load(tmp_path, mixed()), type(expected).from_pretrained(tmp_path, quantization_config=mixed()):
        assert snapshot(model) == snapshot(expected) and model.hf_quantizer.summary == summary
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(logits(model), logits(expected))
    hf.save(model, tmp_path / "out")
    again = hf.load(tmp_path / "out")
    assert snapshot(again) == snapshot(expected) and again.lm_head.weight is again.model.embed_tokens.weight


def test_load_takes_a_filter_fn(hf, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = hf.load(tmp_path, INT8, filter_fn=lambda _, fqn: "layers" not in fqn)
    assert elements(model) == {"model.embed_tokens": "int8"} and model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(TypeError, match="filter_fn picks the weights that a config applies to"):
        hf.load(tmp_path, filter_fn=lambda *_: True)


def test_gptq_gives_each_weight_its_format(hf):
    dense, rounded, model = (tiny(dtype=torch.float32) for _ in range(3))
    quantize_(rounded, mixed())
    gptq_(model, mixed(), [torch.randint(96, (16, 48))])
    assert {name: w.format for name, w in packed(model).items()} == {n: w.format for n, w in packed(rounded).items()}
    assert (logits(model) - logits(dense)).norm() < (logits(rounded) - logits(dense)).norm()


@pytest.mark.parametrize("how", ["quantize_", "gptq_", "load"])
def test_layers_that_servers_fuse_share_one_tensor_scale(hf, tmp_path, how):
    model = tiny(dtype=torch.float32)
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 3
    wanted = attention.k_proj.weight.abs().max() / 2688
    if how == "load":
        model.save_pretrained(tmp_path)
        model = hf.load(tmp_path, NVFP4)
    else:
        quantize_(model, NVFP4) if how == "quantize_" else gptq_(model, NVFP4, [IDS])
    scales = {name.split(".")[-2]: w.tensor_scale for name, w in packed(model.model.layers[0]).items()}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] == wanted != scales["o_proj"]
    assert scales["gate_proj"] == scales["up_proj"] != scales["down_proj"]
    assert len({scale.data_ptr() for scale in scales.values()}) == 7  # A write to one layer must not reach another.


def test_a_recipe_is_short_and_survives_json(hf):
    configs = {f"model.layers.{i}.mlp.up_proj": NVFP4 for i in (0, 1)} | {"model.layers.1.mlp.down_proj": FP6}
    recipe = recipe_of({**configs, "lm_head": INT8})
    assert_expected_inline(
        str(recipe),
        """\
FqnToConfig({
  'lm_head':
    MXConfig(elem_dtype='int8'),
  'model.layers.1.mlp.down_proj':
    MXConfig(elem_dtype='fp6_e2m3'),
  're:model\\.layers\\.(0|1)\\.mlp\\.up_proj':
    MXConfig(round_scales_to_power_of_2=False),
})""",
    )
    assert config_from_dict(json.loads(json.dumps(config_to_dict(recipe)))) == recipe
    assert set(quantize_(tiny(), recipe).quantized) == {f"{name}.weight" for name in (*configs, "model.embed_tokens")}
