"""torch.distributed's collectives, with values that are quantized for the transfer."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mxquant.comm._codecs import Codec, MXCodec, check_codec
from mxquant.comm._exchange import Exchange
from mxquant.formats import check_dense
from mxquant.wire._arguments import counts

_MXFP4 = MXCodec()
_OPS = dist.ReduceOp.SUM, dist.ReduceOp.AVG


def all_reduce(
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: Codec = _MXFP4,
) -> dist.Work | None:
    """Replace `tensor` with its SUM or AVG over the ranks, bit-identical on all of them.

    Each rank's values are rounded by the codec and added up in float32, and the result is rounded by the codec again.
    So it rounds twice for any number of ranks, and it sends as many values as a ring does. A finite sum saturates at
    the dtype's largest value, unless it overflows float32. A stochastic codec draws its seed from torch's default
    generator, and ranks get different noise even when they are seeded alike.

    CPU tensors travel by `isend` and `irecv` with the tag 0x4D585100. The group's timeout counts from when the
    collective before this one has finished.

    Args:
        tensor: the input and output, with any strides.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        group: the process group; by default, all ranks.
        async_op: whether to return before the collective has finished.
        codec: how values are encoded for the transfer; the same on all ranks.

    Returns:
        A `Work` if `async_op` is set and this rank is in the group, and otherwise None.

    Raises:
        TypeError: a tensor is not a dense float32, bfloat16 or float16 one, or `codec` is not a codec.
        ValueError: `op` is not supported, the sizes or devices do not fit, the output is expanded, or ranks with CPU
            tensors made calls that do not match.
        RuntimeError: a rank died, or the group's timeout passed.
    """
    average = _is_average(op)
    if (exchange := _checked_exchange(codec, group, tensor=tensor)) is None:
        return None

    def job() -> None:
        dense = tensor.detach().contiguous()
        if dense.numel():
            exchange.all_reduce(dense.view(-1).split(exchange.shard_size * exchange.size), average)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)

    sizes = [tensor.numel()] * exchange.size
    name = f"all_reduce ({'AVG' if average else 'SUM'}) of {tensor.dtype}"
    return exchange.run(name, job, [tensor], sizes, sizes, async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: Codec = _MXFP4,
) -> dist.Work | None:
    """Send each rank a split of `input`, and join the splits that come in `output`.

    Split sizes count along dimension 0, may be zero, and are equal if left out. Each split is encoded on its own.

    Args:
        output: receives the splits, in rank order.
        input: the splits to send, in rank order.
        output_split_sizes: the length that comes from each rank.
        input_split_sizes: the length that goes to each rank.
        group, async_op, codec: as for `all_reduce`, which also describes the return value and the errors.
    """
    if (exchange := _checked_exchange(codec, group, output=output, input=input)) is None:
        return None
    sent = _split_lengths("input", input, input_split_sizes, exchange.size)
    received = _split_lengths("output", output, output_split_sizes, exchange.size)
    job = partial(exchange.all_to_all, output.detach(), input.detach(), sent, received)
    return exchange.run("all_to_all_single", job, [output, input], sent, received, async_op)


def all_gather_single(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: Codec = _MXFP4,
) -> dist.Work | None:
    """Join all ranks' `input_tensor` in `output_tensor`. A rank's own is rounded too, so the outputs are identical.

    Args:
        output_tensor: receives the inputs, in rank order.
        input_tensor: this rank's part, with as many elements on every rank.
        group, async_op, codec: as for `all_reduce`, which also describes the return value and the errors.
    """
    if (exchange := _checked_exchange(codec, group, output_tensor=output_tensor, input_tensor=input_tensor)) is None:
        return None
    sizes = _equal_lengths("output_tensor", output_tensor, "input_tensor", input_tensor, exchange.size)
    job = partial(exchange.all_gather, output_tensor.detach(), input_tensor.detach())
    return exchange.run("all_gather_single", job, [output_tensor, input_tensor], sizes, sizes, async_op)


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    codec: Codec = _MXFP4,
) -> dist.Work | None:
    """Give rank i the SUM or AVG of the i-th part of all ranks' `input`, rounded by the codec and added in float32.

    Args:
        output: receives this rank's part of the result.
        input: one part of `output`'s size for each rank.
        op: `ReduceOp.SUM` or `ReduceOp.AVG`.
        group, async_op, codec: as for `all_reduce`, which also describes the return value and the errors.
    """
    average = _is_average(op)
    if (exchange := _checked_exchange(codec, group, output=output, input=input)) is None:
        return None
    sizes = _equal_lengths("input", input, "output", output, exchange.size)
    job = partial(exchange.reduce_scatter, output.detach(), input.detach(), average)
    name = f"reduce_scatter_single ({'AVG' if average else 'SUM'})"
    return exchange.run(name, job, [output, input], sizes, sizes, async_op)


def _is_average(op: Any) -> bool:
    if not isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType) or not any(op == known for known in _OPS):
        raise ValueError(f"op={op!r} is not supported; use ReduceOp.SUM or ReduceOp.AVG")
    return op == dist.ReduceOp.AVG


def _checked_exchange(codec: Codec, group: dist.ProcessGroup | None, **tensors: Tensor) -> Exchange | None:
    """Check the common arguments; the first tensor is the output. Outside the group, warn as torch does."""
    check_codec(codec)
    (first_name, first), *_ = tensors.items()
    for name, tensor in tensors.items():
        check_dense(name, tensor)
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    # Otherwise the final copy_ would raise in mid-collective, which closes the group's connections.
    if first.numel() and any(size > 1 and step == 0 for size, step in zip(first.shape, first.stride(), strict=True)):
        raise ValueError(f"{first_name} is expanded, so its elements share memory and cannot be written; clone it")
    if dist.get_rank(group) < 0:
        warnings.warn(f"rank {dist.get_rank()} is not in the group, so the collective does nothing", stacklevel=3)
        return None
    members: Any = dist.group.WORLD if group is None else group
    return Exchange(codec, members, first.device)


def _equal_lengths(whole_name: str, whole: Tensor, part_name: str, part: Tensor, ranks: int) -> list[int]:
    if whole.numel() != ranks * part.numel():
        raise ValueError(
            f"{whole_name} has {whole.numel()} elements, but it needs {ranks * part.numel()}: "
            f"{part_name}'s {part.numel()} for each of {ranks} ranks"
        )
    return [part.numel()] * ranks


def _split_lengths(name: str, tensor: Tensor, split_sizes: Sequence[int] | None, ranks: int) -> list[int]:
    """The elements in each rank's split."""
    if tensor.dim() == 0:
        raise ValueError(f"{name} has 0 dimensions, so it cannot be split")
    sizes = [] if split_sizes is None else counts(f"{name}_split_sizes", split_sizes)
    if not sizes:
        if len(tensor) % ranks:
            raise ValueError(
                f"{name} has length {len(tensor)}, which {ranks} ranks cannot share equally; pass {name}_split_sizes"
            )
        sizes = [len(tensor) // ranks] * ranks
    if len(sizes) != ranks:
        raise ValueError(f"{name}_split_sizes has {len(sizes)} entries, but the group has {ranks} ranks")
    if sum(sizes) != len(tensor):
        raise ValueError(f"{name}_split_sizes add up to {sum(sizes)}, but {name} has length {len(tensor)}")
    return [size * math.prod(tensor.shape[1:]) for size in sizes]
