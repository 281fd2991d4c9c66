"""A list of ops over numbered buffers, and the memory and native calls that run it."""

import ctypes
import itertools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant import backends
from mxquant.backends import abi

# Python handles Ctrl-C only between native calls, so one call gets about this many multiply-adds, or else one op.
_WORK_PER_CALL = 10**10


class Unfusable(Exception):
    """The kernels do not reproduce this model or this call. The message says why."""


class Buffer(NamedTuple):
    """Float32 activations, with `width` values for each token."""

    number: int
    width: int


@dataclass(frozen=True)
class Program:
    """What `Builder.finish` returns. It never changes, so threads can share it."""

    ops: Any  # an array of abi.Op
    slots: list[int]  # the memory of each buffer; buffers that are never needed together share a slot
    slot_widths: list[int]
    output: Buffer
    multiply_adds: int  # for each token, leaving out attention
    stateful_ops: int  # how many ops it takes to update the state, for tokens whose output is not needed
    storages: list[weakref.ref[torch.UntypedStorage]]  # all that the ops point to

    def hold(self) -> list[torch.UntypedStorage] | None:
        """References that keep the weights' memory alive, or None if some has been freed.

        The program's own references are weak, so that weights which the model has dropped take no memory.
        """
        storages = [storage for reference in self.storages if (storage := reference()) is not None]
        return storages if len(storages) == len(self.storages) else None


def cpu_kernels() -> backends.CpuKernels:
    kernels = backends.select_cpu()
    if not isinstance(kernels, backends.CpuKernels):
        raise Unfusable(f"the {kernels.name} backend has no decoder kernels")
    return kernels


class Runner:
    """Runs a program on up to `rows` tokens at a time, in buffers allocated once. The caller holds the weights."""

    def __init__(self, program: Program, rows: int) -> None:
        self._program, self._kernels = program, cpu_kernels()
        sizes = [-(-rows * width // 16) * 16 for width in program.slot_widths]  # whole cache lines
        self._starts = [0, *itertools.accumulate(sizes)]
        self._memory = torch.empty(self._starts[-1], dtype=torch.float32, device="cpu")
        self._context, base = self._kernels.context(self._memory), self._memory.data_ptr()
        self._addresses = (ctypes.c_void_p * len(sizes))(*(base + 4 * start for start in self._starts[:-1]))

    def view(self, buffer: Buffer, *shape: int) -> Tensor:
        """The buffer's first rows, as [*shape, width]."""
        start = self._starts[self._program.slots[buffer.number]]
        return self._memory[start : start + torch.Size(shape).numel() * buffer.width].view(*shape, buffer.width)

    def bind(self, buffer: Buffer, address: int) -> None:
        """Read an input from the caller's memory from now on."""
        self._addresses[self._program.slots[buffer.number]] = address

    def run(self, step: abi.Step, needs_output: bool = True) -> None:
        ops, step.buffers = self._program.ops, self._addresses
        end = len(ops) if needs_output else self._program.stateful_ops
        count = max(1, len(ops) * _WORK_PER_CALL // (step.sequences * step.tokens * self._program.multiply_adds + 1))
        for first in range(0, end, count):
            status = self._kernels.library.mxq_run_ops(self._context, ops[first], min(count, end - first), step)
            self._kernels.check(status)
