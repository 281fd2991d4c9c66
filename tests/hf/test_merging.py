"""Merging PEFT's adapters into packed weights. PEFT's own merge into a dense copy is the oracle."""

import copy
import pickle
import re
import warnings

import pytest
import torch
from helpers import relative_error, with_lora
from tiny_models import logits, packed, snapshot, tiny
from torch import nn

from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, quantize_

pytestmark = pytest.mark.filterwarnings("ignore:merging into")

NVFP4, INT8 = MXConfig(round_scales_to_power_of_2=False), MXConfig(elem_dtype="int8")
CONFIGS = [
    MXConfig(),
    MXConfig(scale_rounding="floor", stochastic_casting=True),
    MXConfig(elem_dtype="fp6_e2m3", block_size=64, hadamard=True, activation_dtype="int8"),
    NVFP4,
    Float8Config(),
    Float8Config(granularity="tensor", round_scales_to_power_of_2=True),
]


@pytest.fixture(scope="module")
def peft(oracle):
    return oracle("peft")


def quantized(config, kind="llama", dtype=torch.float32, filter_fn=None):
    quantize_(model := tiny(kind, dtype, num_hidden_layers=1), config, filter_fn)
    return model


def values(model, names):
    return torch.cat([model.get_parameter(name).dequantize().flatten() for name in names])


def merged_exactly(model):
    dequantize_(model := copy.deepcopy(model))
    return model.merge_and_unload()


def assert_merges(model, tolerance=0.1):
    """The merged model is packed, and far nearer to the adapted one than the base is."""
    wanted = logits(model)
    with model.disable_adapter():
        base = logits(model)
    count, merged = len(packed(model)), model.merge_and_unload()
    assert len(packed(merged)) >= count > 0
    assert (logits(merged) - wanted).norm() < tolerance * (base - wanted).norm()
    return merged


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_zero_adapter_changes_no_byte_and_says_nothing(peft, config):
    before = snapshot(model := quantized(config, dtype=torch.bfloat16))
    model = with_lora(peft, model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert snapshot(model.merge_and_unload()) == before


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_an_update_far_below_the_step_is_kept_and_its_cost_reported(peft, hf, tmp_path, config):
    names = list(packed(model := quantized(config)))
    before = values(model, names)
    model = with_lora(peft, model, init_lora_weights=False, lora_alpha=0.1)
    update = values(merged_exactly(model), names) - before
    assert update.std() < before.std() / 80  # A four-bit step is about a third of the weights' spread.

    with pytest.warns(UserWarning, match="merging into 7 packed weights") as caught:
        merged = model.merge_and_unload()
    change = values(merged, names) - before
    kept, error = float(change @ update / (update @ update)), float((change - update).norm() / before.norm())
    assert kept == pytest.approx(1, abs=0.1) and error < 0.04  # Nearest rounding keeps nothing.
    (message,) = [str(warning.message) for warning in caught if "merging into" in str(warning.message)]
    truth = [float(change.count_nonzero() / len(change)), kept, float(update.norm() / before.norm()), error]
    assert [float(x) / 100 for x in re.findall(r"([\d.]+)%", message)] == pytest.approx(truth, rel=0.02)
    for weight in packed(merged).values():
        assert (weight.format, weight.activations) == (config.weight_format, config.activation_format)
    hf.save(merged, tmp_path)
    assert snapshot(hf.load(tmp_path)) == snapshot(merged)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_an_update_that_dwarfs_the_weight_costs_what_quantizing_does(peft, config):
    names = list(packed(model := quantized(config)))
    model = with_lora(peft, model, init_lora_weights=False, lora_alpha=100)
    exact = merged_exactly(model)
    wanted = values(exact, names)
    quantize_(exact, config)
    error = relative_error(values(model.merge_and_unload(), names), wanted)
    assert error < 1.15 * relative_error(values(exact, names), wanted)


@pytest.mark.parametrize("config", [MXConfig(), NVFP4, MXConfig(elem_dtype="q5_0"), Float8Config()], ids=str)
def test_rows_that_the_adapter_leaves_alone_keep_their_bytes(peft, config):
    quantize_(model := nn.Sequential(nn.Linear(70, 64)), config)  # no transformers model, and a ragged block
    old, model = model[0].weight, with_lora(peft, model, init_lora_weights=False, lora_alpha=0.2)
    model.base_model.model[0].lora_B["default"].weight.data[:40] = 0
    new = model.merge_and_unload()[0].weight
    assert torch.equal(new.qdata[:40], old.qdata[:40]) and torch.equal(new.packed.scale[:40], old.packed.scale[:40])
    assert not torch.equal(new.qdata[40:], old.qdata[40:])


@pytest.mark.parametrize("alpha", [0.2, 50])
def test_nvfp4_siblings_keep_one_tensor_scale(peft, alpha):
    attention = (model := quantized(NVFP4)).model.layers[0].self_attn
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    old = [layer.weight for layer in layers]
    model = with_lora(peft, model, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=alpha)
    model.merge_adapter()
    (scale,) = {float(layer.weight.tensor_scale) for layer in layers}
    assert (scale == old[0].tensor_scale) == (alpha < 1)
    assert list(map(torch.equal, (layer.weight for layer in layers), old)) == [False, True, False]
    model.unmerge_adapter()
    assert len({float(layer.weight.tensor_scale) for layer in layers}) == 1
    assert all(torch.equal(layer.weight, weight) for layer, weight in zip(layers, old, strict=True))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_mixed_formats_conv1d_and_dora(peft, kind, options):
    model = quantized(Float8Config(), kind, filter_fn=lambda _, name: "o_proj" in name or "fc" in name)
    quantize_(model, INT8)
    formats = {name: weight.format for name, weight in packed(model).items()}
    # PEFT works out fan_in_fan_out for dense layers, and people rely on that.
    model = with_lora(peft, model, init_lora_weights=False, fan_in_fan_out=bool(options) and kind == "gpt2", **options)
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= torch.linspace(0.5, 2, len(parameter))
    assert {name: weight.format for name, weight in packed(assert_merges(model)).items()} == formats


def test_experts(peft):
    options = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
    with pytest.warns(UserWarning, match="merging into 2 packed weights"):
        assert_merges(with_lora(peft, quantized(INT8, "gpt_oss"), init_lora_weights=False, lora_alpha=40, **options))


def test_a_packed_head_is_untied_only_if_it_changes(peft, hf, tmp_path):
    before = snapshot(model := quantized(INT8, filter_fn=lambda *_: True))
    model = with_lora(peft, model, target_modules=["lm_head"]).merge_and_unload()
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.config.tie_word_embeddings
    merged = assert_merges(with_lora(peft, model, target_modules=["lm_head"], init_lora_weights=False))
    assert [name for name, state in snapshot(merged).items() if state != before[name]] == ["lm_head.weight"]
    hf.save(merged, tmp_path)
    assert torch.equal(logits(hf.load(tmp_path)), logits(merged)) and not merged.config.tie_word_embeddings


def test_a_packed_embedding_needs_pefts_layer_named(peft):
    config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False, lora_alpha=0.2)
    model = quantized(INT8, filter_fn=lambda *_: True)
    with pytest.raises(TypeError, match="_register_custom_module"):
        peft.get_peft_model(model, config)
    config._register_custom_module({nn.Embedding: peft.tuners.lora.Embedding})
    assert_merges(peft.get_peft_model(model, config))


def test_several_adapters_unmerge_to_the_old_bytes(peft):
    model = with_lora(peft, quantized(INT8), init_lora_weights=False)
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True))
    model.base_model.set_adapter(["default", "second"])
    before = snapshot(model)
    model.merge_adapter(["default"]), model.merge_adapter(["second"])
    assert snapshot(model) != before
    model.unmerge_adapter()
    assert snapshot(model) == before
    assert_merges(model)


@pytest.mark.parametrize("how", ["quantized last", "quantized again", "copied", "pickled"])
def test_the_order_of_steps_does_not_matter(peft, how):
    model = with_lora(peft, tiny(dtype=torch.float32, num_hidden_layers=1), init_lora_weights=False)
    if how == "quantized again":
        quantize_(model, MXConfig()), dequantize_(model)
    quantize_(model, INT8)
    model = {"copied": copy.deepcopy, "pickled": lambda m: pickle.loads(pickle.dumps(m))}.get(how, lambda m: m)(model)
    with pytest.warns(UserWarning, match="merging into 7 packed weights"):
        assert {weight.elem_dtype for weight in packed(assert_merges(model)).values()} == {"int8"}


def test_merging_after_dequantizing_is_exact(peft):
    wanted = logits(model := with_lora(peft, quantized(MXConfig()), init_lora_weights=False))
    merged = merged_exactly(model)
    assert not packed(merged)
    torch.testing.assert_close(logits(merged), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_broken_adapter_changes_nothing(peft, safe_merge):
    model = with_lora(peft, quantized(NVFP4), target_modules=["q_proj"])
    (layer := model.get_base_model().model.layers[0].self_attn.q_proj).lora_B["default"].weight.data[0] = torch.nan
    before = snapshot(model)
    with pytest.raises(ValueError, match="broken"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert snapshot(model) == before and not layer.merged


def test_other_methods_merge_or_refuse(peft):
    before = snapshot(model := quantized(NVFP4, dtype=torch.bfloat16))
    assert snapshot(peft.get_peft_model(model, peft.VeraConfig(r=4)).merge_and_unload()) == before
    assert_merges(peft.get_peft_model(quantized(INT8), peft.VeraConfig(r=4, init_weights=False)))


@pytest.mark.parametrize("packed_first", [False, True])
@pytest.mark.parametrize("size", [1e-3, 0.3], ids=["short training", "long training"])
@pytest.mark.parametrize("method", ["LoHaConfig", "LoKrConfig", "IA3Config"])
def test_a_merge_that_bypasses_our_rounding_is_refused(peft, method, size, packed_first):
    model = nn.Sequential(nn.Linear(64, 64))
    if packed_first:
        quantize_(model, INT8)
    options = {"feedforward_modules": []} if method == "IA3Config" else {}
    model, x = peft.get_peft_model(model, getattr(peft, method)(target_modules=["0"], **options)), torch.randn(4, 64)
    quantize_(model, INT8, lambda module, fqn: fqn.endswith("base_layer"))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size
    before, expected = snapshot(model), model(x).detach()
    with pytest.raises(NotImplementedError, match="dequantize_"):
        model.merge_and_unload()
    assert snapshot(model) == before
    dequantize_(model)
    torch.testing.assert_close(model.merge_and_unload()(x), expected, atol=1e-4, rtol=1e-4)


def test_so_is_such_an_unmerge(peft):
    model = peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), peft.LoHaConfig(target_modules=["0"]))
    model.merge_adapter()
    quantize_(model, INT8)
    with pytest.raises(NotImplementedError, match="dequantize_"):
        model.unmerge_adapter()


def test_layers_over_other_weights_stay_pefts_own(peft, oracle):
    torchao = oracle("torchao.quantization")
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    quantize_(model[0], MXConfig()), torchao.quantize_(model[1], torchao.Int8WeightOnlyConfig())
    layers = with_lora(peft, model).base_model.model
    assert [type(layer).__name__ for layer in layers] == ["PackedLinear", "TorchaoLoraLinear", "Linear"]
    assert isinstance(layers[0].weight, MXTensor)
