"""`fake_quantize`, and the formats that it takes."""

import torch
from torch import Tensor

from mxquant.config import WeightConfig
from mxquant.custom_format import CustomFormat
from mxquant.formats import Format
from mxquant.tensor.arguments import requested_cast
from mxquant.tensor.mxtensor import checked_input
from mxquant.tensor.straight_through import straight_through

FormatLike = str | torch.dtype | WeightConfig | CustomFormat


def fake_quantize(x: Tensor, config: FormatLike, *, axis: int = -1, generator: torch.Generator | None = None) -> Tensor:
    """Round `x` to a format's values and keep it dense. The gradient passes straight through, even where values clip.

    For a format that can be packed, the values are those of `MXTensor.from_hp(x, config, axis=axis).dequantize()`.
    So an MX format's name means the OCP standard's "floor" scales; pass an `MXConfig` for those of `quantize_`.
    Autocast does not change the values. A block that holds a NaN or an Inf becomes NaN.

    Args:
        x: a float32, bfloat16 or float16 tensor of any shape and strides, with at least one dimension. The result has
            this dtype too, so use float32 if elements times scales need more bits than the others have.
        config: a `CustomFormat`; a format's name ("mxfp4", "mxfp6", "mxfp8", "mxint8" or "nvfp4") or an element type;
            or an `MXConfig` or `Float8Config`, to round as `quantize_` rounds a weight.
        axis: the dimension that blocks run along.
        generator: the source of stochastic rounding's noise; by default torch's own for the device of `x`.

    Returns:
        A new contiguous tensor with the shape, dtype and device of `x`.

    Raises:
        TypeError: `x` is not a dense tensor of one of those dtypes, or `config` is another kind of config.
        ValueError: the name is not known, `axis` is out of range, or `x` has too few dimensions for a tile.
    """
    format, stochastic = checked_format(config, "config")
    x, axis = checked_input(x, axis)
    if isinstance(format, CustomFormat):
        format.check_rank(x.dim())
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    return straight_through(x, format, stochastic, axis, generator)


def checked_format(config: FormatLike, argument: str) -> tuple[Format | CustomFormat, bool]:
    """The format that an argument stands for, and whether its elements are rounded at random."""
    if isinstance(config, CustomFormat):
        return config, config.rounding == "stochastic"
    return requested_cast(config, argument=argument)[:2]
