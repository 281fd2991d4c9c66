"""One product of two tensors, with each factor rounded along the dimensions that the product sums over."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxquant._torch_private import no_autocast, tree_map_only
from mxquant.custom_format import CustomFormat
from mxquant.interception.equations import Equation, Labels
from mxquant.simulation.rounding import FormatLike, fake_quantize

_OUTPUT = 2  # Tensors are numbered: 0 and 1 are the factors.


@dataclass(frozen=True)
class RoundedProduct:
    """A call of a function in `SIGNATURES`, and the formats to round to. None leaves a tensor as it is."""

    name: str
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    equation: Equation
    formats: tuple[FormatLike | None, FormatLike | None, FormatLike | None]  # of the factors, and the output's gradient

    def run(self) -> Tensor:
        start, summed = self.equation.start, self.equation.summed
        factors = self.args[start : start + 2]
        rounded = [self._round(which, x, summed) for which, x in enumerate(factors)]
        if self.formats[_OUTPUT] is None or not (torch.is_grad_enabled() and any(x.requires_grad for x in factors)):
            return self.func(*self._args_with(*rounded), **self.kwargs)
        result = self.func(*self._args_with(*(x.detach() for x in rounded)), **self.kwargs)
        # Autograd keeps the factors, so that checkpointing and offloading apply to them.
        return _RoundedBackward.apply(result, *factors, replace(self, args=self._args_with(None, None)))

    def gradient(self, which: int, factors: tuple[Tensor, Tensor], grad: Tensor) -> Tensor:
        """One factor's gradient: a product of the other factor and `grad`, which are rounded along its own sum."""
        x, sizes = factors[which], dict(zip(self.equation.factors[which], factors[which].shape, strict=True))
        summed = [
            label
            for label, size in zip(self.equation.output, grad.shape, strict=True)
            if label not in sizes or (isinstance(label, int) and sizes[label] < size)  # broadcast
        ]
        pair = {which: x, 1 - which: self._round(1 - which, factors[1 - which], summed)}

        def as_in_forward(t: Tensor) -> Tensor:  # Autocast gave the operands the output's dtype.
            return t.detach().to(grad.dtype) if t.is_floating_point() else t

        args, kwargs = tree_map_only(Tensor, as_in_forward, (self._args_with(pair[0], pair[1]), self.kwargs))
        leaf = args[self.equation.start + which].requires_grad_()
        with torch.enable_grad(), no_autocast():
            return torch.autograd.grad(self.func(*args, **kwargs), leaf, self._round(_OUTPUT, grad, summed))[0]

    def _args_with(self, left: Tensor | None, right: Tensor | None) -> tuple[Any, ...]:
        return *self.args[: self.equation.start], left, right, *self.args[self.equation.start + 2 :]

    def _round(self, which: int, x: Tensor, summed: Collection[str | int]) -> Tensor:
        """Tensor number `which`, in blocks along the labels `summed`. No block reaches into another group or expert."""
        if (format := self.formats[which]) is None:
            return x
        terms = [*self.equation.factors, self.equation.output]
        labels, elsewhere = terms.pop(which), {label for term in terms for label in term}

        def rounded(part: Tensor, labels: Labels = labels) -> Tensor:
            return _round_along(part, format, labels, summed, elsewhere.__contains__)

        if "grouped" in self.name and "m" in summed and x.dim() == 2:
            return torch.cat([rounded(rows) for rows in x.tensor_split(self.args[2].tolist())])
        groups = self.args[6] if self.args[6:] else self.kwargs.get("groups", 1)
        if self.name.startswith("conv") and groups > 1:
            for dim, label in enumerate(labels):
                # The weight's second dimension holds the channels of only one group.
                if label in summed and label in ("i", "o") and (which, dim) != (1, 1):
                    grouped = rounded(x.unflatten(dim, (groups, -1)), (*labels[:dim], "group", *labels[dim:]))
                    return grouped.flatten(dim, dim + 1)
        return rounded(x)


def _round_along(
    x: Tensor, format: FormatLike, labels: Labels, summed: Collection[str | int], is_row: Callable[[Any], bool]
) -> Tensor:
    """Blocks run along the summed dimensions, merged. A tile's rows run along the last other one that `is_row`."""
    dims = [dim for dim, label in enumerate(labels) if label in summed]
    if len(dims) == 1 and not (isinstance(format, CustomFormat) and isinstance(format.block_size, tuple)):
        order = sorted(range(x.dim()), key=x.stride, reverse=True)  # In memory order, nothing needs a transposed copy.
        rounded = fake_quantize(x.permute(order), format, axis=order.index(dims[0]))
    else:
        kept = sorted((dim for dim in range(x.dim()) if dim not in dims), key=lambda dim: is_row(labels[dim]))
        moved = x.permute(order := kept + dims)
        rows = moved.reshape(1, *moved.shape[: len(kept)], math.prod(moved.shape[len(kept) :]))
        rounded = fake_quantize(rows, format).view(moved.shape)
    return rounded.permute([order.index(dim) for dim in range(x.dim())])


class _RoundedBackward(torch.autograd.Function):
    """Gives a product's result the gradients of `RoundedProduct.gradient`. A bias gets its own through `result`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, left: Tensor, right: Tensor, product: RoundedProduct) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.product = product
        return result.clone()  # The model could not change an alias of an input in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        return grad, *(ctx.product.gradient(which, factors, grad) if needed[which] else None for which in (0, 1)), None


def attention(
    matmul: Callable[[Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` in float32, with both of its products made by `matmul`."""
    query, key, value = query.float(), key.float(), value.float()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = matmul(query, key.mT) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)  # torch gives such a query zeros.
    probabilities = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return matmul(torch.dropout(probabilities, dropout_p, True), value)
