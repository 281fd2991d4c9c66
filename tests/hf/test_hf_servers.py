"""Exports under the loading rules of vLLM and SGLang, which servers.py restates."""

import json
import re
from pathlib import Path

import pytest
import torch
from quantize import architectures
from safetensors.torch import load_file, save_file
from servers import VLLM, RefusedError, SGLang
from tiny_models import logits, packed, snapshot, tiny

from mxquant import Float8Config, MXConfig, MXTensor, cli, dequantize_, quantize_
from mxquant.config import quantize_weight

CT = "compressed-tensors"
MXFP4, MXFP6, MXFP8 = (MXConfig(elem_dtype=name) for name in ("fp4_e2m1", "fp6_e2m3", "fp8_e4m3"))
NVFP4, FP8 = MXConfig(round_scales_to_power_of_2=False), Float8Config(quantize_activations=True)
W6A6 = MXConfig(elem_dtype="fp6_e2m3", activation_dtype="fp6_e2m3")
UNTIED, ATTENTION = {"tie_word_embeddings": False}, r"attn\."
RELEASED = Path(__file__).parents[1] / "release" / "5a32b0d"


def quantized(kind, *steps, **changes):
    """A tiny model after each step: a config, or a config and a pattern for the modules that get it."""
    model = tiny(kind, **changes)
    with torch.no_grad():  # Siblings and experts of one size would share a tensor scale by chance.
        for index, weight in enumerate(model.parameters()):
            weight *= 1 + index % 3 if weight.dim() > 1 else 1
    for step in steps:
        config, pattern = step if isinstance(step, tuple) else (step, None)
        quantize_(model, config, pattern and (lambda _, fqn, pattern=pattern: bool(re.search(pattern, fqn))))
    return model


def matrices(model):
    """The model's matrices in float32, under the names that servers load them by."""
    found, mixtral = {}, model.config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, weight in model.named_parameters():
        values = weight.dequantize(torch.float32) if isinstance(weight, MXTensor) else weight.float()
        name = name.replace(".mlp.", ".block_sparse_moe.") if mixtral else name.replace("router.", "router.layer.")
        layer, _, leaf = name.rpartition(".")
        if values.dim() == 2:
            found[layer] = values
        elif values.dim() == 3 and model.config.model_type == "granitemoe" and not isinstance(weight, MXTensor):
            found[layer.replace("experts", "output_linear" if leaf == "down_proj" else "input_linear")] = values
        elif values.dim() == 3:
            names = [down] if leaf == "down_proj" else [gate, up]
            for index, expert in enumerate(values):
                found |= {f"{layer}.{index}.{n}": m for n, m in zip(names, expert.chunk(len(names)), strict=True)}
    return found


def assert_served(server, folder, model, rtol=1e-6):
    torch.testing.assert_close(server(folder).load(), matrices(model), rtol=rtol, atol=0)


def method(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


BOTH, ONLY_VLLM = (VLLM, SGLang), (VLLM,)
# name: the model, its steps, its settings, the servers that read it, and whether stock transformers does
CASES = {
    "nvfp4": ("llama", [NVFP4], {}, BOTH, True),
    "mxfp4": ("llama", [MXFP4], {}, ONLY_VLLM, True),
    "mxfp6": ("llama", [MXFP6], {}, ONLY_VLLM, True),
    "w6a8": ("llama", [MXConfig(elem_dtype="fp6_e2m3", activation_dtype="fp8_e4m3")], {}, ONLY_VLLM, True),
    "granite-mxfp6": ("granitemoe", [MXFP6], {}, ONLY_VLLM, False),
    "mxfp4-experts-alone": ("mixtral", [(MXFP4, "experts")], {}, ONLY_VLLM, True),
    "mxfp4-and-shared-experts": ("qwen2_moe", [(MXFP4, r"experts|expert\.")], {}, ONLY_VLLM, True),
    "nvfp4-float16": ("llama", [NVFP4], {"dtype": torch.float16}, BOTH, True),
    "fp8": ("llama", [Float8Config(granularity="tensor")], {}, BOTH, True),
    "first-layer-dense": ("llama", [(NVFP4, r"\.1\.")], {}, BOTH, True),
    "head": ("llama", [(NVFP4, "_proj|lm_head")], UNTIED, BOTH, True),
    "recipe": ("llama", [(FP8, r"0\.self_attn|lm_head"), (NVFP4, "mlp")], UNTIED, BOTH, True),
    "recipe-mx": ("llama", [(MXFP8, ATTENTION), MXFP4], {}, ONLY_VLLM, True),
    "recipe-float16": ("llama", [(FP8, ATTENTION), NVFP4], {"dtype": torch.float16}, BOTH, False),
    "qwen-mxfp4": ("qwen2_moe", [MXFP4], {}, ONLY_VLLM, True),
    "qwen-nvfp4": ("qwen2_moe", [NVFP4], {}, BOTH, False),
    "qwen-recipe": ("qwen2_moe", [(MXFP8, ATTENTION), MXFP4], {}, ONLY_VLLM, True),
    "qwen-experts-apart": ("qwen2_moe", [(FP8, r"0\.mlp\.experts"), NVFP4], {}, BOTH, False),
    "mixtral-dense-experts": ("mixtral", [(NVFP4, ATTENTION)], {}, BOTH, False),
    "mixtral-recipe": ("mixtral", [(FP8, ATTENTION), NVFP4], {}, BOTH, False),
    "granite-mxfp4": ("granitemoe", [MXFP4], {}, ONLY_VLLM, False),
    "granite-nvfp4": ("granitemoe", [NVFP4], {}, BOTH, False),
    "granite-fp8": ("granitemoe", [FP8], {}, BOTH, False),
    "granite-dense-experts": ("granitemoe", [(FP8, ATTENTION)], {}, BOTH, True),
}


@pytest.mark.parametrize("case", CASES)
def test_a_server_gets_the_models_weights_or_refuses(hf, tmp_path, recwarn, case):
    kind, steps, settings, servers, in_transformers = CASES[case]
    model = quantized(kind, *steps, **settings)
    hf.save(model, tmp_path, CT)
    assert any("only servers and hf.load" in str(warning.message) for warning in recwarn) != in_transformers
    for server in VLLM, SGLang:
        if server in servers:
            assert_served(server, tmp_path, model)
        else:
            with pytest.raises(RefusedError, match="no scheme"):
                server(tmp_path).load()
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
    if not in_transformers:
        with pytest.raises(ValueError, match="transformers would misread this model"):
            type(model).from_pretrained(tmp_path)
    hf.save(model, tmp_path)
    assert method(tmp_path) == (CT if in_transformers else "mxquant")


@pytest.mark.filterwarnings("ignore:only servers")
@pytest.mark.parametrize("kind", ["granitemoe", "mixtral"])
def test_each_expert_keeps_its_own_tensor_scale(hf, tmp_path, kind):
    model = quantized(kind, NVFP4)
    for name, stack in packed(model).items():
        if stack.dim() == 3:
            experts = [quantize_weight(expert * (1 + index), NVFP4) for index, expert in enumerate(stack.dequantize())]
            module, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(module), leaf, torch.nn.Parameter(torch.stack(experts), requires_grad=False))
    hf.save(model, tmp_path, CT)
    stored = load_file(tmp_path / "model.safetensors")
    scales = {float(t) for name, t in stored.items() if re.search(r"0\.block.*(w1|gate_proj)\.weight_global", name)}
    assert len(scales) == model.config.num_local_experts
    for server in BOTH:
        assert_served(server, tmp_path, model)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)


def test_the_rules_catch_what_the_last_release_wrote(hf):
    folder = RELEASED / "compressed_tensors_nvfp4"
    with pytest.raises(AssertionError, match="not close"):
        assert_served(VLLM, folder, hf.load(folder), rtol=0.01)
    with pytest.raises(RefusedError, match="share one"):
        SGLang(folder).load()


@pytest.mark.parametrize("folder", ["compressed_tensors_nvfp4", "save_pretrained_folder"])
def test_unequal_scales_never_reach_a_server(hf, tmp_path, folder):
    model = hf.load(RELEASED / folder)
    with pytest.raises(ValueError, match="_proj have different NVFP4 tensor scales"):
        hf.save(model, tmp_path / "out", CT)
    assert list(tmp_path.iterdir()) == []
    assert "different NVFP4 tensor scales" in hf.save(model, tmp_path).reason
    assert method(tmp_path) == "mxquant" and snapshot(hf.load(tmp_path)) == snapshot(model)
    dequantize_(model)
    quantize_(model, NVFP4)
    hf.save(model, tmp_path, CT)
    assert_served(VLLM, tmp_path, model)


@pytest.mark.parametrize("steps", [[(NVFP4, "q_proj|mlp")], [(FP8, "up_proj"), NVFP4], [(MXFP4, "v_proj"), NVFP4]])
def test_a_mixed_fused_layer_is_announced_and_stops_both_servers(hf, tmp_path, steps):
    with pytest.warns(UserWarning, match="vLLM and SGLang cannot load this checkpoint, as they fuse model.layers.0"):
        hf.save(quantized("llama", *steps), tmp_path)
    assert method(tmp_path) == CT  # transformers reads it.
    for server in BOTH:
        with pytest.raises(RefusedError):
            server(tmp_path).load()


@pytest.mark.parametrize(
    ("kind", "steps", "reason"),
    [
        ("granitemoe", [W6A6], "cannot load the packed experts.*only with dense or MXFP8 activations"),
        ("granitemoe", [Float8Config()], "quantized activations for FP8 experts"),
        ("granitemoe", [(MXFP8, "q_proj"), MXFP4], "they fuse"),
        ("gpt_oss", [MXFP4], "nn.Linear layers, and .*experts"),
        ("qwen2_moe", [(MXFP4, "expert_gate")], "only layers that servers keep dense"),
        ("llama", [(MXFP4, ".")], "embed_tokens.weight is not one"),
        ("qwen2_moe", [(MXConfig(activation_dtype="fp8_e4m3"), "expert_gate")], "servers keep .*expert_gate dense"),
    ],
)
def test_what_no_reader_takes_is_refused(hf, tmp_path, kind, steps, reason):
    with pytest.raises(ValueError, match=reason):
        hf.save(quantized(kind, *steps), tmp_path / "out", CT)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([(NVFP4, "q_proj"), NVFP4], "different NVFP4 tensor scales"),
        ([(MXConfig(activation_dtype="fp8_e4m3"), "up_proj"), MXFP4], "quantize their input differently"),
        ([Float8Config(granularity="tensor", quantize_activations=True)], "again to one FP8 scale"),
    ],
)
def test_what_a_server_would_misread_is_never_written(hf, tmp_path, steps, reason):
    model = quantized("llama", *steps)
    with pytest.raises(ValueError, match=reason):
        hf.save(model, tmp_path, CT)
    assert reason in hf.save(model, tmp_path).reason and method(tmp_path) == "mxquant"


def test_unequal_scales_are_found_under_any_name(hf, tmp_path):
    with pytest.raises(ValueError, match=r"SelfAttention\.k and .*SelfAttention\.q have different NVFP4"):
        hf.save(quantized("t5", (NVFP4, r"\.q$"), NVFP4), tmp_path, CT)


def test_an_encoder_that_sglang_builds_dense_is_refused(hf, oracle, tmp_path):
    architectures.build(oracle("transformers").Qwen3VLForConditionalGeneration, "").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"SGLang may build .* dense.*pass skip='visual'"):
        hf.quantize(tmp_path, NVFP4, format=CT)
    model = hf.quantize(tmp_path, NVFP4, format=CT, skip="visual")
    assert packed(model) and not any("visual" in name for name in packed(model))


@pytest.mark.parametrize(("config", "title"), [(MXFP4, "MXFP4"), (MXFP8, "MXFP8")])
def test_float16_is_refused_where_vllm_has_no_kernel(hf, tmp_path, config, title):
    tiny(dtype=torch.float16).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match=f"cannot run {title} in float16.*pass dtype='bfloat16'"):
        hf.quantize(tmp_path / "dense", config, format=CT)
    with pytest.raises(ValueError, match=f"cannot run {title} in float16"):
        hf.save(hf.load(tmp_path / "dense", config), tmp_path / "out", CT)
    hf.save(model := hf.quantize(tmp_path / "dense", config, format=CT, dtype="bfloat16"), tmp_path / "out", CT)
    assert_served(VLLM, tmp_path / "out", model)


def test_a_packed_gate_is_exported_dense(hf, tmp_path):
    model = quantized("qwen2_moe", MXFP4, (MXFP4, "shared_expert_gate"))
    assert isinstance(model.model.layers[0].mlp.shared_expert_gate.weight, MXTensor)
    hf.save(model, tmp_path)
    assert "model.layers.0.mlp.shared_expert_gate" in VLLM(tmp_path).ignore
    assert_served(VLLM, tmp_path, model)
    torch.testing.assert_close(logits(hf.load(tmp_path)), logits(model), rtol=0.05, atol=0.05)


def test_a_missing_expert_is_named(hf, tmp_path):
    with pytest.warns(UserWarning, match="only servers"):
        hf.save(quantized("granitemoe", MXFP4), tmp_path, CT)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "experts.1.up_proj" not in k}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.safetensors: the tensor .*experts\.1\.up_proj\.weight is missing"):
        hf.load(tmp_path)


def test_the_command_refuses_before_it_reads_a_weight(hf, tmp_path, monkeypatch, capsys):
    tiny("granitemoe").save_pretrained(tmp_path / "dense")
    command = ["quantize", str(tmp_path / "dense"), str(tmp_path / "out"), "--format", CT]
    with monkeypatch.context() as patch:
        patch.setattr("mxquant.checkpoint.stored.Stored.__getitem__", lambda *_: pytest.fail("a weight was read"))
        assert cli.main([*command, "--elem-dtype", "fp6_e2m3", "--activation-dtype", "fp6_e2m3"]) == 1
    assert "only with dense or MXFP8 activations" in capsys.readouterr().err
    assert cli.main([*command, "--nvfp4"]) == 0
    assert "warning: only servers" in capsys.readouterr().err
    assert_served(SGLang, tmp_path / "out", hf.load(tmp_path / "dense", NVFP4))


@pytest.mark.filterwarnings("ignore:only servers")
@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "Qwen3VLMoeForConditionalGeneration"])
def test_other_stacks_are_written_one_matrix_each(hf, oracle, tmp_path, name):
    model_class = getattr(oracle("transformers"), name)
    quantize_(
        model := architectures.build(model_class, "").eval(),
        NVFP4,
        lambda _, fqn: re.search(r"layers.*(_proj|experts)$", fqn),
    )
    hf.save(model, tmp_path, CT)
    served = {layer.partition("layers.")[2]: weight for layer, weight in VLLM(tmp_path).load().items()}
    layer, stack = next((n.partition("layers.")[2], w) for n, w in packed(model).items() if n.endswith("gate_up_proj"))
    expected = (stack.mT if name.startswith("Llama4") else stack).dequantize()[1].chunk(2)[1]
    torch.testing.assert_close(served[layer.replace("gate_up_proj", "1.up_proj")], expected)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
