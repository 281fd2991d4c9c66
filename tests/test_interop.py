"""interop against torchao's and gguf's own readers and writers."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, blk
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

from mxquant import Float8Config, MXConfig, MXTensor, interop
from mxquant.config import quantize_weight
from mxquant.tensor import wrap

TORCHAO_ELEMENTS = [torch.float4_e2m1fn_x2, "fp6_e2m3", "fp6_e3m2", torch.float8_e4m3fn, torch.float8_e5m2]
NVFP4 = {"round_scales_to_power_of_2": False}
SHAPES = [(1, 32), (130, 160), (2, 128, 96)]


def weights(*shape):
    return torch.randn(shape) * 2.0 ** torch.randint(-6, 6, (*shape[:-1], 1))


def their_tensor(x, kind, swizzled=False, **options):
    if kind != "nvfp4":
        return mx_tensor.MXTensor.to_mx(x, kind, 32, is_swizzled_scales=swizzled, **options)
    scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=swizzled, **options)


def assert_same_parts(actual, expected):
    assert type(actual) is type(expected) and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    for part in "qdata", "scale":
        a, b = getattr(actual, part), getattr(expected, part)
        assert a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [*TORCHAO_ELEMENTS, "nvfp4"])
def test_torchao_both_ways(kind, shape, swizzled):
    x = weights(*shape)
    theirs = their_tensor(x, kind, swizzled)
    imported = interop.from_torchao(theirs)
    assert_same_bits(imported.dequantize(), theirs.dequantize())
    assert_same_parts(interop.to_torchao(imported, is_swizzled_scales=swizzled), theirs)

    ours = MXTensor.from_hp(x, **NVFP4) if kind == "nvfp4" else MXTensor.from_hp(x, kind, scale_rounding="nearest")
    exported = interop.to_torchao(ours, is_swizzled_scales=swizzled)
    assert_same_bits(exported.dequantize(), ours.dequantize())
    assert_same_parts(interop.from_torchao(exported), ours)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("kind", [*TORCHAO_ELEMENTS, "nvfp4"])
def test_torchao_transposed(kind, swizzled):
    theirs = their_tensor(weights(130, 64).bfloat16(), kind, swizzled).t()
    ours = interop.from_torchao(theirs)
    assert (ours.axis, ours.shape, ours.dtype) == (0, (64, 130), torch.bfloat16)
    assert_same_bits(ours.dequantize(), theirs.dequantize())
    assert_same_parts(interop.to_torchao(ours, is_swizzled_scales=swizzled), theirs)


def test_swizzled_scales_are_where_blackwell_reads_them():
    scale = torch.zeros(130, 5, dtype=torch.uint8)
    scale[32, 0], scale[1, 0], scale[0, 4], scale[129, 1] = 1, 2, 3, 4
    ours = MXTensor(torch.zeros(130, 80, dtype=torch.uint8), scale)
    flat = interop.to_torchao(ours, is_swizzled_scales=True).scale.view(torch.uint8).flatten()
    assert {int(i): int(flat[i]) for i in flat.nonzero()} == {4: 1, 16: 2, 512: 3, 1041: 4}


def test_a_view_and_a_nan_block_reach_torchao():
    ours = MXTensor.from_hp(torch.stack([torch.cat([blk(1), blk(6), blk(torch.nan)])] * 4))[::2, 32:]
    values = interop.to_torchao(ours).dequantize()
    assert values[:, 0].tolist() == [6, 6] and values[:, 32:].isnan().all()


def test_activation_formats_carry_over():
    ours = quantize_weight(weights(16, 64), MXConfig(elem_dtype="fp8_e4m3", activation_dtype="fp8_e4m3"))
    theirs, x = interop.to_torchao(ours), torch.randn(4, 64)
    torch.testing.assert_close(F.linear(x, theirs), F.linear(x, ours), rtol=1e-3, atol=1e-2)
    assert interop.from_torchao(theirs).activations == ours.activations
    nvfp4 = quantize_weight(weights(16, 64), MXConfig(activation_dtype="fp4_e2m1", **NVFP4))
    assert interop.from_torchao(interop.to_torchao(nvfp4)).activations == nvfp4.activations


def reciprocal(divisor):
    packed = MXTensor.from_hp(weights(64, 64), **NVFP4).packed
    format = dataclasses.replace(packed.format, reciprocal=True)
    return wrap(packed._replace(format=format, tensor_scale=torch.tensor(divisor)), torch.float32)


def test_a_reciprocal_scale_is_exported_only_if_nothing_changes():
    exact, inexact = reciprocal(512.0), reciprocal(41.0)
    assert_same_bits(interop.to_torchao(exact).dequantize(), exact.dequantize())
    with pytest.raises(ValueError, match="changes the last bit"):
        interop.to_torchao(inexact)
    advised = MXTensor(inexact.qdata, inexact.scale, block_size=16, tensor_scale=1 / inexact.tensor_scale)
    torch.testing.assert_close(interop.to_torchao(advised).dequantize(), inexact.dequantize(), rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("make", "torchao_says", "gguf_says"),
    [
        (lambda x: quantize_weight(x, MXConfig(hadamard=True)), "Hadamard", "Hadamard"),
        (lambda x: quantize_weight(x, Float8Config()), "scale for each row", "scale for each row"),
        (lambda x: MXTensor.from_hp(x[:, :40]), "whole blocks", "whole blocks"),
        (lambda x: MXTensor.from_hp(x, "int8"), "no int8 elements", "MXFP4 is"),
        (lambda x: MXTensor.from_hp(x, "fp4_e3m0"), "no fp4_e3m0 elements", "MXFP4 is"),
        (lambda x: MXTensor.from_hp(x, block_size=32, **NVFP4), "blocks of 16", "MXFP4 is"),
        (lambda x: MXTensor.from_hp(x.view(32, 8, 16), axis=0), "along axis 0", "along axis 0"),
        (lambda x: MXTensor.from_hp(x[:, :1], axis=0), "along axis 0", "along axis 0"),
    ],
)
def test_exports_refuse_what_would_be_misread(make, torchao_says, gguf_says):
    t = make(weights(64, 64))
    with pytest.raises(ValueError, match=torchao_says):
        interop.to_torchao(t)
    with pytest.raises(ValueError, match=gguf_says):
        interop.to_gguf(t)


def test_torchao_refusals():
    x = weights(2, 8, 32)
    with pytest.raises(ValueError, match="multiple of 128 rows"):
        interop.to_torchao(MXTensor.from_hp(x), is_swizzled_scales=True)
    with pytest.raises(ValueError, match="cannot quantize activations"):
        interop.to_torchao(quantize_weight(x, MXConfig(activation_dtype="fp8_e4m3", **NVFP4)))
    with pytest.raises(ValueError, match="the rows of this one have several"):
        interop.to_torchao(torch.cat([quantize_weight(size * x, MXConfig(**NVFP4)) for size in (1, 3)], 1))
    several = their_tensor(x, "nvfp4", act_quant_kwargs=nvfp4_tensor.QuantizeTensorToNVFP4Kwargs())
    several.act_per_tensor_scale = torch.tensor([1.0, 2.0]).view(2, 1, 1)
    with pytest.raises(ValueError, match="this tensor has 2"):
        interop.from_torchao(several)
    with pytest.raises(TypeError, match=r"not mxquant\.tensor\.MXTensor"):
        interop.from_torchao(MXTensor.from_hp(x))
    with pytest.raises(TypeError, match=r"not torch\.Tensor"):
        interop.to_torchao(x)


def test_torchao_tensor_scale_for_each_expert():
    theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(torch.randn(3, 8, 32), per_tensor_scale=torch.rand(3, 1, 1))
    ours = interop.from_torchao(theirs)
    assert_same_bits(ours.dequantize(), theirs.dequantize())
    assert torch.equal(interop.to_torchao(ours).per_tensor_scale, theirs.per_tensor_scale)
    assert torch.equal(interop.to_torchao(ours[1]).per_tensor_scale, theirs.per_tensor_scale[1, 0, 0])


def test_gguf_known_bytes():
    x = blk(0.5, 1, -1.5, 6, 2, *[0] * 11, 3)
    assert interop.to_gguf(MXTensor.from_hp(x)).tobytes() == bytes.fromhex("7f51020b0704") + bytes(11)


@pytest.mark.parametrize("shape", [(32,), (5, 96), (2, 3, 64)])
def test_gguf_both_ways_through_its_files(oracle, tmp_path, shape):
    gguf = oracle("gguf")
    kind, x = gguf.GGMLQuantizationType.MXFP4, weights(*shape)
    ours, theirs = MXTensor.from_hp(x, scale_rounding="even"), gguf.quantize(x.numpy(), kind)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tensor("ours", interop.to_gguf(ours), raw_dtype=kind)
    writer.add_tensor("theirs", theirs, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()

    ours_read, theirs_read = (tensor.data for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors)
    assert np.array_equal(gguf.dequantize(ours_read, kind), ours.dequantize().numpy())
    assert_same_parts(interop.from_gguf(ours_read), ours)
    imported = interop.from_gguf(theirs_read)
    assert np.array_equal(imported.dequantize().numpy(), gguf.dequantize(theirs, kind))
    assert np.array_equal(interop.to_gguf(imported), theirs)


def test_gguf_edges():
    assert interop.from_gguf(interop.to_gguf(MXTensor.from_hp(torch.zeros(0, 64)))).shape == (0, 64)
    blocks = interop.to_gguf(t := MXTensor.from_hp(weights(4, 64)))
    assert torch.equal(interop.from_gguf(np.asfortranarray(blocks)[::-1]).dequantize(), t.dequantize().flip(0))
    with pytest.raises(ValueError, match="NaN blocks"):
        interop.to_gguf(MXTensor.from_hp(blk(torch.inf)))
    with pytest.raises(ValueError, match="scale byte 255"):
        interop.from_gguf(np.full(17, 255, np.uint8))
    with pytest.raises(ValueError, match=r"multiple of 17 bytes.*\(2, 18\)"):
        interop.from_gguf(np.zeros((2, 18), np.uint8))
    with pytest.raises(TypeError, match="not an array of float32"):
        interop.from_gguf(np.zeros(17, np.float32))
