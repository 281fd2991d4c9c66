"""The cast, dequantize and fake_quantize ops, and plain functions that call them."""

import dataclasses

import torch
from torch import Tensor

from mxquant import backends, reference
from mxquant._torch_private import can_bypass_dispatcher, is_plain
from mxquant.backends.cpu import CpuKernels
from mxquant.backends.gpu import GpuKernels
from mxquant.backends.native import dense_record
from mxquant.custom_format import CustomFormat, parse_custom_format
from mxquant.formats import DENSE_DTYPES, Format, Packed, check_choice, check_dense, parse_format
from mxquant.ops.registry import PACKED, check_operand, define
from mxquant.ops.seeds import draw_seed


def cast(
    x: Tensor,
    format: Format,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    signs: Tensor | None = None,
    seed: Tensor | None = None,
) -> Packed:
    """Quantize x along its last dimension. For another axis pass `x.movedim(axis, -1)`, which is not copied.

    `signs`, float32 [block_size], multiply each block before a `hadamard` format rotates it. Random rounding uses
    `seed`, or draws one from `generator`. The rows of a `rowwise` format all get the same tensor scale.
    """
    if format.rowwise:
        return cast(x, dataclasses.replace(format, rowwise=False), stochastic, generator, signs, seed).as_rowwise()
    if seed is None and (stochastic or format.scale_rounding == "stochastic"):
        seed = draw_seed(x.device, generator)
    qdata, scale, tensor_scale = torch.ops.mxquant.cast.default(x.detach(), format.spec, stochastic, seed, signs)
    return Packed(qdata, scale, tensor_scale if format.scale_type == "e4m3" else None, format, x.shape[-1])


def dequantize(packed: Packed, dtype: torch.dtype, axis: int = -1) -> Tensor:
    """A contiguous dense tensor in which the blocked dimension is `axis`."""
    return torch.ops.mxquant.dequantize.default(*packed.fields, dtype, axis)


def dequantize_into(out: Tensor, packed: Packed) -> Tensor:
    """Write the values into `out`, which has their shape. A temporary is made only if no kernel can write to `out`."""
    direct = not torch.compiler.is_compiling() and can_bypass_dispatcher() and is_plain(out) and is_plain(packed.qdata)
    if not direct or out.device != packed.qdata.device or dense_record(out) is None:
        return out.copy_(dequantize(packed, out.dtype))
    packed.check()
    backends.select(out).dequantize(packed, out)
    return out


def fake_quantize(
    x: Tensor,
    format: Format | CustomFormat,
    axis: int = -1,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The values of x in `format`, contiguous and with no gradient. A custom format has its own `rounding`."""
    if isinstance(format, Format):
        return dequantize(cast(x.movedim(axis, -1), format, stochastic, generator), x.dtype, axis)
    seed = draw_seed(x.device, generator) if format.is_random else None
    return torch.ops.mxquant.fake_quantize.default(x.detach(), format.spec, axis, seed)


def unrotated(packed: Packed) -> Packed:
    """The values that a `hadamard` format stores, padding included, as a format that does not rotate them back."""
    format = dataclasses.replace(packed.format, hadamard=False)
    return packed._replace(format=format, length=format.blocks(packed.length) * format.block_size)


def _cast_output(x: Tensor, spec: str, stochastic: bool, seed: Tensor | None, signs: Tensor | None) -> Packed:
    format = parse_format(spec)
    check_dense("x", x)
    if x.dim() == 0:
        raise ValueError("a 0-dimensional tensor has no axis to make blocks along; use x.reshape(1)")
    if seed is None and (stochastic or format.scale_rounding == "stochastic"):
        raise ValueError("stochastic rounding needs a seed")
    if format.reciprocal:
        raise ValueError("a reciprocal tensor scale can be imported but not made; cast without that flag")
    if format.rowwise:
        raise ValueError("a tensor scale for each row can be imported but not made; cast without that flag")
    if signs is not None and not format.hadamard:
        raise ValueError("signs apply to hadamard formats only")
    check_operand("seed", seed, torch.int64, (), x)
    check_operand("signs", signs, torch.float32, (format.block_size,), x)
    return Packed.empty(x.shape, format, x.device)


def _parts(packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    # An op cannot return None.
    qdata, scale, tensor_scale = packed[:3]
    return qdata, scale, qdata.new_empty(0, dtype=torch.float32) if tensor_scale is None else tensor_scale


def _cast(
    x: Tensor, spec: str, stochastic: bool, seed: Tensor | None, signs: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    out = _cast_output(x, spec, stochastic, seed, signs)
    backend = backends.select(x)
    if out.format.row_scaled:
        if isinstance(backend, GpuKernels) and not stochastic and backend.cast_rows(x, out):
            return _parts(out)
        out.scale.copy_(reference.row_scales(x, out.format))
    backend.cast(x, out, stochastic, seed, signs)
    return _parts(out)


def _dense_output(packed: Packed, dtype: torch.dtype, axis: int) -> Tensor:
    check_choice("output_dtype", dtype, DENSE_DTYPES)
    *shape, length = packed.shape
    if not -len(shape) - 1 <= axis <= len(shape):
        raise ValueError(f"axis={axis} is out of range for {len(shape) + 1} dimensions")
    shape.insert(axis % (len(shape) + 1), length)
    return packed.qdata.new_empty(shape, dtype=dtype)


def _dequantize(packed: Packed, dtype: torch.dtype, axis: int) -> Tensor:
    out = _dense_output(packed, dtype, axis)
    backends.select(out).dequantize(packed, out.movedim(axis, -1))
    return out


def _fake_quantize_output(x: Tensor, spec: str, axis: int, seed: Tensor | None) -> Tensor:
    format = parse_custom_format(spec)
    check_dense("x", x)
    if not -x.dim() <= axis < x.dim():
        raise ValueError(f"axis={axis} is out of range for {x.dim()} dimensions")
    format.check_rank(x.dim())
    if seed is None and format.is_random:
        raise ValueError("stochastic rounding needs a seed")
    check_operand("seed", seed, torch.int64, (), x)
    return x.new_empty(x.shape)


def _fake_quantize(x: Tensor, spec: str, axis: int, seed: Tensor | None) -> Tensor:
    out = _fake_quantize_output(x, spec, axis, seed)
    backend = backends.select(x)
    run = backend.fake_quantize if isinstance(backend, CpuKernels) else reference.fake_quantize
    run(x, parse_custom_format(spec), axis % x.dim(), seed, out)
    return out


define("fake_quantize(Tensor x, str format, int axis, Tensor? seed) -> Tensor", _fake_quantize, _fake_quantize_output)
define(
    "cast(Tensor x, str format, bool stochastic, Tensor? seed, Tensor? signs) -> (Tensor, Tensor, Tensor)",
    _cast,
    lambda *args: _parts(_cast_output(*args)),
)
define(
    f"dequantize({PACKED}, ScalarType dtype, int axis) -> Tensor",
    lambda *args: _dequantize(Packed.checked(*args[:5]), *args[5:]),
    lambda *args: _dense_output(Packed.checked(*args[:5]), *args[5:]),
)
