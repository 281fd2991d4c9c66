"""The cast and dequantize ops, and plain functions that call them."""

import dataclasses

import torch
from torch import Tensor

from mxquant import backends, reference
from mxquant._torch_private import can_bypass_dispatcher, is_plain
from mxquant.backends.native import dense_record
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
    if out.format.row_scaled:
        out.scale.copy_(reference.row_scales(x, out.format))
    backends.select(x).cast(x, out, stochastic, seed, signs)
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
