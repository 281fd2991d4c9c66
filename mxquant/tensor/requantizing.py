"""The bytes of a packed tensor after a write: the old ones if no value changes, and otherwise a new cast.

A write is refused if that cast would lose most of the change, or would change a value outside the write's target.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import ops
from mxquant.formats import Format, Packed, parse_format

_SAMPLE_SIZE = 2**14  # values


def equal_or_nan(a: Tensor, b: Tensor) -> Tensor:
    """Elementwise equality under which NaN equals NaN."""
    return (a == b) | (a.isnan() & b.isnan())


def with_parts(format: Format, length: int, parts: list[Tensor]) -> Packed:
    return Packed(parts[0], parts[1], parts[2] if parts[2:] else None, format, length)


@torch.library.custom_op("mxquant::requantize", mutates_args=())
def requantize(
    parts: list[Tensor], spec: str, dtype: torch.dtype, values: Tensor, keep: Tensor | None, is_update: bool
) -> list[Tensor]:
    """New `parts` that hold `values`. It is an op so that its checks, which read values, also run in a compiled graph.

    Args:
        parts: the target's packed parts, which are not changed.
        spec: its format.
        dtype: its dense dtype.
        values: what it should hold, with the blocked dimension last.
        keep: True where no value may change.
        is_update: whether `values` were computed from the target's, as by `add_`, and not assigned, as by `copy_`.
    """
    old = with_parts(parse_format(spec), values.shape[-1], parts)
    if not is_update and keep is None and _is_another_tensor(old, dtype, values):
        new = _cast(values, old.format)
    else:
        new = _checked_cast(old, dtype, values, keep, is_update)
    pairs: Iterable[tuple[Tensor, Any]] = zip(parts, new, strict=False)
    return [torch.empty_like(part).copy_(result.reshape(part.shape)) for part, result in pairs]


@requantize.register_fake
def _(parts: list[Tensor], *args: object) -> list[Tensor]:
    return [torch.empty_like(part) for part in parts]


def _is_another_tensor(old: Packed, dtype: torch.dtype, values: Tensor) -> bool:
    """Whether a sample of rows shows that `values` are not a small edit of `old`. This keeps loading fast."""
    if values.dim() < 2 or values.numel() <= _SAMPLE_SIZE:
        return False
    rows = slice(None, None, values.numel() // _SAMPLE_SIZE)
    before, sample = ops.dequantize(old.rows(rows), dtype), values[rows]
    mostly_changed = bool(_is_unchanged(before, sample).float().mean() < 0.5)
    return mostly_changed and not _is_small_edit(before.float(), sample.float(), old.format)


def _checked_cast(old: Packed, dtype: torch.dtype, values: Tensor, keep: Tensor | None, is_update: bool) -> Packed:
    before = ops.dequantize(old, dtype)
    if torch.equal(before, values) or _is_unchanged(before, values).all():  # The first test is far faster.
        return old
    new = _cast(values, old.format) if keep is None else _cast_partly(values, old, keep)
    before, values = before.float(), values.float()
    is_lost = _loses_change(before, values, ops.dequantize(new, dtype))
    if is_lost and (is_update or _is_small_edit(before, values, old.format)):
        raise NotImplementedError(
            f"rounding to {old.format.spec} would undo most of this write. Packed weights are not trainable, and take "
            "no small updates: call mxquant.dequantize_(model) first, and quantize_ again afterwards"
        )
    return new


def _is_unchanged(before: Tensor, values: Tensor) -> Tensor:
    """Elementwise equality up to the last bit, which averaging equal values can change, as in an EMA."""
    coarser = max(torch.finfo(before.dtype), torch.finfo(values.dtype), key=lambda info: info.eps)
    tolerances = max(coarser.eps, 1e-6), coarser.eps * coarser.smallest_normal
    return torch.isclose(values.float(), before.float(), *tolerances, equal_nan=True)


def _cast(x: Tensor, format: Format) -> Packed:
    packed = ops.cast(x, dataclasses.replace(format, reciprocal=False))
    if format.reciprocal and packed.tensor_scale is not None:
        packed.tensor_scale.reciprocal_()
    return packed._replace(format=format)


def _cast_partly(values: Tensor, old: Packed, keep: Tensor) -> Packed:
    """A cast with the old bytes of each block (or scaled row) that is kept whole, since a second cast could differ."""
    format, new = old.format, _cast(values, old.format)
    if format.row_scaled:
        kept = kept_bytes = keep.all(-1, keepdim=True) if format.scale_type == "row" else keep.all()
    else:
        padded = F.pad(keep, (0, -old.length % format.block_size), value=True)
        kept = padded.unflatten(-1, (-1, format.block_size)).all(-1)
        kept_bytes = kept.repeat_interleave(format.block_bytes, -1)
    scale = old.scale if format.interleaved else old.scale.where(kept, new.scale)
    if format.rowwise and old.tensor_scale is not None:
        new = new._replace(tensor_scale=old.tensor_scale.where(keep.all(-1, keepdim=True), new.row_tensor_scales()))
    new = new._replace(qdata=old.qdata.where(kept_bytes, new.qdata), scale=scale)
    if not equal_or_nan(*(ops.dequantize(packed, torch.float32) for packed in (new, old)))[keep].all():
        raise ValueError(
            f"this part of a {format.spec} tensor shares a scale with other values, which the write would "
            "change; write to a dequantize() of the whole tensor, and copy_() that back"
        )
    return new


def _loses_change(before: Tensor, wanted: Tensor, rounded: Tensor) -> bool:
    """Whether `rounded` goes less than half of the way from `before` to `wanted`, or ends further from it."""
    change, error = (wanted - before).nan_to_num_(0, 0, 0), (wanted - rounded).nan_to_num_(0, 0, 0)
    largest = max(change.max(), -change.min())  # Dividing by it keeps the squares in float32's range.
    change, error = change.div_(largest).flatten(), error.div_(largest).flatten()
    size = change @ change
    return bool(error @ change > size / 2 or error @ error > size)


def _is_small_edit(before: Tensor, wanted: Tensor, format: Format) -> bool:
    """Whether `wanted` is `before` plus a small change, and not the dense weight that `before` was rounded from.

    Rounding undoes the difference in both cases, but loading that dense weight loses nothing. The dense weight differs
    from `before` by an ordinary rounding error, which is smaller than an independent one for half of the values. A
    small edit is smaller for most of them.
    """
    # Shrinking moves values off the format's grid. Growing could also double a block's scale, and so its errors.
    unrelated = wanted * (1 - torch.arange(wanted.shape[-1], device=wanted.device).sin().abs() / 4)
    ordinary_error = ops.dequantize(_cast(unrelated, format), torch.float32).sub_(unrelated).abs_()
    changed = wanted != before
    smaller = changed & ((wanted - before).abs_() < ordinary_error)
    # A few values, or a few distinct ones as in a ternary weight, can all be near the grid by chance.
    count = changed.sum()
    return bool(smaller.sum() > 0.6 * count + 1.5 * count.sqrt()) and len(before[changed][:4096].unique()) > 8
