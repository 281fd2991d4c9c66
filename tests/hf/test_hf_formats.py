"""hf.save against stock transformers, and hf.load against the other tools' own writers."""

import copy
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import contents, edit_json, example, logits, packed, snapshot, tiny

from mxquant import Float8Config, MXConfig, MXTensor, dequantize_, gptq_, quantize_

CT = "compressed-tensors"
NVFP4 = MXConfig(round_scales_to_power_of_2=False)
MXFP8 = MXConfig(elem_dtype="fp8_e4m3")


def named(*words):
    return lambda module, name: any(word in name for word in words)


# name: the model's arguments, the quantize_ calls, the format to ask for, and the quant_method that results
CASES = {
    "mxfp4": ({}, [MXConfig()], None, CT),
    "mxfp4-floor": ({"tie_word_embeddings": False}, [MXConfig(scale_rounding="floor")], None, CT),
    "mxfp4-float32": ({"dtype": torch.float32}, [MXConfig()], None, CT),
    "mxfp6": ({}, [MXConfig(elem_dtype="fp6_e2m3")], None, CT),
    "mxfp8": ({}, [MXFP8], None, CT),
    "mxfp8-float16": ({"dtype": torch.float16}, [MXFP8], None, CT),
    "nvfp4": ({}, [NVFP4], None, CT),
    "nvfp4-float32": ({"dtype": torch.float32}, [NVFP4], None, CT),
    "w4a4": ({}, [MXConfig(activation_dtype="fp4_e2m1")], None, CT),
    "w4a4-calibrated": ({}, [MXConfig(elem_dtype="nvfp4", activation_dtype="nvfp4")], None, CT),
    "w4a8": ({}, [MXConfig(activation_dtype="fp8_e4m3")], None, CT),
    "fp8-row": ({"intermediate_size": 72}, [Float8Config()], None, CT),
    "fp8-tensor": ({"dtype": torch.float32}, [Float8Config(granularity="tensor")], None, CT),
    "fp8-dynamic": ({}, [Float8Config(quantize_activations=True)], None, CT),
    "mixed": (
        {},
        [(MXFP8, named("q_proj", "o_proj")), (NVFP4, named("up_proj")), (MXConfig(), named("down"))],
        None,
        CT,
    ),
    "renamed": ({"kind": "vit"}, [MXConfig()], None, CT),
    "experts": ({"kind": "mixtral"}, [MXConfig()], None, CT),
    "own-experts-float32": ({"kind": "mixtral", "dtype": torch.float32}, [MXConfig()], None, "mxquant"),
    "fp8-experts": ({"kind": "mixtral"}, [Float8Config()], None, CT),
    "experts-in-a-recipe": ({"kind": "qwen2_moe"}, [(MXFP8, named("attn.")), MXConfig()], None, CT),
    "head": ({"tie_word_embeddings": False}, [(MXConfig(), named("_proj", "lm_head"))], None, CT),
    "untied-by-torchao": ({}, [MXConfig()], None, CT),
    "fp8-untied-by-torchao": ({}, [Float8Config()], None, CT),
    "initializes-by-weight": ({"kind": "falcon"}, [MXConfig()], None, CT),
    "gpt-oss-attention": ({"kind": "gpt_oss"}, [(MXConfig(), named("_proj"))], None, CT),
    "gpt-oss-layout": ({"kind": "gpt_oss"}, [(MXConfig(), named("experts"))], "gpt-oss", "mxfp4"),
    "own-asked": ({}, [MXConfig()], "mxquant", "mxquant"),
    "own-hadamard": ({}, [MXConfig(hadamard=True, activation_dtype="fp4_e2m1")], None, "mxquant"),
    "own-block-64": ({}, [MXConfig(block_size=64)], None, "mxquant"),
    "own-int8": ({}, [MXConfig(elem_dtype="int8")], None, "mxquant"),
    "own-e5m2-rows": ({}, [Float8Config(elem_dtype="fp8_e5m2")], None, "mxquant"),
    "own-ragged": ({"intermediate_size": 72}, [MXConfig()], None, "mxquant"),
    "own-tied": ({}, [(MXConfig(), lambda module, name: True)], None, "mxquant"),
    "own-conv1d": ({"kind": "gpt2"}, [MXConfig()], None, "mxquant"),
    "own-renamed": ({"kind": "vit"}, [MXConfig(elem_dtype="fp6_e3m2")], None, "mxquant"),
    "own-nvfp4-experts": ({"kind": "mixtral"}, [NVFP4], None, "mxquant"),
    "own-dense-experts": ({"kind": "mixtral"}, [(MXConfig(), named("q_proj"))], None, "mxquant"),
    "own-gpt-oss": ({"kind": "gpt_oss"}, [MXConfig()], None, "mxquant"),
}


@pytest.fixture(scope="module")
def saved(hf, oracle, tmp_path_factory):
    """The folder that holds a saved model for each case, and those models."""
    root, models = tmp_path_factory.mktemp("exports"), {}
    for name, (arguments, steps, format, _) in CASES.items():
        models[name] = model = tiny(**arguments)
        quantize = oracle("torchao.quantization").quantize_ if name.endswith("torchao") else quantize_
        if name.endswith("calibrated"):
            quantize = functools.partial(gptq_, batches=[torch.randint(96, (4, 48))])
        for step in steps:
            quantize(model, *step if isinstance(step, tuple) else [step])
        hf.save(model, root / name, format)
    return root, models


@pytest.fixture(scope="module")
def stock(saved, oracle, tmp_path_factory):
    """What a process without mxquant makes of each folder."""
    oracle("compressed_tensors")
    root, models = saved
    copies = tmp_path_factory.mktemp("stock")
    for name, model in models.items():
        (copies / name).mkdir()
        for file in (root / name).iterdir():
            (copies / name / file.name).symlink_to(file)
        torch.save(example(model), copies / name / "input.pt")
    command = [sys.executable, Path(__file__).with_name("stock_reader.py"), copies]
    environment = {**os.environ, "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, check=True, env=environment, timeout=900)
    return torch.load(copies / "results.pt")


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("case", CASES)
def test_load_save_load_changes_no_byte(hf, saved, case, tmp_path):
    root, models = saved
    assert (
        json.loads((root / case / "config.json").read_text())["quantization_config"]["quant_method"] == CASES[case][3]
    )
    loaded = hf.load(root / case)
    assert snapshot(loaded) == snapshot(models[case])
    assert packed(loaded).keys() == packed(models[case]).keys()
    assert not any(weight.requires_grad for weight in packed(loaded).values())
    assert torch.equal(logits(loaded), logits(models[case]))
    hf.save(loaded, tmp_path / "again", CASES[case][2])
    assert contents(tmp_path / "again") == contents(root / case)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("own")])
@pytest.mark.processes
def test_stock_transformers_reads_exports(saved, stock, case):
    model, result = saved[1][case], stock[case]
    assert result.get("error") is None
    assert result["faults"] == []
    # Power-of-two scales are exact in bfloat16. The reader rounds other scales, and their products, to it.
    exact = all(weight.format.scale_type == "e8m0" for weight in packed(model).values())
    for name, weight in packed(model).items():
        torch.testing.assert_close(result["state"][name], weight.dequantize(), rtol=0 if exact else 2**-6, atol=0)
    if any(weight.activations for weight in packed(model).values()):
        # Rounded activations amplify the last bits of bfloat16, so this shows only that the reader rounds them too.
        assert error(result["logits"], logits(model)) < (0.3 if case.startswith("w4a4") else 0.1)
        assert not torch.equal(result["logits"], stock["fp8-row" if case == "fp8-dynamic" else "mxfp4"]["logits"])
    elif exact:
        dense = copy.deepcopy(model)
        dequantize_(dense)
        torch.testing.assert_close(result["logits"], logits(dense))


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("own")])
@pytest.mark.processes
def test_own_format_raises_without_mxquant_and_loads_with_it(saved, stock, case):
    assert "ignore_mismatched_sizes" in stock[case].get("error", "")
    model = saved[1][case]
    loaded, info = type(model).from_pretrained(saved[0] / case, output_loading_info=True, use_kernels=False)
    assert not any(info.values())
    assert snapshot(loaded) == snapshot(model)


def test_a_quantized_embedding_stays_tied(hf, saved):
    model = hf.load(saved[0] / "own-tied")
    assert isinstance(model.lm_head.weight, MXTensor)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("case", "format", "reason"),
    [
        ("own-block-64", CT, "does not support MXFP4 in blocks of 64"),
        ("own-ragged", CT, "whole blocks.*down_proj.weight has rows of 72; pass skip='mlp.down_proj'"),
        ("own-conv1d", CT, "nn.Linear layers.*c_attn"),
        ("own-gpt-oss", "gpt-oss", "experts and nothing else.*q_proj"),
        ("mxfp4", "gpt-oss", "this is llama"),
        ("mxfp4", "onnx", "format='onnx' is not supported"),
    ],
)
def test_a_format_refuses_what_it_cannot_express(hf, saved, tmp_path, case, format, reason):
    with pytest.raises(ValueError, match=reason):
        hf.save(saved[1][case], tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == []


def test_known_bytes_in_an_export(hf, tmp_path):
    model = tiny()
    layer = model.model.layers[0].mlp.up_proj
    with torch.no_grad():
        layer.weight.zero_()[0, :4] = torch.tensor([0.5, 1, -1.5, 6])
    quantize_(model, MXConfig())
    hf.save(model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors["model.layers.0.mlp.up_proj.weight_packed"][0, :3].tolist() == [0x21, 0x7B, 0]
    assert tensors["model.layers.0.mlp.up_proj.weight_scale"][0].tolist() == [127, 0]


def written_by_compressed_tensors(folder, scheme):
    """Calibrate, compress and save a model with that package alone. Returns the weights as it decodes them."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny()
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for name, layer in layers.items():
        arguments, weight, top = layer.quantization_scheme.weights, layer.weight.data, None
        if hasattr(layer, "weight_global_scale"):
            # Layers that servers fuse need one tensor scale.
            parent = name.rpartition(".")[0]
            block = torch.cat([each.weight.data.flatten() for k, each in layers.items() if k.startswith(parent)])
            layer.weight_global_scale.data = top = generate_gparam(block.min().view(1), block.max().view(1))
        for leaf in "input_global_scale", "input_scale":
            getattr(layer, leaf, torch.empty(1)).data.fill_(1)
        blocks = weight.view(*layer.weight_scale.shape, -1)
        scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, global_scale=top)
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    with torch.compiler.set_stance("force_eager"):
        compressor.compress_model(model)
        model.save_pretrained(folder, max_shard_size="30KB")  # which parts weights from their scales
        compressor.update_config(folder)
        compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


@pytest.mark.parametrize(
    ("scheme", "spec", "activations"),
    [
        ("MXFP4A16", "fp4_e2m1/32/e8m0/even", None),
        ("MXFP4", "fp4_e2m1/32/e8m0/even", "fp4_e2m1"),
        ("MXFP6A8", "fp6_e2m3/32/e8m0/even", "fp8_e4m3"),
        ("MXFP8A16", "fp8_e4m3/32/e8m0/even", None),
        ("NVFP4A16", "fp4_e2m1/16/e4m3/nearest/reciprocal", None),
        ("NVFP4", "fp4_e2m1/16/e4m3/nearest/reciprocal", "fp4_e2m1"),
        ("FP8_DYNAMIC", "fp8_e4m3/32/row/nearest", "fp8_e4m3"),
        ("FP8", "fp8_e4m3/32/tensor/nearest", "calibrated"),
    ],
)
def test_imports_from_the_compressed_tensors_writer(hf, oracle, tmp_path, recwarn, scheme, spec, activations):
    oracle("compressed_tensors")
    expected = written_by_compressed_tensors(tmp_path / "theirs", scheme)
    model = hf.load(tmp_path / "theirs")
    assert any("stay unquantized" in str(w.message) for w in recwarn) == (activations == "calibrated")
    assert packed(model).keys() == expected.keys()
    for name, weight in packed(model).items():
        assert weight.format.spec == spec
        assert (weight.activations and weight.activations.elem_dtype) == (
            None if activations == "calibrated" else activations
        )
        torch.testing.assert_close(weight.dequantize(), expected[name], rtol=2**-7 * ("e4m3/n" in spec), atol=0)

    hf.save(model, tmp_path / "ours")
    theirs = {k: v for file in (tmp_path / "theirs").glob("*.safetensors") for k, v in load_file(file).items()}
    for name, tensor in load_file(tmp_path / "ours" / "model.safetensors").items():
        assert torch.equal(tensor.float(), theirs[name].float()), name
    assert snapshot(hf.load(tmp_path / "ours")) == snapshot(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q["config_groups"]["group_0"]["weights"].update(type="int"), "group_0: unknown scheme"),
        (lambda q: q["config_groups"]["group_0"]["weights"].update(group_size=2**40), "unknown scheme"),
        (lambda q: q["config_groups"]["group_0"]["weights"].update(symmetric=False), "unknown scheme"),
        (lambda q: q["config_groups"]["group_0"].update(format="marlin-24"), "unknown scheme 'marlin-24'"),
        (lambda q: q["config_groups"]["group_0"].update(targets=["re:("]), "valid pattern"),
        (lambda q: q.update(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "rotated"),
        (lambda q: q.update(config_groups=[]), "'config_groups' must be an object"),
        (lambda q: q.update(quant_method="awq"), "unknown quant_method 'awq'"),
        (lambda q: q.update(quant_method="mxquant", version=2), "version 2 is newer.*upgrade"),
    ],
)
def test_unknown_schemes_are_named(hf, saved, tmp_path, change, message):
    hf.save(saved[1]["mxfp4"], tmp_path)
    edit_json(tmp_path / "config.json", lambda record: change(record["quantization_config"]))
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        hf.load(tmp_path)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("mxfp4", lambda t, m: t.pop(f"{m}.weight_scale"), "weight_scale is missing"),
        ("mxfp4", lambda t, m: t.pop(f"{m}.weight_packed"), "no matrix weight_packed"),
        ("mxfp4", lambda t, m: t.update({f"{m}.weight_scale": torch.ones(128, 2)}), "should be torch.uint8"),
        ("mxfp4", lambda t, m: t.update({f"{m}.weight_global_scale": torch.ones(1)}), "has no tensor"),
        ("mxfp8", lambda t, m: t.pop(f"{m}.weight_scale"), "weight_scale is missing"),
        ("nvfp4", lambda t, m: t.pop(f"{m}.weight_global_scale"), "weight_global_scale is missing"),
    ],
)
def test_inconsistent_parts_are_named(hf, saved, tmp_path, case, change, message):
    hf.save(saved[1][case], tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    change(tensors, "model.layers.1.mlp.up_proj")
    save_file(tensors, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        hf.load(tmp_path)


@pytest.mark.parametrize("case", ["mxfp4", "mxfp8", "gpt-oss-layout"])
def test_packed_tensors_are_never_taken_for_dense_ones(hf, saved, tmp_path, case):
    hf.save(saved[1][case], tmp_path, CASES[case][2])
    edit_json(tmp_path / "config.json", lambda record: record.pop("quantization_config"))
    with pytest.raises(ValueError, match=r"model\.safetensors.*(lacks weights|how to decode)"):
        hf.load(tmp_path)


def test_experts_of_several_formats_are_not_joined_as_dense(hf, saved, tmp_path):
    hf.save(saved[1]["experts"], tmp_path)
    edit_json(tmp_path / "config.json", round_first_experts_activations)
    with pytest.raises(ValueError, match=r"model\.safetensors has packed weights that cannot stay packed.*stack"):
        hf.load(tmp_path)


def round_first_experts_activations(config):
    groups = config["quantization_config"]["config_groups"]
    activations = {**groups["group_0"]["weights"], "dynamic": True}
    first = {**groups["group_0"], "targets": [r"re:.*experts\.0\..*"], "input_activations": activations}
    config["quantization_config"]["config_groups"] = {"first": first, **groups}


@pytest.mark.parametrize("case", ["mxfp4", "own-asked"])
def test_packed_weights_are_not_loaded_as_dense_float64(hf, saved, case):
    with pytest.raises(ValueError, match="float32, bfloat16 or float16"):
        hf.load(saved[0] / case, dtype=torch.float64)
    if case == "own-asked":
        with pytest.raises(ValueError, match=r"packed weight.*float64 is not supported"):
            type(saved[1][case]).from_pretrained(saved[0] / case, dtype=torch.float64, use_kernels=False)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_gpt_oss_stays_packed_and_matches_transformers(hf, tmp_path, experts):
    """transformers writes this layout only through Triton kernels, so the file is random bytes in its shapes."""
    from transformers import GptOssForCausalLM, Mxfp4Config

    dense = tiny("gpt_oss")
    tensors = dict(dense.state_dict())
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (count, outputs, inputs // 32), dtype=torch.uint8)
        tensors[f"{name}_bias"] = torch.randn(count, outputs).bfloat16()
    save_file(tensors, tmp_path / "model.safetensors")
    unconverted = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    dense.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": unconverted}
    dense.config.save_pretrained(tmp_path)

    options = dict(dtype=torch.float32, use_kernels=False)
    theirs = GptOssForCausalLM.from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True), **options)
    ours = hf.load(tmp_path, experts_implementation=experts, **options)
    assert error(logits(ours), logits(theirs)) < 2e-4
    assert len(packed(ours)) == 4
    for name, weight in packed(ours).items():
        assert weight.nbytes * 8 == weight.numel() * 4.25
        assert torch.equal(weight.dequantize(), theirs.get_parameter(name))
    assert len(packed(hf.load(tmp_path, MXConfig()))) == 4 + 8  # A config takes the attention too.
