"""Each of torch's matrix products as an einsum equation, so that one piece of code can take any of them apart."""

import functools
import string
from typing import Any, NamedTuple

import torch
from torch import Tensor

CONVOLUTION_NAMES = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED_NAMES = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
CONVOLUTION_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}

# Each function's leading parameters, and the position of its left factor. The right factor follows it.
SIGNATURES = {
    "linear": (("input", "weight", "bias"), 0),
    **dict.fromkeys(("mm", "bmm"), (("input", "mat2"), 0)),
    **dict.fromkeys(("matmul", "__matmul__", "linalg_matmul", "inner"), (("input", "other"), 0)),
    "mv": (("input", "vec"), 0),
    "addmm": (("input", "mat1", "mat2"), 1),
    "addmv": (("input", "mat", "vec"), 1),
    **dict.fromkeys(("baddbmm", "addbmm"), (("input", "batch1", "batch2"), 1)),
    "_grouped_mm": (("input", "mat2", "offs"), 0),
    "grouped_mm_fallback": (("input", "weight", "offs"), 0),  # transformers' stand-in for the one above
    "tensordot": (("a", "b", "dims"), 0),
    "einsum": ((), 1),
    **dict.fromkeys(CONVOLUTION_NAMES, (("input", "weight", *CONVOLUTION_DEFAULTS), 0)),
    **dict.fromkeys(_TRANSPOSED_NAMES, (("input", "weight"), 0)),
}

Labels = tuple[str | int, ...]


class Equation(NamedTuple):
    """A label for each dimension. Those that an ellipsis stands for are numbered from the right: -2, -1."""

    start: int  # the position of the left factor among the arguments
    factors: tuple[Labels, Labels]
    output: Labels

    @property
    def summed(self) -> Labels:
        """The labels that both factors have, and the output lacks."""
        return tuple(label for label in self.factors[0] if label in self.factors[1] and label not in self.output)


def equation(name: str, args: tuple[Any, ...]) -> Equation | None:
    """What a call computes, with its arguments given by position. None unless it is a product of two tensors."""
    at = SIGNATURES[name][1]
    factors = args[at:] if name == "einsum" else args[at : at + 2]
    if len(factors) != 2 or not all(map(_is_array, factors)):
        return None
    left, right = (x.dim() for x in factors)
    if name == "einsum":
        text = args[0].replace(" ", "")
    elif name in ("linear", "inner", "tensordot"):
        text = _tensordot(left, right, args[2] if name == "tensordot" else ([-1], [-1]))
    elif name.startswith("conv"):  # The sums over the kernel's positions are left out.
        positions, kernel = "xyz"[: right - 2], "XYZ"[: right - 2]
        text = f"...i{positions},{'oi' if name in CONVOLUTION_NAMES else 'io'}{kernel}->...o{positions}"
    elif name == "addbmm":
        text = "bmi,bin->mn"
    elif "grouped" in name and (left, right) != (3, 3):
        text = "mi,gin->mn"  # Each run of rows goes to one matrix of the stack.
    else:
        rows, columns = "m" * (left > 1), "n" * (right > 1)
        text = f"...{rows}i,...i{columns}->...{rows}{columns}"
    return _parse(text, at, left, right)


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested and x.dim() > 0


def _tensordot(left: int, right: int, dims: Any) -> str:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    a, b = list(string.ascii_lowercase[:left]), list(string.ascii_uppercase[:right])
    for i, j in zip(*((range(-dims, 0), range(dims)) if isinstance(dims, int) else dims), strict=False):
        b[j] = a[i]
    return f"{''.join(a)},{''.join(b)}->{''.join(label for label in a + b if (a + b).count(label) == 1)}"


@functools.lru_cache
def _parse(text: str, start: int, *ranks: int) -> Equation | None:
    inputs, arrow, output = text.partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return None
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    left, right = map(_labels, terms, hidden)
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    fits = (len(left), len(right)) == ranks
    return Equation(start, (left, right), _labels(output, max(hidden))) if fits else None


def _labels(term: str, hidden: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return *before, *(range(-hidden, 0) if ellipsis else ()), *after
