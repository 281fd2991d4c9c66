"""Exports as vLLM's own loader reads them, and under SGLang's rules, which servers.py restates."""

import copy
import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch
from family_models import dense_model
from quantize import architectures
from safetensors.torch import load_file, save_file
from servers import RefusedError, SGLang, decode
from tiny_models import IDS, contents, edit_json, logits, packed, snapshot, tiny, word_tokenizer
from torchao.quantization import FqnToConfig

from mxquant import Float8Config, MXConfig, MXTensor, cli, dequantize_, gptq_, quantize_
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
    """The model's matrices in float32, with one for each projection of each expert."""
    weights = {
        name: w.dequantize(torch.float32) if isinstance(w, MXTensor) else w.float()
        for name, w in model.named_parameters()
    }
    return with_one_naming({name.removesuffix(".weight"): w for name, w in weights.items() if w.dim() > 1})


RENAMES = {
    "block_sparse_moe": "mlp",
    r"router(\.layer)?$": "gate",
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
    "w1$": "gate_proj",
    "w3$": "up_proj",
    "w2$": "down_proj",
}


def with_one_naming(matrices):
    """The model, its checkpoint and vLLM each have their own names for the parts of a mixture of experts."""
    found = {}
    for name, values in matrices.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if values.dim() < 3:
            found[name] = values
            continue
        experts, _, leaf = name.rpartition(".")
        names = ["down_proj"] if leaf == "down_proj" else ["gate_proj", "up_proj"]
        for index, expert in enumerate(values):
            found |= {f"{experts}.{index}.{n}": m for n, m in zip(names, expert.chunk(len(names)), strict=True)}
    return found


def assert_served(server, folder, model, rtol=1e-6, atol=0):
    torch.testing.assert_close(with_one_naming(server.load(folder)), matrices(model), rtol=rtol, atol=atol)


@pytest.fixture(params=["SGLang", pytest.param("vLLM", marks=pytest.mark.processes)])
def server(request):
    return SGLang if request.param == "SGLang" else request.getfixturevalue("vllm")


def method(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


BOTH, ONLY_VLLM = True, False
# name: the model, its steps, its settings, whether SGLang reads it as vLLM does, and whether stock transformers does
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
@pytest.mark.filterwarnings("ignore:only servers")
def test_vllm_gets_the_models_weights(hf, vllm, tmp_path, case):
    kind, steps, settings, _, _ = CASES[case]
    hf.save(model := quantized(kind, *steps, **settings), tmp_path, CT)
    assert_served(vllm, tmp_path, model)


@pytest.mark.parametrize("case", CASES)
def test_other_readers_get_the_models_weights_or_refuse(hf, tmp_path, recwarn, case):
    kind, steps, settings, in_sglang, in_transformers = CASES[case]
    model = quantized(kind, *steps, **settings)
    hf.save(model, tmp_path, CT)
    assert any("only servers and hf.load" in str(warning.message) for warning in recwarn) != in_transformers
    if in_sglang:
        assert_served(SGLang, tmp_path, model)
    else:
        with pytest.raises(RefusedError, match="no scheme"):
            SGLang.load(tmp_path)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
    if not in_transformers:
        with pytest.raises(ValueError, match="transformers would misread this model"):
            type(model).from_pretrained(tmp_path)
    hf.save(model, tmp_path)
    assert method(tmp_path) == (CT if in_transformers else "mxquant")


@pytest.mark.filterwarnings("ignore:only servers")
@pytest.mark.parametrize("kind", ["granitemoe", "mixtral"])
def test_each_expert_keeps_its_own_tensor_scale(hf, server, tmp_path, kind):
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
    assert_served(server, tmp_path, model)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)


def test_the_servers_misread_or_refuse_what_an_earlier_release_wrote(hf, vllm):
    folder = RELEASED / "compressed_tensors_nvfp4"
    with pytest.raises(AssertionError, match="not close"):
        assert_served(vllm, folder, hf.load(folder), rtol=0.01)
    with pytest.raises(RefusedError, match="share one"):
        SGLang.load(folder)


@pytest.mark.parametrize("folder", ["compressed_tensors_nvfp4", "save_pretrained_folder"])
def test_unequal_scales_never_reach_a_server(hf, server, tmp_path, folder):
    model = hf.load(RELEASED / folder)
    with pytest.raises(ValueError, match="_proj have different NVFP4 tensor scales"):
        hf.save(model, tmp_path / "out", CT)
    assert list(tmp_path.iterdir()) == []
    assert "different NVFP4 tensor scales" in hf.save(model, tmp_path).reason
    assert method(tmp_path) == "mxquant" and snapshot(hf.load(tmp_path)) == snapshot(model)
    dequantize_(model)
    quantize_(model, NVFP4)
    hf.save(model, tmp_path, CT)
    assert_served(server, tmp_path, model)


@pytest.mark.parametrize("steps", [[(NVFP4, "q_proj|mlp")], [(FP8, "up_proj"), NVFP4], [(MXFP4, "v_proj"), NVFP4]])
def test_a_mixed_fused_layer_is_announced_and_stops_both_servers(hf, server, tmp_path, steps):
    with pytest.warns(UserWarning, match="vLLM and SGLang cannot load this checkpoint, as they fuse model.layers.0"):
        hf.save(quantized("llama", *steps), tmp_path)
    assert method(tmp_path) == CT  # transformers reads it.
    with pytest.raises(RefusedError, match=r"different quantization schemes|in load_weights|no target matches"):
        server.load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "steps", "reason"),
    [
        ("granitemoe", [W6A6], "cannot load the packed experts.*only with dense or MXFP8 activations"),
        ("granitemoe", [Float8Config()], "quantized activations for FP8 experts"),
        ("granitemoe", [(MXFP8, "q_proj"), MXFP4], "they fuse"),
        ("mixtral", [MXConfig(hadamard=True)], "rotation only to the attention and MLP projections"),
        ("qwen2_moe", [(MXConfig(hadamard=True), ATTENTION)], "rotation to .*, which has a bias"),
        ("llama", [(MXConfig(hadamard=True), "up_proj"), MXFP4], "quantize their input differently"),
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
def test_float16_is_refused_where_vllm_has_no_kernel(hf, vllm, tmp_path, config, title):
    tiny(dtype=torch.float16).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match=f"cannot run {title} in float16.*pass dtype='bfloat16'"):
        hf.quantize(tmp_path / "dense", config, format=CT)
    with pytest.raises(ValueError, match=f"cannot run {title} in float16"):
        hf.save(hf.load(tmp_path / "dense", config), tmp_path / "out", CT)
    hf.save(model := hf.quantize(tmp_path / "dense", config, format=CT, dtype="bfloat16"), tmp_path / "out", CT)
    assert_served(vllm, tmp_path / "out", model)


W4A4 = MXConfig(elem_dtype="nvfp4", activation_dtype="nvfp4")


def calibrated(kind, config, **changes):
    gptq_(model := quantized(kind, **changes), config, [torch.randint(96, (4, 48))])
    return model


@pytest.mark.filterwarnings("ignore:only")
@pytest.mark.parametrize(
    "config",
    [
        NVFP4,
        MXFP8,
        W4A4,
        MXConfig(hadamard=True),
        dataclasses.replace(W4A4, hadamard=True),
        FqnToConfig(
            {"re:.*mlp.*": MXConfig(hadamard=True), "re:.*1.self_attn.*": dataclasses.replace(NVFP4, hadamard=True)}
        ),
    ],
    ids=["nvfp4", "mxfp8", "w4a4", "hadamard", "w4a4-hadamard", "two-rotations"],
)
def test_vllm_computes_the_models_logits(hf, vllm, tmp_path, config):
    hf.save(model := calibrated("llama", config, dtype=torch.float32), tmp_path, CT)
    assert_served(vllm, tmp_path, model, atol=1e-6)
    errors = (vllm.read(tmp_path, IDS[0].tolist())["logits"] - logits(model)[0]).abs().amax(-1)
    # A 4-bit activation beside a tie may round the other way, which moves that token's logits by a whole step.
    assert errors.quantile(0.5 if getattr(config, "activation_dtype", None) else 1) < 1e-3


@pytest.mark.filterwarnings("ignore:only vLLM")
def test_vllm_rotates_a_layer_whose_keys_are_its_values(hf, vllm, tmp_path):
    model = dense_model("Gemma4", enable_moe_block=False)
    quantize_(model, MXConfig(hadamard=True), lambda _, fqn: bool(re.search(r"\.(self_attn|mlp)\.\w+_proj", fqn)))
    hf.save(model, tmp_path, CT)
    served, keys = vllm.load(tmp_path), model.model.layers[1].self_attn.k_proj.weight.dequantize()
    for projection in "k_proj", "v_proj":
        torch.testing.assert_close(served[f"model.layers.1.self_attn.{projection}"], keys, rtol=0, atol=1e-6)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)


@pytest.mark.filterwarnings("ignore:only servers", "ignore:Not calibrated")
@pytest.mark.parametrize("kind", ["granitemoe", "mixtral"])
def test_vllm_gets_the_input_scales_of_experts(hf, vllm, tmp_path, kind):
    hf.save(model := calibrated(kind, W4A4), tmp_path, CT)
    assert_served(vllm, tmp_path, model)
    scales, experts = (
        vllm.read(tmp_path)["input_scales"],
        model.model.layers[0].get_submodule("mlp" if kind == "mixtral" else "block_sparse_moe").experts,
    )
    for stack, weight in ("w13", experts.gate_up_proj), ("w2", experts.down_proj):
        served = next(value for name, value in scales.items() if name.endswith(f".{stack}_input_global_scale"))
        assert served == [weight.activations.fixed_scale]


@pytest.mark.filterwarnings("ignore:only", "ignore:Not calibrated")
@pytest.mark.parametrize(
    ("kind", "hadamard"), [("llama", False), ("llama", True), ("mixtral", False), ("granitemoe", False)]
)
def test_input_scales_and_rotations_are_read_back(hf, tmp_path, kind, hadamard):
    hf.save(model := calibrated(kind, dataclasses.replace(W4A4, hadamard=hadamard)), tmp_path / "a", CT)
    hf.save(loaded := hf.load(tmp_path / "a"), tmp_path / "b", CT)
    assert snapshot(loaded) == snapshot(model)
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


@pytest.mark.filterwarnings("ignore:only servers", "ignore:Not calibrated")
def test_experts_with_their_own_input_scales_get_the_largest(hf, tmp_path):
    hf.save(model := calibrated("mixtral", W4A4), tmp_path, CT)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[name := "model.layers.0.block_sparse_moe.experts.3.w2.input_global_scale"] /= 4
    save_file(tensors, tmp_path / "model.safetensors")
    before, after = (each.model.layers[0].mlp.experts for each in (model, hf.load(tmp_path)))
    assert after.down_proj.activations.fixed_scale == 4 * before.down_proj.activations.fixed_scale
    assert after.gate_up_proj.activations == before.gate_up_proj.activations
    tensors[name].zero_()
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"experts\.3\.w2\.input_global_scale is missing, or is not a positive"):
        hf.load(tmp_path)


def test_activations_without_a_calibrated_scale_are_refused(hf, tmp_path):
    with pytest.raises(ValueError, match=r"needs a calibrated scale for NVFP4 activations.*gptq_"):
        hf.save(quantized("llama", W4A4), tmp_path, CT)


@pytest.mark.filterwarnings("ignore:only servers")
def test_quantize_fixes_the_input_scales_that_servers_need(hf, tmp_path):
    tiny(dtype=torch.float32).save_pretrained(tmp_path / "dense")
    word_tokenizer().save_pretrained(tmp_path / "dense")
    hf.save(model := hf.quantize(tmp_path / "dense", W4A4, format=CT), tmp_path / "out", CT)
    assert snapshot(hf.load(tmp_path / "out")) == snapshot(model)
    assert all(weight.activations.fixed_scale for weight in packed(model).values())
    fused = copy.deepcopy(model)
    assert hf.fuse_(fused).layers == 2
    torch.testing.assert_close(logits(fused), logits(model), rtol=0, atol=1e-3)


def test_only_vllm_is_given_rotated_weights(hf, tmp_path):
    model = quantized("llama", dataclasses.replace(NVFP4, hadamard=True))
    with pytest.warns(UserWarning, match="only vLLM and hf.load can open this checkpoint"):
        hf.save(model, tmp_path, CT)
    with pytest.raises(RefusedError, match="SGLang cannot apply this model's transforms"):
        SGLang.load(tmp_path)
    with pytest.raises(ValueError, match="transformers would misread this model"):
        type(model).from_pretrained(tmp_path)
    assert "Hadamard" in hf.save(model, tmp_path).reason and method(tmp_path) == "mxquant"


def test_compressed_tensors_rotates_as_we_do(hf, oracle, tmp_path):
    """Its code applies the declared transforms to our model's dense values, and must arrive at the stored weights."""
    transform, model = (
        oracle("compressed_tensors.transform"),
        quantized("llama", MXConfig(hadamard=True), dtype=torch.float32),
    )
    with pytest.warns(UserWarning, match="only vLLM"):
        hf.save(model, tmp_path, CT)
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["transform_config"]
    expected, names, stored = logits(model), list(packed(model)), load_file(tmp_path / "model.safetensors")
    dequantize_(model)
    transform.apply_transform_config(model, transform.TransformConfig.model_validate(declared))
    for name in names:
        values = decode(stored[f"{name}_packed"], stored[f"{name}_scale"], "mxfp4")
        torch.testing.assert_close(model.get_parameter(name), values, rtol=0, atol=1e-6)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore:only vLLM")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"type": "random-hadamard"}, "rotated by 'hadamard_32'"),
        ({"randomize": True}, "rotated by 'hadamard_32'"),
        ({"apply": [{"targets": ["Linear"], "location": key} for key in ("input", "weight_input")]}, "listed by name"),
        ({"apply": [{"targets": ["model.norm"], "location": key} for key in ("input", "weight_input")]}, "left dense"),
        ({"head_dim": 64}, "rotated in runs of 64"),
    ],
)
def test_other_transforms_are_not_read(hf, tmp_path, change, reason):
    hf.save(quantized("llama", MXConfig(hadamard=True)), tmp_path, CT)
    edit_json(
        tmp_path / "config.json",
        lambda config: config["quantization_config"]["transform_config"]["config_groups"]["hadamard_32"].update(change),
    )
    with pytest.raises(ValueError, match=reason):
        hf.load(tmp_path)


def test_a_packed_gate_is_exported_dense(hf, vllm, tmp_path):
    model = quantized("qwen2_moe", MXFP4, (MXFP4, "shared_expert_gate"))
    assert isinstance(model.model.layers[0].mlp.shared_expert_gate.weight, MXTensor)
    hf.save(model, tmp_path)
    assert "model.layers.0.mlp.shared_expert_gate" in SGLang(tmp_path).ignore
    assert_served(vllm, tmp_path, model)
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
    served = {layer.partition("layers.")[2]: weight for layer, weight in SGLang.load(tmp_path).items()}
    layer, stack = next((n.partition("layers.")[2], w) for n, w in packed(model).items() if n.endswith("gate_up_proj"))
    expected = (stack.mT if name.startswith("Llama4") else stack).dequantize()[1].chunk(2)[1]
    torch.testing.assert_close(served[layer.replace("gate_up_proj", "1.up_proj")], expected)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
