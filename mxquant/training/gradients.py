"""The autograd functions of training: a linear layer that follows a recipe, and a weight's rounding."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mxquant import ops
from mxquant._torch_private import unsafe_view
from mxquant.config import MXConfig
from mxquant.formats import Packed
from mxquant.ops.seeds import for_this_rank
from mxquant.simulation import fake_quantize
from mxquant.tensor import MXTensor
from mxquant.tensor.calls import autocast_dense
from mxquant.training.configs import TrainingConfig


def _forward_weight(weight: Tensor, rows: Tensor | None, axis: int, config: MXConfig, seed: Tensor | None) -> Packed:
    """The weight as `quantize_` packs it. `rows` is the result of `siblings.largest_rows`."""
    joined = weight.movedim(axis, 1) if rows is None else torch.cat([weight, rows])
    packed = ops.cast(joined, config.weight_format, config.stochastic_casting, seed=seed)
    return packed if rows is None else packed.rows(slice(len(weight)))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor | None, seed: Tensor | None, options: Any
    ) -> Tensor:
        # Backward casts the weight again. Keeping the packed one would hold a whole copy on every FSDP rank.
        ctx.save_for_backward(x if weight.requires_grad else None, weight, rows, seed)
        axis, recipe = ctx.options = options
        if (config := recipe.forward) is None:
            return recipe._output(x, weight, bias, axis)
        return ops.linear(x, _forward_weight(weight, rows, axis, config, seed), bias, config.activation_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rows, seed = ctx.saved_tensors
        axis, recipe = ctx.options
        of_input, of_weight, of_bias = ctx.needs_input_grad[:3]
        if (config := recipe.forward) is not None:  # A straight-through gradient is taken at the rounded operands.
            if of_input:
                weight = ops.dequantize(_forward_weight(weight, rows, axis, config, seed), weight.dtype, axis)
            if of_weight and (activations := config.activation_format) is not None:
                x = ops.fake_quantize(x, activations)
        grad_x, grad_weight = recipe._gradients(grad, x if of_weight else None, weight, axis, of_input)
        gradients = grad_x if of_input else None, grad_weight if of_weight else None, grad.sum(0) if of_bias else None
        return *gradients, None, None, None


def linear(
    x: Tensor, weight: Tensor, rows: Tensor | None, bias: Tensor | None, axis: int, config: TrainingConfig
) -> Tensor:
    """x times `weight`, summed over its `axis`, with the forward and backward products that `config` describes."""
    if x.is_nested:
        raise TypeError(
            "MX training does not take nested tensors; pad the input, or set use_nested_tensor=False on the "
            "TransformerEncoder, as mxquant.quantize_ does and torchao's quantize_ does not"
        )
    forward, seed = config.forward, None
    if forward is not None and (forward.stochastic_casting or forward.scale_rounding == "stochastic"):
        seed = for_this_rank(ops.draw_seed(weight.device))
    *leading, width = x.shape
    tokens = autocast_dense(x).reshape(math.prod(leading), width)
    out = _Linear.apply(tokens, weight, autocast_dense(bias), rows, seed, (axis, config))
    # matmul also returns an unsafe view. FSDP loses its backward hook on an ordinary view that is changed in place.
    return unsafe_view(out, [*leading, out.shape[1]])


def rounded(weight: Tensor, rows: Tensor | None, axis: int, config: MXConfig) -> Tensor:
    """`weight` as `quantize_` would store it, with a straight-through gradient.

    A dense result trains on torch's own ops. Only a packed one rounds its inputs, and only a packed one
    adds up in the same order as the final model, so evaluation gets that too.
    """
    if rows is not None:
        return rounded(torch.cat([weight, rows]), None, axis, config)[: len(weight)]
    if torch.is_grad_enabled() and config.activation_dtype is None:
        return fake_quantize(weight, config, axis=axis)
    return _Pack.apply(weight, config, axis) if torch.is_grad_enabled() else MXTensor.from_hp(weight, config, axis=axis)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, config: MXConfig, axis: int) -> Tensor:
        return MXTensor.from_hp(weight, config, axis=axis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None
