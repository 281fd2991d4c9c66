"""`torch.ops.mxquant.linear_gradients`: a linear layer's two backward products, on MX operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant.formats import Format, parse_format
from mxquant.ops.casts import cast, dequantize, unrotated
from mxquant.ops.products import linear
from mxquant.ops.registry import define
from mxquant.ops.seeds import for_this_rank

# An e2m1 block holds integers up to 12 times a power of two, so rounding it to int8 is exact. Passing this as the
# activations' format lets the CPU's matmul multiply bytes.
_INT8 = Format("int8")
# Balancing costs a copy of each operand, so it is done only where it would cut the product's variance by this factor.
_LEAST_GAIN = 1.5


def _balanced(a: Tensor, b: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Operands with the same `a @ b.T`, in which column i of `a` is as large as column i of `b`.

    A block's rounding error follows its largest values. So a token with a huge input and a tiny gradient, such as an
    attention sink, would add little to the product and still swamp the other tokens of its block.
    """
    if not a.numel() or not b.numel():
        return a, b
    size_a, size_b = (torch.maximum(x.amax(0), -x.amin(0)).float() for x in (a, b))
    u, v = (F.pad(size / size.max(), (0, -len(size) % block_size)).view(-1, block_size) for size in (size_a, size_b))
    # Each block adds a variance of |u|^2 |v|^2, which balancing brings down to (u . v)^2. A NaN or Inf gives False.
    helps = (u.square().sum(1) * v.square().sum(1)).sum() > _LEAST_GAIN * (u * v).sum(1).square().sum()
    if a.is_cpu and not helps:  # On another device, reading the answer would wait for it.
        return a, b
    factor, is_used = size_b.sqrt() / size_a.sqrt(), (size_a > 0) & (size_b > 0)
    return a * factor.where(is_used, 0).where(helps, 1), b * factor.reciprocal().where(is_used, 0).where(helps, 1)


def _product(a: Tensor, b: Tensor, format: Format, stochastic: bool, dtype: torch.dtype) -> Tensor:
    """An estimate of `a @ b.T` from both operands cast along their rows. Either may be a transposed view."""
    a, b = _balanced(a, b, format.block_size)
    seed_a = seed_b = signs = None
    if stochastic or format.hadamard:
        seed_a, seed_b, bits = for_this_rank(torch.randint(-(2**63), 2**63 - 1, (3,), device=a.device))
        if format.hadamard:
            signs = (bits >> torch.arange(format.block_size, device=a.device) & 1).float() * 2 - 1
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
        grad_x = _product(grad, weight.movedim(axis, 0), format, stochastic, grad.dtype)
    if x is not None:
        a, b = (grad.T, x.T) if axis else (x.T, grad.T)
        grad_weight = _product(a, b, format, stochastic, grad.dtype).to(weight.dtype)
    return grad_x, grad_weight


# The noise is drawn inside an op that needs the incoming gradient. So no compiler can move the draw into the forward
# pass, and a forward pass that checkpointing repeats sees the same random numbers as it would in a dense model.
define(
    "linear_gradients(Tensor grad, Tensor? x, Tensor weight, int axis, bool of_input, str format, bool stochastic)"
    " -> (Tensor, Tensor)",
    _gradients,
    lambda grad, x, weight, axis, of_input, *_: (
        grad.new_empty((grad.shape[0], weight.shape[axis]) if of_input else 0),
        weight.new_empty(0 if x is None else weight.shape),
    ),
)
