"""Writes to an MXTensor. None changes a value outside its target: one that would is refused, before any byte moves.

A write that changes no value beyond the last bit of its dtype changes no byte, so an `AveragedModel` keeps a frozen
weight as it is. If the values given to `copy_` differ from the old ones by over half of a typical rounding error, as
the dense original does, they count as a new weight and are rounded.

Under torch.compile, a write that must check a shared scale breaks the graph, a write to one of two inputs that alias
each other is refused, and a graph that returns a view of what it wrote runs eagerly.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from mxquant import _torch_private, ops
from mxquant.formats import DENSE_DTYPES, Format, Packed, same_encoding
from mxquant.tensor.copies import same_axis_and_encoding, same_values
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.dispatch import implements, overrides
from mxquant.tensor.mxtensor import MXTensor, to_dense
from mxquant.tensor.requantizing import requantize, with_parts

aten = torch.ops.aten


def _store(target: MXTensor, new: Packed, non_blocking: bool = False, takes_scale: bool = False) -> None:
    """Copy new parts into the target's, which stay the same tensors in the same memory."""
    pairs: list[tuple[Tensor, Any]] = list(zip(target._parts(), new, strict=False))
    if target._borrows_scale and not takes_scale:
        # The last part, the row or tensor scale, must stay. Only zeros decode alike under another finite scale.
        old_scale, new_scale = pairs.pop()
        if not same_values(old_scale, new_scale) and (
            ops.dequantize(new, torch.float32).any() or not old_scale.isfinite().all()
        ):
            raise ValueError(
                f"this part of a {target.format.spec} tensor shares a scale with the rest, which the write would "
                "change; write to the whole tensor, or to a clone() of this part"
            )
    for old_part, new_part in pairs:
        aten.copy_.default(old_part, new_part.reshape(old_part.shape), non_blocking)


def _can_hold(target: MXTensor, source: MXTensor) -> bool:
    """Whether the target can take the source's bytes and every one of its tensor scales."""
    holds_scales = target.format.rowwise or not source.packed.as_tensorwise().format.rowwise
    return holds_scales and same_axis_and_encoding(target, source)


def _activations_after_copy(target: MXTensor, source: MXTensor) -> Format | None:
    """The target keeps its way of rounding inputs, but a calibrated scale for them belongs to the source's values."""
    ours, theirs = target.activations, source.activations
    if ours is None or theirs is None or theirs.fixed_scale in (None, ours.fixed_scale):
        return ours
    if not same_encoding(ours, theirs):
        return ours
    if not isinstance(target, nn.Parameter):  # The scale is not in the memory that a view shares with its parameter.
        raise ValueError(
            f"copying {source} into a view or a shard would lose its calibrated input scale; copy it into the whole "
            "parameter, as load_state_dict does, or use load_state_dict(assign=True)"
        )
    return theirs


@implements(aten.copy_.default)
def _copy_(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, MXTensor):
        assert isinstance(source, MXTensor)
        if target.shape == source.shape and target.dtype in DENSE_DTYPES and not non_blocking:
            ops.dequantize_into(target.movedim(source.axis, -1), source.packed)
            return target
        return func(target, source.dequantize(target.dtype if target.dtype in DENSE_DTYPES else None), non_blocking)
    if isinstance(source, MXTensor) and not _can_hold(target, source):
        raise ValueError(
            f"copying {source} into {target} would round its values again. To do that, copy its dequantize(); "
            "to take it as it is, use load_state_dict(assign=True)"
        )
    source = source.expand(target.shape)
    if isinstance(source, MXTensor):
        new = source.packed.as_rowwise() if target.format.rowwise else source.packed.as_tensorwise()
        activations = _activations_after_copy(target, source)
        _store(target, new, non_blocking, target._takes_scale)
        if activations != target.activations:
            target._set_activations(activations)
    else:
        write(target, to_dense(source))
    return target


@implements("aten::_foreach_copy_")
def _foreach_copy_(func: Any, targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def write(target: Any, values: Tensor, keep: Tensor | None = None, is_update: bool = False) -> None:
    """Quantize dense `values` into an MXTensor or a DecodedView. `requantize` explains the other arguments."""
    if target.is_meta:
        return
    if isinstance(target, DecodedView):  # Write its whole source, and keep what lies outside the view.
        (whole, part), (whole_keep, part_keep) = target.new_buffer(target.dtype), target.new_buffer(torch.bool)
        target.source.dequantize(out=whole)
        whole_keep.fill_(True)
        part.copy_(values)
        part_keep.fill_(False) if keep is None else part_keep.copy_(keep)
        target, values, keep = target.source, whole, whole_keep
    values = values.detach().to(target.device, values.dtype if values.dtype in DENSE_DTYPES else torch.float32)
    values, keep = values.movedim(target.axis, -1), None if keep is None else keep.movedim(target.axis, -1)
    parts = requantize(target._parts(), target.format.spec, target.dtype, values, keep, is_update)
    _store(target, with_parts(target.format, target._length, parts))


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(func: Any, t: MXTensor, value: Tensor) -> None:
    if isinstance(value, MXTensor):
        func(t, value)
        t.qdata, t._scale, t.tensor_scale, t.format, t._length = value.packed
        t._set_activations(value.activations)
        t.axis, t._borrows_scale = value.axis, value._borrows_scale
    elif type(value) in (Tensor, nn.Parameter) and value.shape != t.shape and isinstance(t, nn.Parameter):
        # transformers resizes an embedding this way. Quantizing it would round the old rows a second time.
        warnings.warn("a packed parameter was given dense data of another shape, and is dense now", stacklevel=3)
        torch.utils.swap_tensors(t, nn.Parameter(value.detach(), t.requires_grad))
    else:
        raise TypeError(
            f"an MXTensor's data cannot be set to a {type(value).__name__}; "
            "use copy_() to quantize new values, or mxquant.dequantize_() to make the model dense"
        )


def _can_take_data(target: Tensor, source: Tensor) -> Any:
    """`dense.data = quantized` calls none of our handlers, and would leave a tensor that crashes on its first use."""
    if not any(isinstance(t, MXTensor | DecodedView) for t in (target, source)):
        return NotImplemented
    return type(target) is type(source) is MXTensor and _torch_private.can_take_data(target, source)


_torch_private.intercept("_has_compatible_shallow_copy_type", _can_take_data)
