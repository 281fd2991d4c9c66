"""hf.load on other publishers' checkpoints. Their own tools wrote and decoded those in published/: see make.py."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import relative_error
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, logits, packed, snapshot, tiny

from mxquant import MXConfig, MXTensor, dequantize_

pytestmark = pytest.mark.filterwarnings("ignore:.*(stays? unquantized|decoded to dense weights)")

PUBLISHED = Path(__file__).parent / "published"
NAMES = sorted(file.parent.name for file in PUBLISHED.glob("*/config.json"))
LAYER = "model.layers.0.mlp.up_proj"


def expected(name):
    return {key: torch.from_numpy(value) for key, value in np.load(PUBLISHED / name / "expected.npz").items()}


def copied(name, folder):
    return shutil.copytree(PUBLISHED / name, folder, dirs_exist_ok=True)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")


def undeclare(folder):
    edit_json(folder / "config.json", lambda c: [c.pop(key, None) for key in ("quantization_config", "quantization")])


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_those_that_the_tool_decodes(hf, name):
    model, wanted = hf.load(PUBLISHED / name, dtype=torch.float32), expected(name)
    their_logits = wanted.pop("logits", None)
    weights = dict(model.named_parameters())
    assert weights.keys() == wanted.keys()
    for key, weight in weights.items():
        is_affine = name == "mlx-gpt_oss" and "self_attn" in key
        assert isinstance(weight, MXTensor) or not key.endswith(("_proj", "_proj.weight")) or is_affine, key
        values = weight.dequantize() if isinstance(weight, MXTensor) else weight.detach()
        # These tools give bfloat16, in which MXFP4 is exact.
        rounded = name.startswith("compressed") or (name == "quark-mixtral" and "self_attn" in key)
        torch.testing.assert_close(values, wanted[key], rtol=2**-7 * rounded, atol=0, msg=lambda text: f"{key}: {text}")  # noqa: B023

    ours = logits(model)
    if name.startswith("mlx"):
        assert relative_error(ours, their_logits) < 1e-3
    elif not name.startswith("quark"):
        dequantize_(model)
        assert relative_error(ours, logits(model)) < 1e-3


@pytest.mark.parametrize("name", ["quark-llama", "quark-qwen3_moe"])
def test_logits_are_quarks_with_and_without_rounded_activations(hf, name):
    model = hf.load(PUBLISHED / name, dtype=torch.float32)
    theirs = expected(name)["logits"]
    errors = (logits(model) - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    # An activation on the boundary between two FP4 values may round either way, which changes that token by a tenth.
    assert (errors > 1e-3).sum() <= (3 if name == "quark-llama" else 0)


def test_gate_and_up_keep_their_own_tensor_scales_in_a_fused_model(hf):
    model = hf.load(PUBLISHED / "compressed-mixtral", dtype=torch.float32)
    assert len(model.model.layers[0].mlp.experts.gate_up_proj.tensor_scale.unique()) == 6
    unfused, summary = logits(model), hf.fuse_(model)
    assert relative_error(logits(model), unfused) < 1e-3
    assert summary.layers == 1 and not summary.unfused_calls


@pytest.mark.parametrize("name", ["modelopt-mixtral", "modelopt-granitemoe", "quark-gpt_oss", "mlx-llama"])
def test_saving_over_the_original_keeps_the_model(hf, tmp_path, name):
    model = hf.load(copied(name, tmp_path))
    hf.save(model, tmp_path)
    assert snapshot(hf.load(tmp_path)) == snapshot(model)
    assert not (tmp_path / "hf_quant_config.json").exists()
    dequantize_(model)
    hf.save(model, tmp_path)
    stock = type(model).from_pretrained(tmp_path, use_kernels=False)
    assert snapshot(stock) == snapshot(model)


def test_a_packed_embedding_stays_tied(hf):
    model = hf.load(PUBLISHED / "mlx-llama")
    assert isinstance(model.lm_head.weight, MXTensor) and model.lm_head.weight is model.model.embed_tokens.weight


def test_what_is_not_kept_is_said(hf):
    with pytest.warns(UserWarning) as caught:
        hf.load(PUBLISHED / "modelopt-qwen3_moe"), hf.load(PUBLISHED / "mlx-qwen3_moe")
    said = " ".join(str(warning.message) for warning in caught)
    assert (
        "activations stay unquantized" in said
        and "KV cache" in said
        and "dense weights: model.layers.0.mlp.gate" in said
    )


def test_modelopt_declared_only_beside_config_json(hf, tmp_path):
    undeclare(copied("modelopt-mixtral", tmp_path))
    assert snapshot(hf.load(tmp_path)) == snapshot(hf.load(PUBLISHED / "modelopt-mixtral"))


def test_a_copy_of_the_model_is_saved_without_the_originals_scales(hf, tmp_path):
    undeclare(copied("modelopt-llama", tmp_path / "in"))
    hf.save(copy.deepcopy(hf.load(tmp_path / "in")), tmp_path / "out", "mxquant")
    assert not [name for name in load_file(tmp_path / "out" / "model.safetensors") if "weight_scale" in name]


def test_offloading_keeps_stacked_experts_packed(hf, tmp_path):
    folder = PUBLISHED / "modelopt-granitemoe"
    model = hf.load(folder, device_map={"": "disk"}, offload_folder=tmp_path)
    assert packed(model).keys() == packed(whole := hf.load(folder)).keys()
    assert torch.equal(logits(model), logits(whole))


def test_modelopt_stack_with_a_tensor_scale_for_each_expert(hf, tmp_path):
    name, factors = "model.layers.0.feed_forward.experts.down_proj", torch.tensor([1.0, 2.0, 8.0])
    top = f"{name}_weight_scale_2"
    edit_tensors(copied("modelopt-llama4_text", tmp_path), lambda t: t.update({top: t[top] * factors}))
    weight = packed(hf.load(tmp_path, dtype=torch.float32))[name]
    assert torch.equal(weight.dequantize(), expected("modelopt-llama4_text")[name] * factors.view(3, 1, 1))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx_affine_codes_of_every_width(hf, bits):
    from mxquant.checkpoint.stored import open_safetensors

    tensors, _ = open_safetensors([PUBLISHED / "mlx_affine.safetensors"])
    weight = hf.formats.mlx._take_affine(tensors, str(bits), {"bits": bits, "group_size": 32}).read()
    assert torch.equal(weight, tensors[f"{bits}.decoded"].read())


def quark_default(key, **changes):
    return lambda q: q["global_quant_config"][key].update(changes)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modelopt-llama", lambda q: q.update(quant_algo="FP8"), "ModelOpt's FP8;"),
        ("modelopt-llama", lambda q: q.update(quant_algo="NVFP4_AWQ"), "ModelOpt's NVFP4_AWQ"),
        ("modelopt-llama", lambda q: q.update(group_size=32), "group_size is 32"),
        ("modelopt-llama", lambda q: q.pop("quant_algo"), "no 'quant_algo'"),
        ("modelopt-qwen3_moe", lambda q: q["quantized_layers"].update(x={"quant_algo": "W4A16_AWQ"}), "s W4A16_AWQ;"),
        ("quark-llama", quark_default("weight", dtype="uint4"), r"Quark's uint4 \(per_group\)"),
        ("quark-llama", quark_default("weight", scale_format="e4m3"), "Quark's fp4"),
        ("quark-llama", quark_default("weight", dtype="fp8_e4m3", qscheme="per_tensor"), "are FP8"),
        ("quark-llama", lambda q: q["export"].update(weight_format="fake_quantized"), "fake_quantized"),
        ("quark-llama", lambda q: q.update(algo_config=[{"name": "rotation"}]), "Quark's rotation"),
        ("quark-llama", lambda q: q.update(layer_quant_config={"*": 3}), "expected an object"),
    ],
)
def test_other_schemes_of_these_tools_are_named(hf, tmp_path, name, change, message):
    edit_json(copied(name, tmp_path) / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        hf.load(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX's affine"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}, "MLX's nvfp4"),
        ("config.json", {"quantization": {"bits": 4, "mode": "mxfp4"}, "model_type": "gpt2"}, "rearranged.*gpt2"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "'fp8'"),
        ("config.json", {"quantization_config": {"load_in_4bit": True}}, "'bitsandbytes'"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "'gptq'"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "ModelOpt's FP8"),
        ("quantize_config.json", {"bits": 4, "group_size": 128}, "'gptq'"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}, "'awq'"),
    ],
)
def test_other_kinds_are_named_before_weights_are_looked_for(hf, tmp_path, file, content, message):
    config = {"model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_text(json.dumps(config | content if file == "config.json" else content), "utf-8-sig")
    with pytest.raises(ValueError, match=f"/{file}: .*{message}"):
        hf.load(tmp_path)


@pytest.fixture(scope="module")
def dense_mixture(hf, tmp_path_factory):
    tiny("mixtral", num_local_experts=2).save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    return folder


def test_the_settings_of_an_onnx_copy_are_no_declaration(hf, dense_mixture, tmp_path):
    shutil.copytree(dense_mixture, tmp_path, dirs_exist_ok=True)
    for name in "quantize_config.json", "quant_config.json":
        (tmp_path / name).write_text(json.dumps({"per_channel": True, "reduce_range": True}))
    assert snapshot(hf.load(tmp_path)) == snapshot(hf.load(dense_mixture))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight": torch.float8_e4m3fn, "weight_scale": torch.float32}, r"float8_e4m3fn \(FP8\)"),
        ({"weight": torch.int8, "weight_scale": torch.float32}, "torch.int8"),
        ({"weight": torch.int32}, "torch.int32"),
        ({"weight": torch.bfloat16, "weight_scale_inv": torch.float32}, "the scale of a quantized weight"),
        ({"weight": torch.int8, "SCB": torch.float32}, "bitsandbytes"),
        ({"weight": torch.bfloat16, "weight.absmax": torch.float32}, "bitsandbytes"),
        ({"qweight": torch.int32, "scales": torch.float16, "g_idx": torch.int32}, r"\(GPTQ"),
        ({"qweight": torch.int32, "scales": torch.float16}, "AWQ"),
    ],
)
def test_undeclared_experts_are_never_read_as_dense(hf, dense_mixture, tmp_path, parts, message):
    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            weight = tensors.pop(name)
            tensors.update({name.removesuffix("weight") + leaf: weight.to(parts[leaf], copy=True) for leaf in parts})

    edit_tensors(shutil.copytree(dense_mixture, tmp_path, dirs_exist_ok=True), quantize)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}.*how to decode"):
        hf.load(tmp_path, MXConfig(), ignore_mismatched_sizes=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [("modelopt-llama4_text", "ModelOpt NVFP4"), ("mlx-qwen3_moe", "MLX"), ("quark-llama", "uint8")],
)
def test_a_lost_declaration_is_noticed(hf, tmp_path, name, message):
    undeclare(copied(name, tmp_path))
    (tmp_path / "hf_quant_config.json").unlink(missing_ok=True)
    with pytest.raises(ValueError, match=f"{message}.*how to decode"):
        hf.load(tmp_path)


EXPERT = "model.layers.0.block_sparse_moe.experts.1.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modelopt-llama", lambda t: t.pop(f"{LAYER}.weight_scale_2"), "weight_scale_2 is missing"),
        ("modelopt-llama", lambda t: t.pop(f"{LAYER}.weight"), "no matrix weight"),
        ("modelopt-llama", lambda t: t.update({f"{LAYER}.pre_quant_scale": torch.ones(64)}), "needs its pre_quant"),
        ("modelopt-granitemoe", lambda t: [t.pop(key) for key in [*t] if EXPERT in key], f"{EXPERT} is missing"),
        ("quark-llama", lambda t: t.pop(f"{LAYER}.weight_scale"), "up_proj.weight is torch.uint8"),
        ("quark-llama", lambda t: t.update({f"{LAYER}.weight_scale": torch.ones(32, 2)}), "should be torch.uint8"),
        ("mlx-llama", lambda t: t.update({f"{LAYER}.scales": torch.ones(32, 4).byte()}), r"should be.*\[32, 2\]"),
    ],
)
def test_inconsistent_parts_are_named(hf, tmp_path, name, change, message):
    edit_tensors(copied(name, tmp_path), change)
    with pytest.raises(ValueError, match=rf"model\.safetensors[.a-z]*: .*{message}"):
        hf.load(tmp_path)
