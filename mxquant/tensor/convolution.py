"""Convolutions whose weight is packed in blocks along its input channels.

The parts of such a weight are `[outputs, *kernel, bytes]`, which is torch's channels-last order. So the work is done in
that order, and the result then gets the memory format that a dense weight would have given it.

With one group, a pointwise convolution is a product with the packed weight. So is a larger kernel on a CPU, over the
input's patches, if the input is small beside the weight. Any other dequantizes the weight for torch's convolution.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import _torch_private, ops
from mxquant.formats import SHARED_SCALES, Format, Packed, check_dense
from mxquant.tensor.dispatch import implements
from mxquant.tensor.layers import BIAS_TYPES, call_layer
from mxquant.tensor.mxtensor import MXTensor, assemble, to_dense
from mxquant.tensor.products import is_fusable_bias

aten = torch.ops.aten

CONVOLUTION_OF_RANK: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}  # by the weight's rank

# From this many output channels, int8 products are worth the copying of patches, as long as those fit in the caches.
_MANY_OUTPUTS, _MAX_PATCH_VALUES = 256, 1 << 22


class Window(NamedTuple):
    """How a convolution's kernel moves along one spatial dimension."""

    size: int
    stride: int
    before: int  # zeros added in front of the input
    after: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def positions(self, length: int) -> int:
        return (self.before + length + self.after - self.span) // self.stride + 1


def windows(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """A window for each spatial dimension, from arguments in any form that `F.conv2d` takes. Empty if they are bad."""
    stride, dilation = _for_each(stride, kernel), _for_each(dilation, kernel)
    before = after = _for_each(0 if isinstance(padding, str) else padding, kernel)
    if {len(stride), len(before), len(dilation)} != {len(kernel)} or min(*stride, *dilation) < 1 or min(before) < 0:
        return []
    if padding == "same":
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return list(map(Window, kernel, stride, before, after, dilation))


def _for_each(value: Any, kernel: Sequence[int]) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * len(kernel) if len(values) == 1 else values


def patches(x: Tensor, kernel_windows: Sequence[Window]) -> Tensor:
    """The values that each output of a convolution reads from batched x: `[batch, *positions, kernel x channels]`."""
    x = x.movedim(1, -1)
    if any(window.before or window.after for window in kernel_windows):
        x = F.pad(x, [0, 0, *(zeros for window in reversed(kernel_windows) for zeros in (window.before, window.after))])
    if all(window.size == window.stride == 1 for window in kernel_windows):
        return x
    for dim, window in enumerate(kernel_windows, 1):
        x = x.unfold(dim, window.span, window.stride)
        x = x if window.dilation == 1 else x[..., :: window.dilation]
    return x.movedim(len(kernel_windows) + 1, -1).flatten(len(kernel_windows) + 1)


def _has_packed_form(weight: Tensor, transposed: bool) -> bool:
    return isinstance(weight, MXTensor) and weight.axis == 1 and weight.dim() in CONVOLUTION_OF_RANK and not transposed


@implements(aten.convolution.default, "aten::_convolution")
def _convolution(func: Any, x: Tensor, weight: MXTensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options[:6]
    if not _has_packed_form(weight, transposed):
        return NotImplemented
    bias = None if bias is None else to_dense(bias)
    return _convolve(_multiply, to_dense(x), weight, bias, stride, padding, dilation, groups)


def call_convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Tensor | None:
    """The shortcut past the dispatcher for a convolution that needs no gradient. None if torch must run the call."""
    if type(x) is not Tensor or type(weight) is not MXTensor or type(bias) not in BIAS_TYPES:
        return None
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)):
        return None
    plain = x.is_cpu and x.dim() == weight.dim() and not isinstance(options[1], str)
    if not plain or not _torch_private.can_bypass_dispatcher():
        return None
    # The result is a view, and autograd restricts writes to views that were made without it.
    return _convolve(_multiply_directly, x, weight, bias, *options).detach()


def _convolve(multiply: Callable[..., Tensor], x: Tensor, weight: MXTensor, bias: Any, *options: Any) -> Tensor:
    check_dense("the input", x)
    stride, padding, dilation, groups = options
    kernel_windows = windows(weight.shape[2:], stride, padding, dilation)
    if groups == 1 and _suits_matrix_product(x, weight, bias, kernel_windows):
        out = multiply(patches(x, kernel_windows), weight, bias)
    else:  # torch also reports bad arguments.
        values = ops.dequantize_into(x.new_empty(weight.packed.shape), weight.packed).movedim(-1, 1)
        with _torch_private.no_autocast():
            out = CONVOLUTION_OF_RANK[weight.dim()](_rounded(x, weight.activations), values, bias, *options)
        out = out.movedim(1, -1)
    return _in_torchs_format(out, x, weight)


def _multiply(rows: Tensor, weight: MXTensor, bias: Tensor | None) -> Tensor:
    return ops.linear(rows, _as_matrix(weight.packed), bias, weight.activations)


def _multiply_directly(rows: Tensor, weight: MXTensor, bias: Tensor | None) -> Tensor:
    """`_multiply` by a linear layer's shortcut, which keeps its description of the weight between calls."""
    matrix = weight._matrix
    if matrix is None or _addresses(matrix) != _addresses(weight):
        matrix = weight._matrix = assemble(_as_matrix(weight.packed), weight.dtype, 1, weight.activations)
    out = call_layer(rows, matrix, bias, 1)
    return _multiply(rows, weight, bias) if out is None else out


def _addresses(weight: MXTensor) -> list[int]:
    return [part.data_ptr() for part in weight._parts()]


def trace_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """The op that TorchScript records. torch calls it inside `aten.convolution`, which our handler replaces."""
    if x.dim() < weight.dim():
        return trace_convolution(x.unsqueeze(0), weight, bias, *options).squeeze(0)
    stride, padding, dilation, extra = (_for_each(value, weight.shape[2:]) for value in (*options[:3], 0))
    flags = False, False, True, True  # for cuDNN
    return _torch_private.convolution(x, weight, bias, stride, padding, dilation, False, extra, options[3], *flags)


@implements(aten.convolution_backward.default)
def _convolution_backward(func: Any, grad: Tensor, x: Tensor, weight: MXTensor, *options: Any) -> Any:
    *_, transposed, _, _, (_, of_weight, _) = options
    if not _has_packed_form(weight, transposed):
        return NotImplemented
    # The gradient passes straight through the rounding, so that of the weight is taken at the rounded input.
    x = _rounded(to_dense(x), weight.activations if of_weight else None)
    # The call differs from the forward pass's, or torch.compile would keep that dense weight alive until now.
    return func(to_dense(grad), x, weight.dequantize(grad.dtype), *options)


def _rounded(x: Tensor, activations: Format | None) -> Tensor:
    if activations is None or x.dim() < 2:
        return x
    return ops.dequantize(ops.cast(x.movedim(1, -1), activations), x.dtype).movedim(-1, 1)


def _suits_matrix_product(x: Tensor, weight: MXTensor, bias: Tensor | None, kernel_windows: list[Window]) -> bool:
    """Whether to multiply the input's patches by the packed weight, and not to dequantize it for torch's kernels."""
    outputs, inputs, *kernel = weight.shape
    if not kernel_windows or x.dim() != weight.dim() or x.size(1) != inputs or not weight.numel():
        return False
    positions = [window.positions(length) for window, length in zip(kernel_windows, x.shape[2:], strict=True)]
    if any(size < 1 for size in (*positions, *x.shape[2:])) or not (bias is None or is_fusable_bias(bias, x, outputs)):
        return False
    format, activations = weight.format, weight.activations
    is_pointwise = all(window.size == window.stride == 1 for window in kernel_windows)
    if activations and activations.scale_type in SHARED_SCALES and not is_pointwise:
        return False  # That scale comes from the whole input, and the patches may leave out its largest value.
    if math.prod(kernel) == 1:
        return True
    if inputs % format.block_size or format.row_scaled or format.rowwise:
        return False  # The blocks of the kernel's positions do not join into one row.
    if not x.is_cpu or not _torch_private.is_plain(x):  # A compiled graph must not depend on the input's size.
        return False
    rows = len(x) * math.prod(positions)
    if activations and activations.elem_dtype == "int8" and outputs >= _MANY_OUTPUTS:
        return rows <= outputs or rows * inputs * math.prod(kernel) <= _MAX_PATCH_VALUES
    return rows <= outputs  # The patches are then smaller than the dequantized weight, and faster too.


def _as_matrix(weight: Packed) -> Packed:
    """The weight with one row for each output channel."""
    length = math.prod(weight.shape[1:])
    return weight.map_rows(lambda part: part.flatten(1))._replace(length=length)


def _is_channels_last(t: Tensor) -> bool:
    """Whether this operand makes torch give a channels-last result, which a 1-D convolution never has."""
    batch, channels, *spatial = t.stride()
    order = batch, *spatial, channels
    return t.dim() > 3 and channels < spatial[-1] and all(a >= b for a, b in itertools.pairwise(order))


def _in_torchs_format(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`out`, which is `[batch, *positions, channels]`, in the shape and memory format that torch would return."""
    if _is_channels_last(x) or _is_channels_last(weight):
        return out.contiguous().movedim(-1, 1)
    batch, *positions, channels = out.shape
    if out.is_cpu and out.dtype == torch.float32 and _torch_private.is_plain(out) and out.is_contiguous() and batch:
        # torch's channel shuffle transposes float32 up to ten times as fast as its copy does. Each sample is passed
        # as one pixel, with a group of channels for each position.
        pixels = out.view(batch, 1, 1, -1).movedim(-1, 1)
        return F.channel_shuffle(pixels, math.prod(positions)).view(batch, channels, *positions)
    return out.movedim(-1, 1).contiguous()
