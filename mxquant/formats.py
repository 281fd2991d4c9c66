"""Formats as data: element types, how they are blocked and scaled, and the tensors that hold the result."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant._messages import simulation_note
from mxquant._pickling import picklable

DENSE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
BLOCK_SIZES = (16, 32, 64, 128, 256)
SCALE_RULES = ("floor", "even", "ceil", "rceil", "nearest", "stochastic", "search")

# Each scale type, and the ways its scales can be rounded.
SCALE_TYPES = {
    "e8m0": SCALE_RULES,  # a power of two for each block
    "e4m3": ("nearest", "ceil", "search"),  # a float8 for each block, under one float32 tensor scale (NVFP4)
    "row": ("nearest", "rceil"),  # a float32 for each row; rceil makes it a power of two
    "tensor": ("nearest", "rceil"),  # stored as "row" is, with the same scale in every row
}
SHARED_SCALES = ("e4m3", "tensor")  # the scale types under which all rows of a tensor share a scale


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise ValueError unless `value` is one of `choices`, and of the same type."""
    choices = tuple(choices)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        *others, last = (repr(choice) for choice in choices)
        accepted = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"{name}={value!r} is not supported; use {accepted}{simulation_note(value)}")


def check_dense(name: str, x: Any) -> None:
    """Raise TypeError unless `x` is a tensor that the kernels can read."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    if x.dtype not in DENSE_DTYPES:
        raise TypeError(f"{name} has dtype {x.dtype}; use torch.float32, torch.bfloat16 or torch.float16")
    if x.layout != torch.strided:
        raise TypeError(f"{name} has layout {x.layout}; call to_dense() first")


@dataclass(frozen=True)
class Element:
    """A sign, `ebits` of exponent and `mbits` of mantissa, with subnormals. Codes above `max_code` are not finite."""

    name: str
    ebits: int
    mbits: int
    bias: int
    max_code: int
    has_inf: bool = False
    twos_complement: bool = False
    torch_dtype: torch.dtype | None = None

    @property
    def bits(self) -> int:
        return 1 + self.ebits + self.mbits

    @property
    def emin(self) -> int:
        return 1 - self.bias

    @property
    def emax(self) -> int:
        return (self.max_code >> self.mbits) - self.bias

    @property
    def max(self) -> float:
        return self.magnitude(self.max_code)

    def magnitude(self, code: int) -> float:
        """The value of a code that has no sign."""
        exponent, mantissa = divmod(code, 1 << self.mbits)
        if code > self.max_code:
            return math.inf if self.has_inf and mantissa == 0 else math.nan
        if exponent == 0:
            return mantissa * 2.0 ** (self.emin - self.mbits)
        return (mantissa + (1 << self.mbits)) * 2.0 ** (exponent - self.bias - self.mbits)


# In the order of kernels/common/elements.h.
ELEMENTS = {
    element.name: element
    for element in (
        Element("fp4_e2m1", 2, 1, 1, 0x07, torch_dtype=torch.float4_e2m1fn_x2),
        Element("fp4_e3m0", 3, 0, 3, 0x07),
        Element("fp6_e2m3", 2, 3, 1, 0x1F),
        Element("fp6_e3m2", 3, 2, 3, 0x1F),
        Element("fp8_e4m3", 4, 3, 7, 0x7E, torch_dtype=torch.float8_e4m3fn),
        Element("fp8_e5m2", 5, 2, 15, 0x7B, has_inf=True, torch_dtype=torch.float8_e5m2),
        # With one exponent bit the steps are all 1/64, so this is a fixed-point number.
        Element("int8", 1, 6, 1, 0x7F, twos_complement=True, torch_dtype=torch.int8),
    )
}

# llama.cpp's Q5_0 has 5-bit integers. The lower half of e2m3's codes are the same values, in steps of an eighth.
_Q5_0_ELEMENT = replace(ELEMENTS["fp6_e2m3"], max_code=0x0F)


def element_name(elem_dtype: str | torch.dtype, argument: str = "elem_dtype") -> str:
    """The name of an element type that is given by name, as the matching torch dtype, or by a format that has it."""
    for element in ELEMENTS.values():
        if element.torch_dtype is not None and elem_dtype is element.torch_dtype:
            return element.name
    check_choice(argument, elem_dtype, FORMAT_AND_ELEMENT_NAMES)
    return NAMED_FORMATS[elem_dtype].elem_dtype if elem_dtype in NAMED_FORMATS else str(elem_dtype)


def check_format_name(name: Any, argument: str) -> None:
    """Raise unless `name` is a format or an element type. `element_name` alone would refuse "q5_0"."""
    if not (isinstance(name, str) and name == "q5_0"):
        element_name(name, argument)


def named_scale_type(elem_dtype: Any) -> str | None:
    """The scale type that a format's name implies. An element type implies none."""
    named = _WEIGHT_FORMATS.get(elem_dtype) if isinstance(elem_dtype, str) else None
    return None if named is None else named.scale_type


_FLAGS = ("hadamard", "reciprocal", "fbgemm", "interleaved", "rowwise", "q5_0")
_FIXED = "fixed="  # in a spec, before the fixed tensor scale
SMALLEST_TENSOR_SCALE = 2.0**-120  # This keeps the elements' multiplier, up to 64 / scale, finite.


def _check_fixed_scale(scale: float, scale_type: str) -> None:
    if scale_type != "e4m3":
        raise ValueError(f"{scale_type} scales have no tensor scale that could be fixed")
    if type(scale) is not float or not SMALLEST_TENSOR_SCALE <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"a fixed tensor scale must be a float from 2**-120 to float32's largest, not {scale!r}")


@picklable
@dataclass(frozen=True)
class Format:
    """How values become bytes, and bytes values. Rows are zero-padded to whole blocks under every scale type."""

    elem_dtype: str = "fp4_e2m1"
    block_size: int = 32
    scale_type: str = "e8m0"
    scale_rounding: str = "floor"
    hadamard: bool = False  # blocks are stored rotated
    reciprocal: bool = False  # the tensor scale divides, as compressed-tensors stores it
    fbgemm: bool = False  # FBGEMM's MX4: interleaved, with ties away from zero and its own e3m0 rules
    interleaved: bool = False  # each block's scale follows it in `qdata`
    rowwise: bool = False  # each row stores its tensor scale, as when experts with their own were joined
    fixed_scale: float | None = None  # a calibrated tensor scale, which a cast uses whatever the values are
    q5_0: bool = False  # elements stay within 15 eighths, and the tensor scale is a power of two, as GGUF's Q5_0 needs

    # The format as text, such as `fp4_e2m1/32/e8m0/even/hadamard`, for op schemas and stored files.
    spec: str = field(init=False, compare=False, repr=False)
    block_bytes: int = field(init=False, compare=False, repr=False)  # of `qdata`

    def __post_init__(self) -> None:
        check_choice("elem_dtype", self.elem_dtype, ELEMENTS)
        check_choice("block_size", self.block_size, BLOCK_SIZES)
        check_choice("scale_type", self.scale_type, SCALE_TYPES)
        check_choice("scale_rounding", self.scale_rounding, SCALE_TYPES[self.scale_type])
        for flag in _FLAGS:
            check_choice(flag, getattr(self, flag), (False, True))
        if self.reciprocal and self.scale_type != "e4m3":
            raise ValueError(f"{self.scale_type} scales have no tensor scale that could be a reciprocal")
        if self.rowwise and self.scale_type != "e4m3":
            raise ValueError(f"{self.scale_type} scales have no tensor scale that each row could store")
        if self.fixed_scale is not None:
            _check_fixed_scale(self.fixed_scale, self.scale_type)
        if self.q5_0 and (self.elem_dtype, self.scale_type) != ("fp6_e2m3", "e4m3"):
            raise ValueError("q5_0 is held as fp6_e2m3 elements under e4m3 scales")
        if self.hadamard and self.row_scaled:
            raise ValueError(f"hadamard needs block scales, not {self.scale_type} scales")
        if self.fbgemm:
            check_choice("elem_dtype", self.elem_dtype, ("fp4_e2m1", "fp4_e3m0"))
            object.__setattr__(self, "interleaved", True)
        if self.interleaved and (self.scale_type != "e8m0" or self.hadamard):
            raise ValueError("the interleaved layout holds unrotated blocks under e8m0 scales only")
        size = operator.index(self.block_size)  # torch.compile may have made it symbolic
        flags = [flag for flag in _FLAGS if getattr(self, flag)]
        flags += [] if self.fixed_scale is None else [f"{_FIXED}{self.fixed_scale!r}"]
        object.__setattr__(
            self, "spec", "/".join([self.elem_dtype, str(size), self.scale_type, self.scale_rounding, *flags])
        )
        object.__setattr__(self, "block_bytes", size * self.element.bits // 8 + self.interleaved)

    @property
    def element(self) -> Element:
        return _Q5_0_ELEMENT if self.q5_0 else ELEMENTS[self.elem_dtype]

    @property
    def row_scaled(self) -> bool:
        return self.scale_type in ("row", "tensor")

    @property
    def scale_storage(self) -> torch.dtype:
        """The dtype in which ops take scales. Inductor cannot generate code for float8_e8m0fnu."""
        return torch.float32 if self.row_scaled else torch.uint8

    def blocks(self, length: int) -> int:
        return (length + self.block_size - 1) // self.block_size

    def widths(self, length: int) -> tuple[int, int]:
        """The last dimensions of `qdata` and `scale` for rows of `length` values."""
        blocks = self.blocks(length)
        return blocks * self.block_bytes, 1 if self.row_scaled else 0 if self.interleaved else blocks

    def tensor_scale_shape(self, rows: Sequence[int]) -> tuple[int, ...]:
        """The shape of the tensor scale for rows with these leading dimensions."""
        return (*rows, 1) if self.rowwise else ()


def same_encoding(*formats: Format) -> bool:
    """Whether these formats have the same elements and scales, however the scales were arrived at."""
    return (
        len({replace(format, scale_rounding="nearest", reciprocal=False, fixed_scale=None) for format in formats}) == 1
    )


# The formats that have names. "mxfp6" and "mxfp8" take the element with more mantissa bits, which suits weights.
NAMED_FORMATS = {
    "mxfp4": Format("fp4_e2m1"),
    "mxfp6": Format("fp6_e2m3"),
    "mxfp8": Format("fp8_e4m3"),
    "mxint8": Format("int8"),
    "nvfp4": Format("fp4_e2m1", 16, "e4m3", "nearest"),
}
FORMAT_AND_ELEMENT_NAMES = (*NAMED_FORMATS, *ELEMENTS)
Q5_0 = Format("fp6_e2m3", 32, "e4m3", "nearest", q5_0=True)
_WEIGHT_FORMATS = NAMED_FORMATS | {"q5_0": Q5_0}
WEIGHT_FORMAT_NAMES = (*FORMAT_AND_ELEMENT_NAMES, "q5_0")


def format_name(format: Format) -> str:
    """The format's name if it has one, however its scales were rounded; or else its `spec`."""
    plain = replace(format, rowwise=False)
    return next((name for name, named in _WEIGHT_FORMATS.items() if same_encoding(named, plain)), format.spec)


def format_title(format: Format) -> str:
    """A format as users call it, such as "NVFP4", "MXFP6 e3m2" or "MXFP4 in blocks of 64"."""
    kind, _, layout = format.elem_dtype.partition("_")
    prefix, usual_block = {"e8m0": ("MX", 32), "e4m3": ("NV", 16)}.get(format.scale_type, ("", format.block_size))
    title = prefix + kind.upper() + ("" if layout in ("", "e2m1", "e2m3", "e4m3") else f" {layout}")
    if format.q5_0:
        title, usual_block = "Q5_0", Q5_0.block_size
    blocks = "" if format.block_size == usual_block else f" in blocks of {format.block_size}"
    return title + blocks + (" with a Hadamard rotation" if format.hadamard else "")


@functools.lru_cache(maxsize=1024)
def parse_format(spec: str) -> Format:
    """The inverse of `Format.spec`."""
    text, has_scale, scale = spec.partition(f"/{_FIXED}")
    fields = text.split("/")
    if len(fields) < 4 or not fields[1].isdecimal() or not set(fields[4:]) <= set(_FLAGS):
        raise ValueError(f"{spec!r} is not a format that this release knows; one example is {Format().spec!r}")
    options: dict[str, Any] = dict.fromkeys(fields[4:], True) | {"fixed_scale": float(scale) if has_scale else None}
    return Format(fields[0], int(fields[1]), fields[2], fields[3], **options)


def block_format(
    elem_dtype: str | torch.dtype,
    block_size: int | None = None,
    scale_rounding: str | None = None,
    *,
    stochastic_casting: bool = False,
    round_scales_to_power_of_2: bool = True,
    hadamard: bool = False,
    default_rounding: str = "floor",
) -> Format:
    """The format that the public arguments describe, with their defaults filled in. `elem_dtype` may name a format."""
    check_choice("stochastic_casting", stochastic_casting, (False, True))
    check_choice("round_scales_to_power_of_2", round_scales_to_power_of_2, (False, True))
    if isinstance(elem_dtype, str) and elem_dtype == "q5_0":
        options: dict[str, Any] = {"stochastic_casting": stochastic_casting, "hadamard": hadamard}
        scaled = block_format("nvfp4", Q5_0.block_size if block_size is None else block_size, scale_rounding, **options)
        return replace(scaled, elem_dtype=Q5_0.elem_dtype, q5_0=True)
    named = named_scale_type(elem_dtype)
    if named == "e8m0" and not round_scales_to_power_of_2:
        element = element_name(elem_dtype)
        raise ValueError(f"{elem_dtype!r} has power-of-two scales; for e4m3 scales use 'nvfp4' or {element!r}")
    # A scale that clips the block's maximum would bias a stochastic cast.
    if round_scales_to_power_of_2 and named != "e4m3":
        scale_type, default_size, rule = "e8m0", 32, "rceil" if stochastic_casting else default_rounding
    elif scale_rounding in (None, "search"):
        scale_type, default_size, rule = "e4m3", 16, "ceil" if stochastic_casting else "nearest"
    else:
        remedy = "choose an MX format" if named else "set round_scales_to_power_of_2=True"
        raise ValueError(
            f"scale_rounding={scale_rounding!r} applies to power-of-two scales only; "
            f"leave it out, use 'search', or {remedy}"
        )
    if isinstance(block_size, numbers.Integral):  # numpy's too
        block_size = int(block_size)
    return Format(
        element_name(elem_dtype),
        default_size if block_size is None else block_size,
        scale_type,
        rule if scale_rounding is None else scale_rounding,
        hadamard,
    )


class Packed(NamedTuple):
    """Quantized rows: blocks run along the last dimension, and `length` values of each row are real."""

    qdata: Tensor  # uint8 [..., bytes]
    scale: Tensor  # [..., scales] of format.scale_storage
    tensor_scale: Tensor | None  # with e4m3 scales: one float32, or [..., 1] of them if the format is rowwise
    format: Format
    length: int

    @classmethod
    def empty(cls, shape: Sequence[int], format: Format, device: torch.device) -> "Packed":
        *leading, length = shape
        (data_width, scale_width), top = format.widths(length), format.tensor_scale_shape(leading)
        return cls(
            torch.empty((*leading, data_width), dtype=torch.uint8, device=device),
            torch.empty((*leading, scale_width), dtype=format.scale_storage, device=device),
            torch.empty(top, dtype=torch.float32, device=device) if format.scale_type == "e4m3" else None,
            format,
            length,
        )

    @classmethod
    def checked(cls, qdata: Tensor, scale: Tensor, tensor_scale: Tensor | None, spec: str, length: int) -> "Packed":
        """The inverse of `fields`, for values that come from outside."""
        packed = cls(qdata, scale, tensor_scale, parse_format(spec), length)
        packed.check()
        return packed

    @property
    def fields(self) -> tuple[Tensor, Tensor, Tensor | None, str, int]:
        """The parts as plain values, which op schemas and pickles can hold."""
        return self.qdata, self.scale, self.tensor_scale, self.format.spec, self.length

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.qdata.shape[:-1], self.length)

    def rows(self, index: Any) -> "Packed":
        """The rows that `index` picks along the leading dimensions."""
        return self.map_rows(lambda part: part[index])

    def map_rows(self, fn: Callable[[Tensor], Tensor]) -> "Packed":
        """The parts that have rows after `fn`, which must leave the last dimension alone."""
        qdata, scale, top, format, length = self
        return Packed(fn(qdata), fn(scale), fn(top) if format.rowwise and top is not None else top, format, length)

    def row_tensor_scales(self) -> Tensor:
        """A new float32 `[..., 1]` with the tensor scale of each row."""
        assert self.tensor_scale is not None
        return self.tensor_scale.expand(*self.qdata.shape[:-1], 1).clone(memory_format=torch.contiguous_format)

    def as_rowwise(self) -> "Packed":
        """The same values, with a tensor scale stored for each row."""
        return self._replace(tensor_scale=self.row_tensor_scales(), format=replace(self.format, rowwise=True))

    def as_tensorwise(self) -> "Packed":
        """The same values under one tensor scale if all rows agree on it, as one expert's do; or else `self`."""
        if not self.format.rowwise or self.tensor_scale is None or self.tensor_scale.is_meta:
            return self
        scales = self.tensor_scale.flatten()
        first = scales[0] if len(scales) else scales.new_ones(())
        if not (scales == first).all():
            return self
        return self._replace(tensor_scale=first.clone(), format=replace(self.format, rowwise=False))

    def check(self) -> None:
        """Raise unless the parts agree with the format and each other, so that a kernel can trust their sizes."""
        qdata, scale, tensor_scale, format, length = self
        if qdata.dtype != torch.uint8 or scale.dtype != format.scale_storage:
            raise TypeError(
                f"qdata and scale must be torch.uint8 and {format.scale_storage}, not {qdata.dtype} and {scale.dtype}"
            )
        data_width, scale_width = format.widths(length)
        shape = qdata.shape
        if length < 0 or not shape or shape[-1] != data_width or scale.shape != (*shape[:-1], scale_width):
            raise ValueError(
                f"qdata of shape {tuple(shape)} and scale of shape {tuple(scale.shape)} do not hold rows of {length} "
                f"{format.elem_dtype} values in blocks of {format.block_size}; those need [..., {data_width}] and "
                f"[..., {scale_width}], with equal leading dimensions"
            )
        if (tensor_scale is not None) != (format.scale_type == "e4m3"):
            raise ValueError("a tensor_scale is needed with e4m3 block scales, and with no others")
        if tensor_scale is not None:
            fits = tensor_scale.shape == (*shape[:-1], 1) if format.rowwise else tensor_scale.numel() == 1
            if not fits or tensor_scale.dtype != torch.float32:
                raise ValueError(
                    f"tensor_scale must be one float32 value{' for each row' if format.rowwise else ''}, "
                    f"not {tensor_scale.dtype} of shape {tuple(tensor_scale.shape)}"
                )
        device = qdata.device
        if scale.device != device or (tensor_scale is not None and tensor_scale.device != device):
            raise ValueError(f"qdata is on {device}, and its scales must be there too")
