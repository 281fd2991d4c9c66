"""The ops for a linear layer's two backward products: on MX operands, and by NVIDIA's NVFP4 recipe."""

from dataclasses import replace

import torch
from torch import Tensor

from mxquant._torch_private import no_autocast
from mxquant.custom_format import CustomFormat
from mxquant.formats import NAMED_FORMATS, Format, parse_format
from mxquant.ops.casts import cast, dequantize, fake_quantize, unrotated
from mxquant.ops.products import linear
from mxquant.ops.registry import define
from mxquant.ops.seeds import for_this_rank

# An e2m1 block holds integers up to 12 times a power of two, so rounding it to int8 is exact. Passing this as the
# activations' format lets the CPU's matmul multiply bytes.
_INT8 = Format("int8")
# Balancing copies both operands, so it is done only if the largest column is over this many times the smallest.
_UNEVEN = 4

_NVFP4, _NVFP4_TILES = NAMED_FORMATS["nvfp4"], CustomFormat("e2m1", (16, 16), "e4m3")
_NVFP4_SIGN_BITS = 0x79B9  # The recipe keeps one arbitrary choice of the rotation's signs for all layers and steps.


def _signs(bits: Tensor | int, count: int, device: torch.device) -> Tensor:
    return (bits >> torch.arange(count, device=device) & 1).float() * 2 - 1


def _seeds(count: int, device: torch.device) -> Tensor:
    return for_this_rank(torch.randint(-(2**63), 2**63 - 1, (count,), device=device))


def _column_sizes(x: Tensor) -> Tensor:
    """The largest magnitude in each column. `abs` would copy x, and `aminmax` is many times slower on the CPU."""
    return torch.maximum(x.amax(0), -x.amin(0))


def _balanced(grad: Tensor, operand: Tensor) -> tuple[Tensor, Tensor]:
    """Tensors with the same `grad @ operand.T`, in which no column of `operand` swamps the others.

    A block's rounding error follows its largest values. So a token with a huge input and a tiny gradient, such as an
    attention sink, would add little to the product and much to its error. That cannot happen while the columns of
    `operand` are of similar size. Otherwise each is scaled to the size of the same column of `grad`.
    """
    if not grad.numel() or not operand.numel():
        return grad, operand
    smallest, largest = (sizes := _column_sizes(operand)).aminmax()
    is_uneven = largest > _UNEVEN * smallest
    if grad.is_cpu and not is_uneven:  # On another device, reading the answer would wait for it.
        return grad, operand
    roots = torch.stack([sizes.float(), _column_sizes(grad).float()]).sqrt().nan_to_num(torch.nan, torch.nan)
    factor = (roots[0] / roots[1]).where(is_uneven, 1)
    # A column of zeros clears its counterpart. One with a NaN or an Inf leaves both as they are.
    return grad * factor.nan_to_num(1, 1), operand * factor.reciprocal().nan_to_num(1, 1)


def _product(a: Tensor, b: Tensor, format: Format, stochastic: bool, dtype: torch.dtype) -> Tensor:
    """An estimate of `a @ b.T` from both operands cast along their rows. Either may be a transposed view."""
    seed_a = seed_b = signs = None
    if stochastic or format.hadamard:
        seed_a, seed_b, bits = _seeds(3, a.device)
        if format.hadamard:
            signs = _signs(bits, format.block_size, a.device)
    left, right = (cast(x, format, stochastic, signs=signs, seed=seed) for x, seed in ((a, seed_a), (b, seed_b)))
    # The rotation is orthogonal and the same on both sides, so it cancels in the product and is never undone.
    left, right = unrotated(left), unrotated(right)
    # Rotated values can leave float16's range, whereas bfloat16 holds every MX value exactly.
    dense = dequantize(left, dtype if dtype == torch.bfloat16 else torch.float32)
    in_bytes = a.is_cpu and format.elem_dtype == "fp4_e2m1"
    return linear(dense, right, activations=_INT8 if in_bytes else None).to(dtype)


def _gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, axis: int, of_input: bool, spec: str, stochastic: bool
) -> tuple[Tensor, Tensor]:
    format = parse_format(spec)
    grad_x, grad_weight = grad.new_empty(0), weight.new_empty(0)
    if of_input:
        grad_x = _product(*_balanced(grad, weight.movedim(axis, 0)), format, stochastic, grad.dtype)
    if x is not None:
        by_output, by_input = _balanced(grad.T, x.T)
        a, b = (by_output, by_input) if axis else (by_input, by_output)
        grad_weight = _product(a, b, format, stochastic, grad.dtype).to(weight.dtype)
    return grad_x, grad_weight


def nvfp4_values(x: Tensor, stochastic: bool = False, rotated: bool = False) -> Tensor:
    """The rows of x in NVFP4, as float32, since narrower dtypes would round them again. Rotated rows are padded."""
    # A scale that clips the block's maximum would bias stochastic rounding.
    format = replace(_NVFP4, scale_rounding="ceil" if stochastic else "nearest", hadamard=rotated)
    signs = _signs(_NVFP4_SIGN_BITS, format.block_size, x.device) if rotated else None
    packed = cast(x, format, stochastic, signs=signs, seed=_seeds(1, x.device)[0] if stochastic else None)
    return dequantize(unrotated(packed) if rotated else packed, torch.float32)


def nvfp4_weight(weight: Tensor, axis: int, tiled: bool) -> Tensor:
    """A weight in NVFP4, as float32, for a product that sums over `axis`. Square tiles are the same for either axis."""
    return fake_quantize(weight.float(), _NVFP4_TILES if tiled else _NVFP4, axis)


def _nvfp4_gradients(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    axis: int,
    of_input: bool,
    stochastic: bool,
    hadamard: bool,
    tiled: bool,
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = grad.new_empty(0), weight.new_empty(0)
    with no_autocast():
        if of_input:
            rounded = nvfp4_weight(weight, 1 - axis, tiled).movedim(axis, 1)
            grad_x = (nvfp4_values(grad, stochastic) @ rounded).to(grad.dtype)
        if x is not None:
            by_output, by_input = nvfp4_values(grad.T, stochastic, hadamard), nvfp4_values(x.T, False, hadamard)
            grad_weight = (by_output @ by_input.T if axis else by_input @ by_output.T).to(weight.dtype)
    return grad_x, grad_weight


def _empty_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, axis: int, of_input: bool, *options: object
) -> tuple[Tensor, Tensor]:
    grad_x = grad.new_empty((grad.shape[0], weight.shape[axis]) if of_input else 0)
    return grad_x, weight.new_empty(0 if x is None else weight.shape)


# The noise is drawn inside an op that needs the incoming gradient. So no compiler can move the draw into the forward
# pass, and a forward pass that checkpointing repeats sees the same random numbers as it would in a dense model.
define(
    "linear_gradients(Tensor grad, Tensor? x, Tensor weight, int axis, bool of_input, str format, bool stochastic)"
    " -> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
)
define(
    "nvfp4_gradients(Tensor grad, Tensor? x, Tensor weight, int axis, bool of_input, bool stochastic, bool hadamard,"
    " bool tiled) -> (Tensor, Tensor)",
    _nvfp4_gradients,
    _empty_gradients,
)
