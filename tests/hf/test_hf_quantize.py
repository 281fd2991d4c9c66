"""`hf.quantize`, the Python form of `mxquant quantize`."""

import pytest
import torch
from gguf_models import byte_level
from tiny_models import contents, packed, snapshot, tiny
from torchao.quantization import FqnToConfig

from mxquant import Float8Config, MXConfig, cli, quantize_

NVFP4 = MXConfig(round_scales_to_power_of_2=False)


@pytest.fixture(scope="module")
def dense(hf, tmp_path_factory):
    path = tmp_path_factory.mktemp("dense")
    tiny(vocab_size=640, num_hidden_layers=1).save_pretrained(path)
    byte_level().save_pretrained(path)
    return path


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--no-gptq", {"gptq": False}),
        ("--nvfp4 --skip down_proj --head int8", {"config": NVFP4, "skip": "down_proj", "head": "int8"}),
        ("--bits 6 --gptq --calibration-tokens 256", {"bits": 6, "gptq": True, "calibration_tokens": 256}),
    ],
)
def test_it_gives_the_bytes_of_the_command(hf, dense, tmp_path, capsys, flags, arguments):
    assert cli.main(["quantize", str(dense), str(tmp_path / "command"), *flags.split()]) == 0
    model = hf.quantize(dense, **arguments)
    assert not model.training and repr(model.quantization_summary) in capsys.readouterr().out
    hf.save(model, tmp_path / "python", overwrite=False)
    assert contents(tmp_path / "python") == contents(tmp_path / "command")


def test_a_recipe_is_applied_as_quantize_applies_it(hf, dense):
    recipe = FqnToConfig({"re:.*_attn.*": Float8Config(), "model.layers.0.mlp.down_proj": None, "_default": NVFP4})
    quantize_(expected := hf.load(dense), recipe)
    assert snapshot(hf.quantize(dense, recipe)) == snapshot(expected)
    assert not any("o_proj" in name for name in packed(hf.quantize(dense, recipe, skip=["o_proj"])))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"config": MXConfig}, TypeError, "the class MXConfig; call it"),
        ({"bitz": 5}, TypeError, "unexpected keyword argument 'bitz'"),
        ({"bits": "5"}, TypeError, "bits must be a number"),
        ({"bits": 5, "max_bytes": 10**6}, TypeError, "either bits or max_bytes"),
        ({"bits": 5, "config": NVFP4}, ValueError, "only activation_dtype and hadamard"),
        ({"bits": 5, "config": FqnToConfig({"_default": NVFP4})}, ValueError, "only activation_dtype and hadamard"),
        ({"format": "onnx"}, ValueError, "format='onnx' is not supported"),
        ({"head": "int4"}, ValueError, "head='int4' is not supported"),
        ({"skip": "attention"}, ValueError, "skip='attention' matches no layer"),
        ({"skip": [torch.nn.Linear]}, TypeError, "skip must be a pattern or a list"),
        ({"skip": None}, TypeError, "skip must be a pattern or a list"),
        ({"text": "book.txt", "config": NVFP4}, ValueError, "no effect without gptq=True"),
        ({"gptq": True, "calibration_tokens": 0}, ValueError, "not a positive whole number"),
        ({"device": "abacus"}, ValueError, "device='abacus' cannot be used"),
        ({"config": "fp6_e3m2", "format": "compressed-tensors", "gptq": True}, ValueError, "cannot express"),
    ],
)
def test_bad_arguments_are_refused_before_any_text_is_written(hf, dense, monkeypatch, arguments, error, message):
    monkeypatch.delattr("mxquant.hf.workflow.tokens.sample")
    with pytest.raises(error, match=message):
        hf.quantize(dense, **arguments)
