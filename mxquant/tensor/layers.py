"""The shortcuts that linear and embedding layers take past the dispatcher, when no mode or tracer is active."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxquant import ops
from mxquant._torch_private import can_bypass_dispatcher, is_transformed, version_of
from mxquant.formats import SHARED_SCALES
from mxquant.tensor.dispatch import overrides
from mxquant.tensor.mxtensor import MXTensor, assemble
from mxquant.tensor.products import is_fusable_bias
from mxquant.tensor.straight_through import straight_through

BIAS_TYPES = (type(None), Tensor, nn.Parameter)


def call_layer(x: Any, weight: Any, bias: Any, summed: int) -> Tensor | None:
    """x times a frozen weight, summed over its dimension `summed`, plus bias. None if torch must run the call."""
    if type(x) is not Tensor or type(weight) is not MXTensor or type(bias) not in BIAS_TYPES or weight.axis != summed:
        return None
    if needs_grad := torch.is_grad_enabled():
        if weight.requires_grad:
            return None
        needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
        if needs_grad and weight.is_inference():
            return None
    out = None
    if can_bypass_dispatcher():
        layer = weight._layer
        if layer is None or not layer.describes(weight.qdata, weight._scale, weight.tensor_scale):
            layer = weight._layer = ops.Layer(weight.packed, weight.activations)
        out = layer.multiply(x, bias)
    if out is None:
        fusable = weight.qdata.dim() == 2 and (bias is None or is_fusable_bias(bias, x, len(weight.qdata)))
        if not fusable or torch.jit.is_tracing():
            return None
        if is_transformed():
            if not needs_scales_per_sample(weight):
                return None
            x, weight = round_each_sample(x, weight, x.dim() - 1)
            return F.linear(x, weight if summed else weight.T, bias)
        with torch.no_grad() if needs_grad else contextlib.nullcontext():
            out = ops.linear(x, weight.packed, bias, weight.activations)
    # Both paths record the same node, since checkpointing may repeat a profiled forward pass without the profiler.
    return _record(x, bias, (weight, out)) if needs_grad else out


def needs_scales_per_sample(weight: MXTensor) -> bool:
    """Whether the weight's inputs share a scale under a transform. torch's vmap would give all samples one scale."""
    return weight.activations is not None and weight.activations.scale_type in SHARED_SCALES and is_transformed()


def round_each_sample(x: Tensor, weight: MXTensor, axis: int) -> tuple[Tensor, MXTensor]:
    """x rounded along `axis` as the weight would round it, and the same weight without that rounding."""
    assert weight.activations is not None
    rounded = straight_through(x, weight.activations, False, axis)
    return rounded, assemble(weight.packed, weight.dtype, weight.axis, None, weight.shape, weight.stride())


class _LayerGradient(torch.autograd.Function):
    """Attaches a layer's gradient to its output, which has been computed already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight_and_output: tuple[MXTensor, Tensor]) -> Tensor:
        weight, out = weight_and_output
        # Not save_for_backward: `Module.to` cannot swap a parameter that autograd has saved.
        ctx.saved_weight = weight, version_of(weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, version), (of_input, of_bias, _) = ctx.saved_weight, ctx.needs_input_grad
        if of_input and version_of(weight) != version:
            raise RuntimeError(
                "a packed weight needed for gradient computation has been modified by an inplace operation"
            )
        grad_x = None
        if of_input and (torch.is_grad_enabled() or is_transformed()):  # Only torch's product has derivatives.
            grad_x = grad @ (weight if weight.axis else weight.T)
        elif of_input:
            grad_x = ops.matmul(grad, weight.packed)
        return grad_x, grad.sum_to_size(grad.shape[-1]) if of_bias else None, None


# Function.apply without its preparations for torch.func, which is not active where this is called.
_record = super(torch.autograd.Function, _LayerGradient).apply


@overrides(F.embedding)
def _embedding(func: Any, ids: Any, weight: Any, *args: Any, **options: Any) -> Tensor:
    plain = type(ids) is Tensor and type(weight) is MXTensor and not args and options.get("max_norm") is None
    if not plain or weight.axis != 1 or weight.dim() != 2 or weight.requires_grad or not can_bypass_dispatcher():
        return func(ids, weight, *args, **options)
    rows = weight.packed.map_rows(lambda part: torch.embedding(part, ids))
    return ops.dequantize_into(rows.qdata.new_empty(rows.shape, dtype=weight.dtype), rows)
