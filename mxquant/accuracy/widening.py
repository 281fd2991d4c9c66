"""Products in float32 for CPUs that lack instructions for a half dtype, where torch's own are many times slower."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant._torch_private import mkldnn_supports, tree_map_only
from mxquant.ops.products import HAS_BFLOAT16_DOT

_TILE_ROWS = 4096


def multiply(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor, at: int | None) -> Tensor:
    """`func(*args, **kwargs)`, which multiplies x by the weight `args[at]`. `at` is None for attention."""
    if not _needs_widening(x):
        return func(*args, **kwargs)
    if _is_grouped(func, args, kwargs) and at == 1:
        return _grouped(*args)
    wide_args, wide_kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
    with _saving_half(args[at], wide_args[at]) if at is not None and x.requires_grad else contextlib.nullcontext():
        return func(*wide_args, **wide_kwargs).to(x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, in tiles, since a language model's head is too large to widen at once."""
    if not (_needs_widening(x) and weight.dim() == 2):
        return F.linear(x, weight, bias)
    tiles = weight.split(_TILE_ROWS)
    biases = [None] * len(tiles) if bias is None else bias.expand(*bias.shape[:-1], len(weight)).split(_TILE_ROWS, -1)
    return torch.cat([multiply(F.linear, (x, *part), {}, x, 1) for part in zip(tiles, biases, strict=True)], -1)


def _is_grouped(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call multiplies each run of rows by one matrix of a stack, and does no more."""
    plain = "grouped" in func.__name__ and len(args) == 3 and all(value is None for value in kwargs.values())
    return plain and (args[0].dim(), args[1].dim()) == (2, 3)


def _grouped(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """`grouped_mm`, an expert at a time, since widening the whole stack takes longer than the product does."""
    *runs, spare = x.split([end - start for start, end in itertools.pairwise([0, *ends.tolist(), len(x)])])
    parts = [multiply(torch.mm, (run, matrix), {}, run, 1) for run, matrix in zip(runs, stack, strict=True) if len(run)]
    return torch.cat([*parts, x.new_zeros(len(spare), stack.shape[-1])])


def _needs_widening(x: Tensor) -> bool:
    return x.is_cpu and _slow_on_cpu(x.dtype)


@functools.cache
def _slow_on_cpu(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_f") and not HAS_BFLOAT16_DOT:
        return True  # oneDNN accepts bfloat16 on these CPUs, but emulates it.
    return dtype in mkldnn_supports and not (torch.backends.mkldnn.is_available() and mkldnn_supports[dtype]())


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _saving_half(weight: Tensor, wide: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Have the backward pass widen `weight` again. Keeping each `wide` would add up to a float32 model."""
    address = wide.untyped_storage().data_ptr()

    def pack(x: Tensor) -> Callable[[], Tensor]:
        if x.untyped_storage().data_ptr() != address:
            return x.detach().clone
        view = x.shape, x.stride(), x.storage_offset()
        return lambda: _widened(weight.detach()).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch())
