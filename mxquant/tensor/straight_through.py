"""Rounding a dense tensor as a format would, with a gradient that passes straight through."""

from typing import Any

import torch
from torch import Tensor

from mxquant import ops
from mxquant._torch_private import is_transformed
from mxquant.custom_format import CustomFormat
from mxquant.formats import SHARED_SCALES, Format


def straight_through(
    x: Tensor, format: Format | CustomFormat, stochastic: bool, axis: int, generator: torch.Generator | None = None
) -> Tensor:
    """`mxquant.fake_quantize` for checked arguments. `axis` is not negative."""
    transformed = not torch.compiler.is_compiling() and is_transformed()
    return (_Transformable if transformed else _StraightThrough).apply(x, format, stochastic, axis, generator)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, format: Format | CustomFormat, stochastic: bool, axis: int, generator: Any) -> Tensor:
        return ops.fake_quantize(x, format, axis, stochastic, generator)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass  # torch.func needs this method, though backward needs nothing.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


class _Transformable(_StraightThrough):
    """Adds the rules for `vmap` and forward-mode derivatives. torch.compile refuses a Function that has `jvp`."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *args: Any) -> Tensor:
        return tangent.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def vmap(
        info: Any, dims: Any, x: Tensor, format: Format | CustomFormat, stochastic: bool, axis: int, generator: Any
    ) -> tuple[Tensor, int]:
        if (stochastic or format.scale_rounding == "stochastic") and info.randomness != "different":
            raise RuntimeError(f"stochastic rounding needs vmap(randomness='different'), not {info.randomness!r}")
        samples = x.movedim(dims[0], 0)
        if format.scale_type in SHARED_SCALES and len(samples):
            return torch.stack([straight_through(each, format, stochastic, axis, generator) for each in samples]), 0
        return straight_through(samples, format, stochastic, axis + 1, generator), 0
