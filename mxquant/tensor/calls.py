"""Overrides of Python-level products and views, above autograd. They apply autocast, and detach frozen weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import _torch_private
from mxquant.tensor.convolution import CONVOLUTION_OF_RANK, call_convolution, trace_convolution
from mxquant.tensor.dispatch import FUNCTION_HANDLERS, overrides
from mxquant.tensor.layers import call_layer, needs_scales_per_sample, round_each_sample
from mxquant.tensor.mxtensor import MXTensor


@overrides(_torch_private.grouped_mm, torch.einsum, torch.tensordot, torch.baddbmm, F.multi_head_attention_forward)
@overrides(Tensor.__getitem__, Tensor.t, Tensor.transpose, Tensor.permute, Tensor.reshape, Tensor.chunk, Tensor.split)
@overrides(Tensor.view, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
def call_detached(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Keep frozen parameters out of the autograd graph: `Module.to` cannot swap one that an old output holds on to."""
    if torch.is_grad_enabled() and not torch.jit.is_tracing():  # A trace must be the same in every grad mode.
        args, kwargs = tuple(map(_detach_frozen, args)), {name: _detach_frozen(x) for name, x in kwargs.items()}
    return func(*args, **kwargs)


def _detach_frozen(x: Any) -> Any:
    frozen = isinstance(x, MXTensor) and isinstance(x, torch.nn.Parameter) and not x.requires_grad
    return x.detach() if frozen else x


def _product_function(*functions: Any) -> Callable[[Callable[..., Tensor]], None]:
    """Like `overrides`, for a handler that takes its arguments by position and after `_with_autocast`."""
    return lambda handler: FUNCTION_HANDLERS.update(
        dict.fromkeys(functions, functools.partial(_with_autocast, handler))
    )


def _with_autocast(handler: Callable[..., Tensor], func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Call `handler` with autocast applied to the dense operands only: torch's would copy the weight on each call."""
    if kwargs:
        return call_detached(func, *args, **kwargs)
    if not _torch_private.any_autocast_enabled():
        return handler(func, *args)
    if sum(isinstance(x, MXTensor) for x in args) > 1:
        return call_detached(func, *args)
    operands = [autocast_dense(x) for x in args]
    with _torch_private.no_autocast():
        return handler(func, *operands)


def autocast_dense(x: Any) -> Any:
    if not isinstance(x, Tensor) or isinstance(x, MXTensor) or x.dtype == torch.float64 or not x.is_floating_point():
        return x
    device = x.device.type
    # torch 2.11 cannot compile is_autocast_available.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if enabled else x


@_product_function(F.linear)
def _linear(func: Any, x: Tensor, weight: MXTensor, bias: Any = None) -> Tensor:
    out = call_layer(x, weight, bias, 1)
    return call_detached(func, x, weight, bias) if out is None else out


@_product_function(torch.addmm)
def _addmm(func: Any, bias: Tensor, x: Tensor, weight: MXTensor) -> Tensor:
    out = call_layer(x, weight, bias, 0) if bias is not None and x.dim() == 2 else None
    return call_detached(func, bias, x, weight) if out is None else out


@overrides(*CONVOLUTION_OF_RANK.values())
def _convolution(
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return _with_autocast(_convolve, func, input, weight, bias, stride, padding, dilation, groups)


def _convolve(func: Any, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    if torch.jit.is_tracing() and not isinstance(options[1], str):  # With a named padding, torch records another op.
        return trace_convolution(x, weight, bias, *options)
    if isinstance(weight, MXTensor) and weight.axis == 1 and CONVOLUTION_OF_RANK.get(weight.dim()) is func:
        if (out := call_convolution(x, weight, bias, *options)) is not None:
            return out
        if needs_scales_per_sample(weight):
            x, weight = round_each_sample(x, weight, x.dim() - weight.dim() + 1)
    return call_detached(func, x, weight, bias, *options)


_product_function(torch.mm, Tensor.mm, torch.bmm, Tensor.bmm)(call_detached)


@_product_function(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(func: Any, a: Tensor, b: Tensor) -> Tensor:
    """Pass matrices of equal rank, or torch would use elementwise ops for a vector, or reshape across blocks."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or 0 in (a.dim(), b.dim()):
        return func(a, b)
    if (out := call_layer(a, b, None, 0)) is not None:
        return out
    x, y = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if isinstance(x, MXTensor) and x.dim() > y.dim() == 2:
        y = y.expand(*x.shape[:-2], -1, -1)
    elif isinstance(y, MXTensor) and y.dim() > x.dim() == 2:
        x = x.expand(*y.shape[:-2], -1, -1)
    out = call_detached(func, x, y)
    out = out.squeeze(-2) if a.dim() == 1 else out
    return out.squeeze(-1) if b.dim() == 1 else out
