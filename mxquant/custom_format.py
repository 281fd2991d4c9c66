"""Formats that are only simulated: any element type, block shape and rounding, with no packed storage."""

import functools
import numbers
import operator
import re
from dataclasses import dataclass
from typing import Any

import torch

from mxquant._pickling import picklable
from mxquant.formats import ELEMENTS, SCALE_TYPES, Element, check_choice, element_name

ROUNDINGS = ("even", "away", "zero", "stochastic")

# The rules of each scale type, with the default first.
_SCALE_RULES = {
    "e8m0": SCALE_TYPES["e8m0"],
    "e4m3": SCALE_TYPES["e4m3"],
    "float16": ("nearest", "ceil"),
    "float32": ("nearest",),
}
_UNCLIPPED_RULES = {"e8m0": "rceil", "e4m3": "ceil", "float16": "ceil", "float32": "nearest"}
_SCALE_BITS = {"e8m0": 8, "e4m3": 8, "float16": 16, "float32": 32}
_TORCH_SCALES = {
    torch.float8_e8m0fnu: "e8m0",
    torch.float8_e4m3fn: "e4m3",
    torch.float16: "float16",
    torch.float32: "float32",
}

# float32 must hold every value. With 8 exponent bits and no code for Inf, the largest ones would be 2^128 and more.
_ELEMENTS = (
    {f"e{x}m{y}": (x, y, 2 ** (x - 1) - 1, 2 ** (x + y) - 1) for x in range(1, 8) for y in range(24)}
    | {f"int{n}": (1, n - 2, 1, 2 ** (n - 1) - 1) for n in range(2, 26)}  # fixed point, as "int8" is in `ELEMENTS`
)


@picklable
@dataclass(frozen=True)
class CustomFormat:
    """A block format of your own design, for `fake_quantize` and `simulate`. It cannot be packed.

    Args:
        elem_dtype: "eXmY" is a float with a sign, X exponent bits (1 to 7) and Y mantissa bits (0 to 23). As in OCP's
            FP4 and FP6, its bias is 2^(X-1) - 1, it has subnormals, and every code is finite. "intN" (N from 2 to 25)
            is an integer with N - 2 fraction bits and a symmetric range, as in MXINT8. Built-in element types work
            too: "fp8_e4m3" keeps a code for NaN and so ends at 448, whereas "e4m3" ends at 480.
        block_size: how many values share a scale. None is a whole row. `(rows, columns)` is a tile, whose columns run
            along `fake_quantize`'s `axis`, and whose rows run along the last of the other dimensions. Blocks at an
            edge may be smaller.
        scale_dtype: "e8m0" is a power of two, as in MX formats. "e4m3" is a float8 under one float32 scale for the
            tensor, as in NVFP4. "float16" and "float32" stand alone.
        scale_rounding: for "e8m0", any of `MXConfig`'s rules, and by default "floor". The other scales are the block's
            maximum over the largest element, rounded to "nearest" by default. "e4m3" and "float16" also take "ceil",
            and "e4m3" takes "search". With stochastic rounding the default is the rule that never clips ("rceil" or
            "ceil"), since clipping would be a bias.
        rounding: "even" and "away" take the nearest element, and differ in ties. "zero" truncates. "stochastic" takes
            either neighbour at random, without bias. Values beyond the largest element clip to it.

    Raises:
        ValueError: a field has a value that is not supported.
    """

    elem_dtype: str | torch.dtype
    block_size: int | tuple[int, int] | None = 32
    scale_dtype: str | torch.dtype = "e8m0"
    scale_rounding: str | None = None
    rounding: str = "even"

    def __post_init__(self) -> None:
        scale = _TORCH_SCALES.get(self.scale_dtype) if isinstance(self.scale_dtype, torch.dtype) else None
        check_choice("scale_dtype", scale or self.scale_dtype, _SCALE_RULES)
        check_choice("rounding", self.rounding, ROUNDINGS)
        scale, rule = scale or str(self.scale_dtype), self.scale_rounding
        if rule is None:
            rule = _UNCLIPPED_RULES[scale] if self.rounding == "stochastic" else _SCALE_RULES[scale][0]
        check_choice("scale_rounding", rule, _SCALE_RULES[scale])
        object.__setattr__(self, "elem_dtype", _checked_element(self.elem_dtype))
        object.__setattr__(self, "block_size", _checked_block(self.block_size))
        object.__setattr__(self, "scale_dtype", scale)
        object.__setattr__(self, "scale_rounding", rule)

    def bits_per_value(self, row_length: int | None = None) -> float:
        """The bits of an element, plus its share of a whole block's scale. `block_size=None` needs the `row_length`."""
        if self.block_size is None and (row_length is None or row_length < 1):
            raise ValueError(f"with block_size=None, row_length must be a positive int, not {row_length!r}")
        rows, columns = self.tile(row_length or 1)
        return self.element.bits + _SCALE_BITS[self.scale_type] / (rows * columns)

    @property
    def element(self) -> Element:
        name = str(self.elem_dtype)
        if name in ELEMENTS:
            return ELEMENTS[name]
        ebits, mbits, bias, max_code = _ELEMENTS[name]
        return Element(name, ebits, mbits, bias, max_code, twos_complement=name.startswith("int"))

    @property
    def scale_type(self) -> str:
        """`scale_dtype`, under the name that packed formats have for it."""
        return str(self.scale_dtype)

    @property
    def is_random(self) -> bool:
        return "stochastic" in (self.rounding, self.scale_rounding)

    @property
    def spec(self) -> str:
        """The format as text, such as `e2m1/16x16/e4m3/nearest/even`, for op schemas."""
        sizes = self.block_size if isinstance(self.block_size, tuple) else (self.block_size or 0,)
        block = "x".join([str(operator.index(size)) for size in sizes])  # torch.compile may have made them symbolic
        return f"{self.elem_dtype}/{block}/{self.scale_dtype}/{self.scale_rounding}/{self.rounding}"

    def check_rank(self, rank: int) -> None:
        if isinstance(self.block_size, tuple) and rank < 2:
            raise ValueError(
                f"block_size={self.block_size} is a tile, which needs at least 2 dimensions, and x has {rank}; "
                "use an int, or None for a whole row"
            )

    def tile(self, row_length: int) -> tuple[int, int]:
        """A block's rows and columns."""
        return self.block_size if isinstance(self.block_size, tuple) else (1, self.block_size or row_length)


torch.serialization.add_safe_globals([CustomFormat])


@functools.lru_cache(maxsize=1024)
def parse_custom_format(spec: str) -> CustomFormat:
    """The inverse of `CustomFormat.spec`."""
    if not (match := re.fullmatch(r"(\w+)/(?:(\d+)x)?(\d+)/(\w+)/(\w+)/(\w+)", spec)):
        raise ValueError(f"{spec!r} is not a custom format; one example is {CustomFormat('e2m1').spec!r}")
    element, rows, columns, *rest = match.groups()
    return CustomFormat(element, (int(rows), int(columns)) if rows else int(columns) or None, *rest)


def _checked_element(elem_dtype: Any) -> str:
    if isinstance(elem_dtype, str) and (elem_dtype in _ELEMENTS or elem_dtype in ELEMENTS):
        return elem_dtype
    if isinstance(elem_dtype, torch.dtype) and any(elem_dtype is each.torch_dtype for each in ELEMENTS.values()):
        return element_name(elem_dtype)
    raise ValueError(
        f"elem_dtype={elem_dtype!r} is not supported; use 'eXmY' with 1 to 7 exponent bits and 0 to 23 mantissa bits, "
        f"such as 'e3m1'; 'intN' with 2 to 25 bits, such as 'int4'; or one of {', '.join(map(repr, ELEMENTS))}"
    )


def _checked_block(block_size: Any) -> int | tuple[int, int] | None:
    def is_size(size: Any) -> bool:
        return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 < operator.index(size) < 2**31

    if block_size is None:
        return None
    if is_size(block_size):
        return int(block_size)
    if isinstance(block_size, tuple | list) and len(block_size) == 2 and all(map(is_size, block_size)):
        return int(block_size[0]), int(block_size[1])
    raise ValueError(
        f"block_size={block_size!r} is not supported; use a positive int below 2**31, (rows, columns) of such ints for "
        "a tile, or None for a whole row"
    )
