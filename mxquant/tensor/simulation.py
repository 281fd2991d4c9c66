"""Rounding a dense tensor as a format would, with a gradient."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mxquant import ops
from mxquant._torch_private import is_transformed
from mxquant.formats import Format
from mxquant.tensor.arguments import requested_cast
from mxquant.tensor.mxtensor import checked_input

if TYPE_CHECKING:
    from mxquant.config import WeightConfig

SHARED_SCALES = ("e4m3", "tensor")  # the scale types under which all rows of a tensor share a scale


def fake_quantize(x: Tensor, config: "str | torch.dtype | WeightConfig", *, axis: int = -1) -> Tensor:
    """Round `x` to a format's values and keep it dense. The gradient passes straight through, even where values clip.

    The values are those of `MXTensor.from_hp(x, config, axis=axis).dequantize()`. Autocast does not change them.

    Args:
        x: a float32, bfloat16 or float16 tensor of any shape and strides, with at least one dimension.
        config: a format's name ("mxfp4", "mxfp6", "mxfp8", "mxint8" or "nvfp4") or an element type; or an `MXConfig`
            or `Float8Config`, to round as `quantize_` rounds a weight.
        axis: the dimension that blocks run along.

    Returns:
        A new contiguous tensor with the shape, dtype and device of `x`.

    Raises:
        TypeError: `x` is not a dense tensor of one of those dtypes, or `config` is another kind of config.
        ValueError: the name is not known, or `axis` is out of range.
    """
    format, stochastic, _ = requested_cast(config, argument="config")
    x, axis = checked_input(x, axis)
    return straight_through(x, format, stochastic, axis)


def straight_through(x: Tensor, format: Format, stochastic: bool, axis: int) -> Tensor:
    """`fake_quantize` for checked arguments."""
    transformed = not torch.compiler.is_compiling() and is_transformed()
    return (_Transformable if transformed else _StraightThrough).apply(x, format, stochastic, axis)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, format: Format, stochastic: bool, axis: int) -> Tensor:
        return ops.dequantize(ops.cast(x.movedim(axis, -1), format, stochastic), x.dtype, axis)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass  # torch.func needs this method, though backward needs nothing.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


class _Transformable(_StraightThrough):
    """Adds the rules for `vmap` and forward-mode derivatives. torch.compile refuses a Function that has `jvp`."""

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *args: Any) -> Tensor:
        return tangent.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, format: Format, stochastic: bool, axis: int) -> tuple[Tensor, int]:
        if (stochastic or format.scale_rounding == "stochastic") and info.randomness != "different":
            raise RuntimeError(f"stochastic rounding needs vmap(randomness='different'), not {info.randomness!r}")
        samples = x.movedim(dims[0], 0)
        if format.scale_type in SHARED_SCALES and len(samples):
            return torch.stack([straight_through(sample, format, stochastic, axis) for sample in samples]), 0
        return straight_through(samples, format, stochastic, axis + 1), 0
