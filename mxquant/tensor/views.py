"""MXTensor's views. Any dimension but the blocked one is an ordinary dimension of `qdata` and `scale`.

A view has the strides that the dense view would, so `reshape` and `contiguous` copy exactly when they would for a dense
tensor. A view that cuts or regroups blocks is a DecodedView.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant.formats import Packed
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.dispatch import check_may_decode, implements, unsupported
from mxquant.tensor.integrations.callers import SHARDING, called_by
from mxquant.tensor.mxtensor import MXTensor, assemble

aten = torch.ops.aten

# Views of an MXTensor's parts, and the dimension that blocks then run along; None if the view has no packed form.
_PackedView = tuple[Packed, int] | None


def wrap_dim(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for {rank} dimensions")
    return dim % rank


def packed_dim(t: MXTensor, dim: int) -> int:
    """Where a dimension other than the blocked one lies in the packed parts."""
    return dim - (dim > t.axis)


def _meta_like(t: Tensor) -> Tensor:
    """A tensor of t's shape and strides without data, on which torch can check arguments and work out a layout."""
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")


def copy_strides(t: Tensor, memory_format: torch.memory_format | None = None) -> Sequence[int]:
    """The strides of a dense tensor's `clone`."""
    return _meta_like(t).clone(memory_format=memory_format).stride()


def _view(t: Any, found: _PackedView, size: Sequence[int], stride: Sequence[int], offset: int = 0) -> Tensor:
    """The view of `t` with this dense layout: an MXTensor over the parts in `found`, or else a DecodedView."""
    # A view shares its base's version counter, which an inference tensor cannot do.
    if torch.is_inference_mode_enabled() != t.is_inference():
        with torch.inference_mode(t.is_inference()):
            return _view(t, found, size, stride, offset)
    view: Tensor
    if found is not None:
        view = assemble(found[0], t.dtype, found[1], t.activations, size, stride)
        view._borrows_scale = t._borrows_scale or _leaves_scale_shared(t, view)
        view._takes_scale = t._takes_scale
        view._is_view_in_graph = _torch_private.is_functionalizing()
    elif isinstance(t, DecodedView):
        view = DecodedView(aten.alias.default(t.source), size, stride, t.offset + offset)
    else:
        source = aten.alias.default(t)
        for dim in range(t.dim()):
            if t.stride(dim) == 0:  # An expanded dimension has one element in memory.
                source = aten.slice.Tensor(source, dim, 0, 1)
        view = DecodedView(source, size, stride, offset)
    _torch_private.mark_as_alias(view, t)
    return view


def _leaves_scale_shared(t: MXTensor, view: MXTensor) -> bool:
    """Whether values of `t` outside `view` depend on a row or tensor scale that `view` has too."""
    if t.format.scale_type == "e8m0":
        return False
    by_row = t.format.scale_type == "row" or t.format.rowwise
    return bool(view._length < t._length if by_row else view.numel() < t.numel())


@implements(aten.detach.default, aten.alias.default)
def _alias(func: Any, t: Tensor) -> Tensor:
    return _view(t, (t.packed, t.axis) if isinstance(t, MXTensor) else None, t.shape, t.stride())


@implements(aten.detach_.default)
def _detach_(func: Any, t: Tensor) -> Tensor:
    return t  # Autograd handles this op itself, except under inference_mode.


@implements(aten.t.default)
def _t(func: Any, t: Tensor) -> Tensor:
    if t.dim() > 2:
        raise ValueError(f"t() takes at most 2 dimensions, not shape {tuple(t.shape)}; use transpose()")
    found = (t.packed, t.dim() - 1 - t.axis) if isinstance(t, MXTensor) else None
    return _view(t, found, t.shape[::-1], t.stride()[::-1])


def _permute(t: MXTensor, shape: torch.Size, dims: Sequence[int]) -> _PackedView:
    dims = [dim % t.dim() for dim in dims]
    order = [packed_dim(t, dim) for dim in dims if dim != t.axis]
    packed = t.packed if order == sorted(order) else t.packed.map_rows(lambda part: part.permute(*order, -1))
    return packed, dims.index(t.axis)


def _transpose(t: MXTensor, shape: torch.Size, first: int, second: int) -> _PackedView:
    dims = list(range(t.dim()))
    dims[first], dims[second] = second, first
    return _permute(t, shape, dims)


def _select(t: MXTensor, shape: torch.Size, dim: int, index: int) -> _PackedView:
    dim %= t.dim()
    if dim == t.axis:
        return None
    return t.packed.map_rows(lambda part: part.select(packed_dim(t, dim), index)), t.axis - (dim < t.axis)


def _slice(
    t: MXTensor, shape: torch.Size, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> _PackedView:
    dim %= t.dim()
    qdata, scale, tensor_scale, format, length = t.packed
    if shape == t.shape:
        return t.packed, t.axis
    if dim != t.axis:
        return t.packed.map_rows(lambda part: aten.slice.Tensor(part, packed_dim(t, dim), start, end, step)), t.axis
    first, last, _ = slice(start, end).indices(length)
    if last <= first:
        first = last = 0
    elif step != 1 or first % format.block_size or (last % format.block_size and last != length):
        if t._takes_scale or called_by(SHARDING):  # A shard cannot be a DecodedView.
            raise unsupported("a shard", f"{first}:{last} of dimension {dim}, which cuts blocks of {t.block_size}")
        return None
    low, high = format.blocks(first), format.blocks(last)
    qdata = qdata[..., low * format.block_bytes : high * format.block_bytes]
    scale = scale if format.row_scaled else scale[..., low:high]
    return Packed(qdata, scale, tensor_scale, format, last - first), t.axis


def _expand(t: MXTensor, shape: torch.Size, *args: Any, **kwargs: Any) -> _PackedView:
    leading = list(shape)
    axis = t.axis + len(leading) - t.dim()
    if leading.pop(axis) != t.size(t.axis):
        return None
    return t.packed.map_rows(lambda part: part.expand(*leading, -1)), axis


def _reshape(t: MXTensor, shape: torch.Size, *args: Any) -> _PackedView:
    """There is a packed form if the blocked dimension survives whole, with as many elements on either side of it."""
    before, after = math.prod(t.shape[: t.axis]), math.prod(t.shape[t.axis + 1 :])
    for axis, size in enumerate(shape):
        if size == t.size(t.axis) and math.prod(shape[:axis]) == before and math.prod(shape[axis + 1 :]) == after:
            rows = (*shape[:axis], *shape[axis + 1 :])
            try:
                return t.packed.map_rows(lambda part: part.view(*rows, part.shape[-1])), axis  # noqa: B023
            except (RuntimeError, ValueError):  # The parts' own strides do not allow it.
                break
    return None


_RESHAPES = aten.view.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims
_PACKED_FORMS: dict[Any, Callable[..., _PackedView]] = {
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.expand.default: _expand,
    **dict.fromkeys(_RESHAPES, _reshape),
}


@implements(*_PACKED_FORMS, aten.diagonal.default, aten.unfold.default)
def _any_view(func: Any, t: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layout, found = func(_meta_like(t), *args, **kwargs), None
    if isinstance(t, MXTensor) and func in _PACKED_FORMS:
        found = _PACKED_FORMS[func](t, layout.shape, *args, **kwargs)
    if found is None:
        check_may_decode(func, "where it cuts or regroups blocks")
    return _view(t, found, layout.shape, layout.stride(), layout.storage_offset())


@implements("aten::_unsafe_view", "aten::_reshape_alias")
def _reshaped(func: Any, t: Tensor, size: Sequence[int], *stride: Sequence[int]) -> Tensor:
    view = _any_view(aten.view.default, t, size)
    # reshape calls _unsafe_view on a copy that nothing else holds, so a dense result loses no alias.
    return view if func.is_view or isinstance(view, MXTensor) else NotImplemented


@implements(aten.unbind.int)
def _unbind(func: Any, t: Tensor, dim: int = 0) -> list[Tensor]:
    return [_any_view(aten.select.int, t, dim, index) for index in range(t.size(dim))]


@implements(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
@implements(aten.unsafe_split_with_sizes.default)
def _split(func: Any, t: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate((piece.size(dim) for piece in func(_meta_like(t), sizes, dim)), initial=0)
    return [_any_view(aten.slice.Tensor, t, dim, start, end) for start, end in itertools.pairwise(ends)]


@implements(aten.as_strided.default)
def _as_strided(func: Any, t: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    if (tuple(size), tuple(stride)) != (t.shape, t.stride()) or offset:
        raise unsupported(func, "except with its own shape and strides")
    return _alias(func, t)
