"""Backward passes in bounded memory: the saved tensors that do not fit go to a temporary file."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from mxquant._torch_private import is_plain
from mxquant.accuracy.isolation import storages
from mxquant.accuracy.paging import append

_RESIDENT_BYTES = 1 << 29

Fetch = Callable[[], Tensor]
Stash = Callable[[Tensor], Fetch]


@contextlib.contextmanager
def differentiating(model: nn.Module) -> Iterator[Stash]:
    """Enable autograd for the model's activations, but not for its parameters. Run the backward pass inside the block.

    Yields the function that stores autograd's saved tensors, for the caller's own tensors too.
    """
    owned = storages([*model.parameters(), *model.buffers()])
    free_bytes = _RESIDENT_BYTES

    def stash(x: Tensor) -> Fetch:
        nonlocal free_bytes
        x = x.detach()
        if x.layout != torch.strided or not is_plain(x) or x.untyped_storage() in owned:
            return lambda: x
        if not x.is_cpu or x.nbytes <= free_bytes:
            free_bytes -= x.nbytes * x.is_cpu
            kept = x.clone()  # With hooks, autograd no longer notices if the model overwrites a saved tensor.
            return lambda: kept
        file.seek(0, os.SEEK_END)
        start, shape, dtype = append(file, x, "the activations"), x.shape, x.dtype

        def fetch() -> Tensor:
            result = torch.empty(shape, dtype=dtype, device="cpu")
            file.seek(start)
            file.readinto(result.view(-1).view(torch.uint8).numpy().data)
            return result

        return fetch

    with tempfile.TemporaryFile() as file, contextlib.ExitStack() as stack, torch.enable_grad():
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.is_inference():
                stack.callback(parameter.requires_grad_(False).requires_grad_, True)
        with torch.autograd.graph.saved_tensors_hooks(stash, lambda fetch: fetch()):
            yield stash
