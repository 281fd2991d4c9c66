"""MX blocks in splits that can be sent and decoded alone: a payload, its scale bytes, and zeros up to 16 bytes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mxquant import backends, ops
from mxquant.formats import (
    BLOCK_SIZES,
    DENSE_DTYPES,
    ELEMENTS,
    Format,
    Packed,
    block_format,
    check_choice,
    check_dense,
    parse_format,
)
from mxquant.ops.registry import check_operand
from mxquant.wire._arguments import check_encoded, counts, dense_dtype

_ALIGNMENT = 16

# Here mbits counts the sign and the implicit bit, and an integer has no exponent.
_BY_BITS = {(0, e.bits) if e.twos_complement else (e.ebits, e.mbits + 2): e for e in ELEMENTS.values()}


def quantize_mx(
    x: Tensor,
    split_sizes: Sequence[int] | Tensor,
    scale_bits: int = 8,
    ebits: int = 2,
    mbits: int = 3,
    max_norm: float = 6.0,
    mx_group_size: int = 32,
    *,
    stochastic_casting: bool = False,
) -> Tensor:
    """Encode a 1-D tensor as splits that can each be sent and decoded alone.

    Payloads and scales are those of `MXTensor.from_hp`. `ebits`, `mbits` and `max_norm` choose the element type:

        fp4_e2m1  2, 3, 6       fp6_e2m3  2, 5, 7.5     fp8_e4m3  4, 5, 448       int8  0, 8, 127 / 64
        fp4_e3m0  3, 2, 16      fp6_e3m2  3, 4, 28      fp8_e5m2  5, 4, 57344

    Args:
        x: the values.
        split_sizes: the elements in each split, in multiples of `mx_group_size`.
        scale_bits: must be 8.
        ebits: the elements' exponent bits.
        mbits: their mantissa bits, counting the sign and the implicit bit. The defaults mean fp4_e2m1.
        max_norm: must be the element type's largest value.
        mx_group_size: the values that share a scale.
        stochastic_casting: whether to round without bias, using torch's default generator.

    Returns:
        The joined uint8 splits, whose lengths `mx_split_bytes` gives.

    Raises:
        TypeError: `x` is not a dense float32, bfloat16 or float16 tensor.
        ValueError: it is not 1-D, the sizes do not fit it, or an option is not supported.
    """
    check_dense("x", x)
    check_choice("scale_bits", scale_bits, (8,))
    format = _format(ebits, mbits, mx_group_size, stochastic_casting)
    if max_norm != format.element.max:
        raise ValueError(
            f"max_norm={max_norm!r} does not go with ebits={ebits}, mbits={mbits}, which is {format.elem_dtype}; "
            f"use max_norm={format.element.max}"
        )
    seed = ops.draw_seed(x.device) if stochastic_casting else None
    return torch.ops.mxquant.cast_splits.default(x.detach(), counts("split_sizes", split_sizes), format.spec, seed)


def dequantize_mx(
    q: Tensor,
    split_sizes: Sequence[int] | Tensor,
    mx_group_size: int = 32,
    *,
    ebits: int = 2,
    mbits: int = 3,
    output_dtype: int | torch.dtype = 0,
) -> Tensor:
    """Decode splits of `quantize_mx`.

    Args:
        q: the splits, joined in any order.
        split_sizes: the elements, not the bytes, in each split.
        mx_group_size: as given to `quantize_mx`.
        ebits: as given to `quantize_mx`.
        mbits: as given to `quantize_mx`.
        output_dtype: float32, float16 or bfloat16, as a torch dtype, an FBGEMM SparseType or its number (0, 1 or 5).

    Returns:
        A 1-D tensor of all the splits' values.

    Raises:
        TypeError: `q` is not a uint8 tensor.
        ValueError: an option is not supported, or the sizes do not fit `q`.
    """
    check_encoded("q", q)
    spec, sizes = _format(ebits, mbits, mx_group_size).spec, counts("split_sizes", split_sizes)
    return torch.ops.mxquant.dequantize_splits.default(q, sizes, spec, dense_dtype(output_dtype))


def mx_split_bytes(
    split_sizes: Sequence[int] | Tensor, mx_group_size: int = 32, *, ebits: int = 2, mbits: int = 3
) -> list[int]:
    """Work out the split sizes for an all-to-all of `quantize_mx`'s result.

    Args:
        split_sizes: the elements in each split.
        mx_group_size: as given to `quantize_mx`.
        ebits: as given to `quantize_mx`.
        mbits: as given to `quantize_mx`.

    Returns:
        The length in bytes of each split.

    Raises:
        ValueError: an option is not supported, or a size is not a multiple of `mx_group_size`.
    """
    return _split_bytes(counts("split_sizes", split_sizes), _format(ebits, mbits, mx_group_size))


def _format(ebits: int, mbits: int, mx_group_size: int, stochastic_casting: bool = False) -> Format:
    check_choice("mx_group_size", mx_group_size, BLOCK_SIZES)
    if (ebits, mbits) not in _BY_BITS:
        known = ", ".join(f"{bits} for {element.name}" for bits, element in _BY_BITS.items())
        raise ValueError(
            f"ebits={ebits!r}, mbits={mbits!r} is not an element type; mbits counts the sign and the implicit bit, "
            f"so use {known}"
        )
    return block_format(_BY_BITS[ebits, mbits].name, mx_group_size, stochastic_casting=stochastic_casting)


def _split_bytes(sizes: list[int], format: Format) -> list[int]:
    if format.scale_type != "e8m0" or format.interleaved or format.scale_rounding == "stochastic":
        raise ValueError(f"{format.spec} cannot be written as splits")
    for index, size in enumerate(sizes):
        if size < 0 or size % format.block_size:
            raise ValueError(f"split_sizes[{index}]={size} is not a multiple of mx_group_size={format.block_size}")
    return [(sum(format.widths(size)) + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT for size in sizes]


def _splits(q: Tensor, sizes: list[int], format: Format) -> Iterator[tuple[slice, Packed, Tensor]]:
    """For each split that is not empty: its range of elements, and views of its blocks and its padding."""
    first = offset = 0
    for size, length in zip(sizes, _split_bytes(sizes, format), strict=True):
        if size:
            payload, scales = format.widths(size)
            qdata, scale, padding = q[offset : offset + length].split([payload, scales, length - payload - scales])
            yield slice(first, first + size), Packed(qdata, scale, None, format, size), padding
        first, offset = first + size, offset + length


def _cast_output(x: Tensor, sizes: list[int], spec: str, seed: Tensor | None) -> Tensor:
    check_dense("x", x)
    if x.dim() != 1:
        raise ValueError(f"x must have 1 dimension, not shape {tuple(x.shape)}; use x.flatten()")
    length = sum(_split_bytes(sizes, parse_format(spec)))
    if sum(sizes) != x.shape[0]:
        raise ValueError(f"split_sizes add up to {sum(sizes)}, but x has {x.shape[0]} elements")
    check_operand("seed", seed, torch.int64, (), x)
    return x.new_empty(length, dtype=torch.uint8)


def _cast(x: Tensor, sizes: list[int], spec: str, seed: Tensor | None) -> Tensor:
    out, backend = _cast_output(x, sizes, spec, seed), backends.select(x)
    for elements, packed, padding in _splits(out, sizes, parse_format(spec)):
        backend.cast(x[elements], packed, seed is not None, seed, first_index=elements.start)
        if padding.numel():
            padding.zero_()
    return out


def _dense_output(q: Tensor, sizes: list[int], spec: str, dtype: torch.dtype) -> Tensor:
    check_encoded("q", q)
    check_choice("output_dtype", dtype, DENSE_DTYPES)
    format = parse_format(spec)
    length = sum(_split_bytes(sizes, format))
    if q.shape != (length,):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but splits of {sizes} {format.elem_dtype} elements in groups of "
            f"{format.block_size} take {length} bytes in 1 dimension"
        )
    return q.new_empty(sum(sizes), dtype=dtype)


def _dequantize(q: Tensor, sizes: list[int], spec: str, dtype: torch.dtype) -> Tensor:
    out, backend = _dense_output(q, sizes, spec, dtype), backends.select(q)
    for elements, packed, _ in _splits(q, sizes, parse_format(spec)):
        backend.dequantize(packed, out[elements])
    return out


ops.define("cast_splits(Tensor x, SymInt[] sizes, str format, Tensor? seed) -> Tensor", _cast, _cast_output)
ops.define(
    "dequantize_splits(Tensor q, SymInt[] sizes, str format, ScalarType dtype) -> Tensor", _dequantize, _dense_output
)
