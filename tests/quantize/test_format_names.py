"""A format's name works wherever a config or an element type does."""

import dataclasses

import pytest
import torch
from tiny_models import snapshot, tiny
from torch import nn
from torchao.quantization import FqnToConfig

from mxquant import MXConfig, MXTensor, gptq_, quantize_
from mxquant.comm import MXCodec

CONFIGS = {
    "mxfp4": MXConfig(),
    "mxfp6": MXConfig(elem_dtype="fp6_e2m3"),
    "mxfp8": MXConfig(elem_dtype="fp8_e4m3"),
    "mxint8": MXConfig(elem_dtype="int8"),
    "nvfp4": MXConfig(round_scales_to_power_of_2=False),
    "fp6_e3m2": MXConfig(elem_dtype="fp6_e3m2"),
}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_name_gives_the_bytes_of_its_config(name):
    assert MXConfig(elem_dtype=name) == CONFIGS[name]
    batches = [torch.randn(80, 64)]
    for apply in (
        quantize_,
        lambda model, config: quantize_(model, FqnToConfig({"1": config})),
        lambda model, config: gptq_(model, config, batches),
    ):
        apply(by_name := layers(), name)
        apply(by_config := layers(), CONFIGS[name])
        assert isinstance(by_name[1].weight, MXTensor) and snapshot(by_name) == snapshot(by_config)


def test_checkpoints_are_quantized_by_name(hf, tmp_path):
    (dense := tiny()).save_pretrained(tmp_path)
    expected = snapshot(hf.load(tmp_path, CONFIGS["nvfp4"]))
    assert snapshot(hf.load(tmp_path, "nvfp4")) == expected
    assert snapshot(hf.quantize(tmp_path, "nvfp4")) == expected
    recipe = FqnToConfig({"re:.*_proj": "nvfp4"})
    assert snapshot(type(dense).from_pretrained(tmp_path, quantization_config=recipe)) == expected


def test_other_fields_apply_beside_a_name():
    config = MXConfig(elem_dtype="nvfp4", scale_rounding="search", activation_dtype="nvfp4")
    assert (config.weight_format.spec, config.activation_format.spec) == (
        "fp4_e2m1/16/e4m3/search",
        "fp4_e2m1/16/e4m3/nearest",
    )
    assert dataclasses.replace(config, block_size=32).weight_format.spec == "fp4_e2m1/32/e4m3/search"
    assert MXConfig(activation_dtype="mxfp8") == MXConfig(activation_dtype="fp8_e4m3")
    assert MXCodec("mxfp8") == MXCodec("fp8_e4m3")


@pytest.mark.parametrize("name", ["mxfp6", "mxint8", "nvfp4"])
def test_a_tensor_is_built_from_parts_by_name(name):
    t = MXTensor.from_hp(torch.randn(4, 64), name)
    assert torch.equal(MXTensor(t.qdata, t.scale, name, tensor_scale=t.tensor_scale).dequantize(), t.dequantize())
    assert MXTensor(t.qdata, t.scale.view(torch.uint8), name).scale.dtype == t.scale.dtype


def parts(name):
    t = MXTensor.from_hp(torch.randn(4, 64), name)
    return t.qdata, t.scale


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_(layers(), "fp4"), ValueError, "config='fp4' is not supported; use 'mxfp4'"),
        (lambda: quantize_(layers(), FqnToConfig({"0": "fp4"})), ValueError, "the recipe's '0'='fp4'"),
        (lambda: MXConfig(elem_dtype="mxfp4", round_scales_to_power_of_2=False), ValueError, "power-of-two scales"),
        (lambda: MXConfig(elem_dtype="nvfp4", scale_rounding="ceil"), ValueError, "choose an MX format"),
        (lambda: MXConfig(activation_dtype="nvfp4"), ValueError, "does not go with MXFP4 weights"),
        (lambda: MXConfig(elem_dtype="nvfp4", activation_dtype="mxfp8"), ValueError, "does not go with NVFP4"),
        (lambda: MXTensor(*parts("mxfp4"), "nvfp4"), TypeError, "has torch.float8_e4m3fn scales"),
        (lambda: MXTensor(*parts("nvfp4"), "mxfp4"), ValueError, "power-of-two scales"),
        (lambda: MXCodec("nvfp4"), ValueError, "needs a tensor scale"),
    ],
)
def test_a_name_never_gives_another_format(call, error, message):
    with pytest.raises(error, match=message):
        call()
