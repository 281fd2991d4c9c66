"""FBGEMM's MX4: each group's packed elements, then its scale byte."""

import enum

import torch
from torch import Tensor

from mxquant import ops
from mxquant.formats import BLOCK_SIZES, Format, Packed, check_choice
from mxquant.wire._arguments import check_encoded, check_rows, dense_dtype

_ELEMENTS = {(2, 1): "fp4_e2m1", (3, 0): "fp4_e3m0"}


class RoundingMode(enum.IntEnum):
    """How a group's largest magnitude becomes its scale, with FBGEMM's numbers. Elements are not affected."""

    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


_RULES = {mode.value: mode.name for mode in RoundingMode}


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Encode rows in FBGEMM's MX4 layout.

    For a group maximum of `m * 2^k` with `1 <= m < 2`, the scale is `2^(k - ebits)`, or twice that as `rounding_mode`
    says. With e3m0 elements, `even` doubles it if `m >= 1.5`, and `stochastic` with probability `m - 1`, and
    magnitudes under 0.25 become zero. With e2m1 elements, `ceil` and `nearest` never clip.

    Args:
        tensor: the values. Its last dimension is zero-padded to whole groups.
        group_size: the values that share a scale.
        ebits: the elements' exponent bits, 2 or 3.
        mbits: their mantissa bits, 1 or 0 respectively.
        rounding_mode: how each group's scale is chosen. None means `even`.
        stochastic_casting: whether elements round to either neighbour at random, which is unbiased unless the scale
            clips them. Otherwise they round to nearest, with ties away from zero.
        use_triton: accepted for FBGEMM's callers, and ignored.

    Returns:
        uint8 rows of `group_size / 2 + 1` bytes a group.

    Raises:
        TypeError: `tensor` is not a dense float32, bfloat16 or float16 tensor.
        ValueError: it has 0 dimensions, or an option is not supported.
    """
    check_rows("tensor", tensor)
    check_choice("stochastic_casting", stochastic_casting, (False, True))
    mode = RoundingMode.even if rounding_mode is None else rounding_mode
    if not isinstance(mode, int) or isinstance(mode, bool) or int(mode) not in _RULES:
        known = ", ".join(f"{number} ({name})" for number, name in _RULES.items())
        raise ValueError(f"rounding_mode={rounding_mode!r} is not supported; use a RoundingMode or its number: {known}")
    return ops.cast(tensor, _format(group_size, ebits, mbits, _RULES[int(mode)]), stochastic_casting).qdata


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: int | torch.dtype | None = None,
) -> Tensor:
    """Decode rows of `fp32_to_mx4`.

    Args:
        tensor: the encoded rows.
        group_size: as given to `fp32_to_mx4`.
        use_triton: accepted for FBGEMM's callers, and ignored.
        ebits: as given to `fp32_to_mx4`.
        mbits: as given to `fp32_to_mx4`.
        output_dtype: float32, float16 or bfloat16, as a torch dtype, an FBGEMM SparseType or its number (0, 1 or 5).

    Returns:
        The rows of values, with their padding; float32 by default.

    Raises:
        TypeError: `tensor` is not a uint8 tensor.
        ValueError: an option is not supported, or the rows are not whole groups.
    """
    check_encoded("tensor", tensor)
    format = _format(group_size, ebits, mbits)
    *leading, width = tensor.shape
    if width % format.block_bytes:
        raise ValueError(
            f"rows of {width} bytes are not whole groups: with group_size={group_size} each takes {format.block_bytes}"
        )
    packed = Packed(tensor, tensor.new_empty((*leading, 0)), None, format, width // format.block_bytes * group_size)
    return ops.dequantize(packed, dense_dtype(output_dtype))


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    """`mx4_to_float` with float32 output, and the same other arguments and errors."""
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


def _format(group_size: int, ebits: int, mbits: int, rule: str = "even") -> Format:
    check_choice("group_size", group_size, BLOCK_SIZES)
    check_choice("(ebits, mbits)", (ebits, mbits), _ELEMENTS)
    return Format(_ELEMENTS[ebits, mbits], group_size, "e8m0", rule, fbgemm=True)
