"""What FSDP2, DDP and torch.distributed.checkpoint need of an MXTensor.

A shard, cut along dimension 0, is an MXTensor itself. FSDP gathers its packed parts, and a checkpoint stores it as
`torch.save` would. Some ops must act differently from a dense tensor's for this, and do so only for `callers`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant.formats import Packed
from mxquant.tensor.dispatch import implements, overrides, unsupported
from mxquant.tensor.integrations import accelerate_fsdp
from mxquant.tensor.integrations.callers import FSDP_INIT, MATERIALIZING, REPLICATING, SHARDING, STAGING, called_by
from mxquant.tensor.mxtensor import MXTensor, assemble

aten = torch.ops.aten


def _packed_zeros(t: MXTensor, size: Sequence[int], device: torch.device | None = None) -> MXTensor:
    shape = (*size[: t.axis], *size[t.axis + 1 :], size[t.axis])
    zeros = assemble(Packed.empty(shape, t.format, device or t.device), t.dtype, t.axis, t.activations)
    for part, value in zip(zeros._parts(), (0, 1, 1), strict=False):
        part.fill_(value)
    return zeros


@implements(aten.new_zeros.default, aten.new_empty.default, aten.zeros_like.default, aten.empty_like.default)
def _factory(func: Any, t: MXTensor, size: Sequence[int] | None = None, **options: Any) -> Tensor:
    """Packed zeros for sharding and `Module.to_empty`, which allocate weights this way. Others get a dense tensor."""
    size = t.shape if size is None else size
    fits = len(size) == t.dim() and options.get("dtype") in (None, t.dtype)
    if fits and called_by(SHARDING | STAGING | MATERIALIZING):
        accelerate_fsdp.wrap_loader()
        return _packed_zeros(t, size, options.get("device"))
    return NotImplemented


@overrides(Tensor.is_contiguous)
def _is_contiguous(func: Any, t: MXTensor, *args: Any, **kwargs: Any) -> bool:
    """FSDP refuses transposed parameters, but the parts that it gathers do not depend on the dense strides."""
    return func(t, *args, **kwargs) or called_by(FSDP_INIT)


@overrides(Tensor.narrow)
def _narrow(func: Any, t: MXTensor, *args: Any, **kwargs: Any) -> Tensor:
    """FSDP and DTensor remove their padding this way. It is all zeros, so the cut may fall inside a block."""
    if called_by(SHARDING):
        cut = dict(zip(("dim", "start", "length"), args, strict=False)) | kwargs
        if (cut["dim"], cut["start"]) == (0, 0) and 0 <= cut["length"] <= len(t):
            return _first_rows(t, cut["length"])
    return func(t, *args, **kwargs)


def _first_rows(t: MXTensor, rows: int) -> MXTensor:
    qdata, scale, tensor_scale, format, _ = t.packed
    data_width, scale_width = format.widths(rows)
    ragged = Packed(qdata[..., :data_width], scale[..., :scale_width], tensor_scale, format, rows)
    return assemble(t.packed.rows(slice(rows)) if t.axis else ragged, t.dtype, t.axis, t.activations)


def _padded(t: MXTensor, rows: int) -> MXTensor:
    if rows == len(t):
        return t
    padded = _packed_zeros(t, (rows, *t.shape[1:]))
    if len(t):
        _first_rows(padded, len(t)).copy_(t)
        if t.format.scale_type == "tensor" and t.axis:
            padded._scale[len(t) :] = t._scale[:1]
    elif (scale := _common_scale(padded.packed, t.axis)) is not None:
        scale.fill_(torch.nan)  # No checkpoint fills an empty shard, so its copy of the scale is stale.
    return padded


@implements(aten.constant_pad_nd.default)
def _pad(func: Any, t: MXTensor, pad: Sequence[int], value: float = 0) -> MXTensor:
    if len(pad) != 2 * t.dim() or any(pad[:-1]) or pad[-1] < 0 or value != 0:
        return NotImplemented
    # New values that join an existing block or scale may not decode as zeros, if it is rotated or its scale is NaN.
    extends_scale = t.axis == 0 and (t.format.row_scaled or len(t) % t.block_size)
    if (extends_scale or not len(t)) and not called_by(SHARDING):
        return NotImplemented
    return _padded(t, len(t) + pad[-1]) if pad[-1] else t.clone()


def _common_scale(packed: Packed, axis: int) -> Tensor | None:
    """The scale that every shard has a copy of."""
    if packed.format.rowwise and axis:
        return None
    return packed.scale if packed.format.row_scaled and axis == 0 else packed.tensor_scale


def _parts_to_send(shard: MXTensor) -> list[Tensor]:
    return [torch.atleast_1d(part).contiguous() for part in shard._parts()]


def _join_shards(shard: MXTensor, gathered: Sequence[Tensor], ranks: int, rows: int, check: bool = True) -> Packed:
    """The first `rows` of the weight, from all ranks' parts: views of them, or a copy if blocks run across ranks."""
    qdata, scale, *rest = (part.unflatten(0, (ranks, -1)) for part in gathered)
    format, tensor_scales = shard.format, rest[0] if rest else None
    stacked = Packed(qdata, scale, tensor_scales, format, shard._length)
    copies = _common_scale(stacked, shard.axis)
    if check and copies is not None and not ((copies == copies[0]) | copies.isnan()).all():
        raise ValueError(
            f"the shards of a {format.spec} weight disagree on the scale that they share, as when each quantizes its "
            "own part of a dense checkpoint; quantize before sharding, or load a checkpoint of packed weights"
        )
    if tensor_scales is not None and not format.rowwise:
        stacked = stacked._replace(tensor_scale=tensor_scales[0, 0])
    if shard.axis:
        return stacked.map_rows(lambda part: part.flatten(0, 1)[:rows])

    widths = zip((qdata, scale), format.widths(rows), strict=True)
    qdata, scale = (torch.cat(part.unbind(), -1)[..., :width].contiguous() for part, width in widths)
    return Packed(qdata, scale, stacked.rows(0).tensor_scale, format, rows)


class _AnySize(tuple[int, ...]):
    """A size that passes FSDP's `size != expected` check."""

    def __ne__(self, other: object) -> bool:
        return False


class _PaddedPart(NamedTuple):
    """A part of a padded shard. FSDP expects it to have the dense padded shape, which packed bytes cannot have."""

    part: Tensor

    def size(self) -> _AnySize:
        return _AnySize(self.part.shape)

    def view(self, *shape: int) -> Tensor:
        return self.part.view(*shape)


def pre_all_gather(
    shard: MXTensor, mesh: Any, size: torch.Size, stride: Sequence[int], module: Any, policy: Any
) -> tuple[Sequence[Any], tuple[int, int]]:
    if shard.shape[1:] != size[1:]:
        raise NotImplementedError("an MXTensor can be sharded along dimension 0 only; let shard_placement_fn skip it")
    ranks, rows = mesh.size(), size[0]
    padded = _padded(shard, -(-rows // ranks))
    parts = _parts_to_send(padded)
    return parts if padded is shard else [_PaddedPart(part) for part in parts], (ranks, rows)


def post_all_gather(
    shard: MXTensor, gathered: Sequence[Tensor], sizes: tuple[int, int], dtype: torch.dtype, *, out: Any = None
) -> tuple[MXTensor, list[Tensor]] | None:
    """FSDP keeps the first result, frees its storage after each use, and passes it back as `out` to be refilled."""
    packed = _join_shards(shard, gathered, *sizes, check=out is None or shard.is_cpu)  # Checking would stall a GPU.
    copied = [packed.qdata, packed.scale] if shard.axis == 0 else []
    if out is None:
        return assemble(packed, dtype, shard.axis, shard.activations), copied
    for target, part in zip(out._parts(), copied, strict=False):
        target.data.copy_(part)  # The values are the same, so a graph that saved them must not see a new version.
    return None


@implements("_c10d_functional::all_gather_into_tensor")
def _all_gather(func: Any, shard: MXTensor, ranks: int, group: Any) -> MXTensor:
    """For `DTensor.full_tensor`. It waits at once, so the two ops below have nothing left to do."""
    if shard.axis == 0 and ranks > 1 and len(shard) % shard.block_size:
        raise unsupported(func, f"of shards of {len(shard)} rows, which cut blocks of {shard.block_size}")
    gathered = [_torch_private.wait_tensor(func(part, ranks, group)) for part in _parts_to_send(shard)]
    whole = _join_shards(shard, gathered, ranks, ranks * len(shard))
    return assemble(whole, shard.dtype, shard.axis, shard.activations)


@implements("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def _already_gathered(func: Any, t: MXTensor) -> MXTensor:
    return t


@implements("c10d::scatter_")
def _scatter(func: Any, outputs: list[MXTensor], inputs: list[list[MXTensor]], *args: Any) -> tuple[Any, Any]:
    """For `distribute_tensor`, by which a full state dict is loaded."""
    (shard,) = outputs
    sources = [_parts_to_send(piece) for pieces in inputs for piece in pieces]
    for index, (part, received) in enumerate(zip(shard._parts(), _parts_to_send(shard), strict=True)):
        _, work = func([received], [[parts[index] for parts in sources]] if sources else [], *args)
        if work is not None:
            torch.distributed.Work.unbox(work).wait()
        part.copy_(received.view(part.shape))
    return outputs, work


@implements("c10d::broadcast_")
def _broadcast(func: Any, *args: Any) -> None:
    """Refuse: a receiver with a dense tensor would misread packed bytes, and would round decoded values again."""
    raise NotImplementedError(
        "an MXTensor cannot be broadcast, so broadcast_from_rank0=True cannot send packed weights, and ranks that "
        "expect them will wait. Share the state dict with broadcast_object_list, and load it with "
        "full_state_dict=True alone; or use torch.distributed.checkpoint.load"
    )


def checkpoint_view(shard: MXTensor, index: Any) -> MXTensor:
    """What a checkpoint saves, or loads piece by piece. All pieces of a packed weight have the same shared scales."""
    view: Any = shard.detach()
    view._takes_scale = True
    return view


def _all_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part for t in tensors for part in (t._parts() if isinstance(t, MXTensor) else [t])]


def _travels_as_bytes(tensors: Sequence[Tensor]) -> bool:
    """DDP starts by broadcasting all parameters, joined in buckets. A bucket with packed ones travels as bytes."""
    return any(isinstance(t, MXTensor) for t in tensors) and called_by(REPLICATING)


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    if not _travels_as_bytes(tensors):
        return NotImplemented
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in _all_parts(tensors)])


def _unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not _travels_as_bytes(tensors):
        return NotImplemented
    results = [t.clone(memory_format=torch.contiguous_format) for t in tensors]
    parts = _all_parts(results)
    for part, piece in zip(parts, flat.split([part.nbytes for part in parts]), strict=True):
        part.view(-1).view(torch.uint8).copy_(piece)
    return results


# Autograd decomposes these two ops before an MXTensor sees them.
_torch_private.intercept("flatten_dense_tensors", _flatten)
_torch_private.intercept("unflatten_dense_tensors", _unflatten)

# FSDP and torch.distributed.checkpoint look for these by name.
MXTensor.fsdp_pre_all_gather = pre_all_gather
MXTensor.fsdp_post_all_gather = post_all_gather
MXTensor.__get_tensor_shard__ = checkpoint_view
