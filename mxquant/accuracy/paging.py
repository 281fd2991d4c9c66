"""Dense weights in a temporary file, of which only the last few that were used take up memory.

The weights are ordinary tensors over a mapping of the file, so any code can read them. Code that goes through a whole
model calls `note_use`, which releases the pages of earlier weights. Mapping the checkpoint itself would not do: pages
that were read stay resident, and weights that transformers casts or fuses as it loads are not in that file.
"""

import mmap
import tempfile
import weakref
from typing import IO

import torch
from torch import Tensor

_RESIDENT_WEIGHTS = 12  # more than a transformer block has
_ALIGNMENT = 64

# Each mapping, which lives as long as its tensors do, and the weights that were used since its pages were last dropped.
_in_use: weakref.WeakKeyDictionary[mmap.mmap, set[int]] = weakref.WeakKeyDictionary()


class PageFile:
    """An unnamed file in the system's temporary folder, for `count` tensors of at most `size` bytes in all."""

    def __init__(self, count: int, size: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size + (count + 1) * _ALIGNMENT)  # Only what is written takes up disk space.
        self._map = mmap.mmap(self._file.fileno(), 0)
        _in_use[self._map] = set()

    def store(self, tensor: Tensor) -> Tensor:
        """A copy of a CPU tensor that lies in the file. Raises OSError if the disk is full."""
        start = append(self._file, tensor, "the dense weights")  # On a full disk, writing to the mapping would crash.
        return torch.frombuffer(self._map, dtype=tensor.dtype, count=tensor.numel(), offset=start).view(tensor.shape)


def append(file: IO[bytes], tensor: Tensor, what: str) -> int:
    """Write a CPU tensor at a temporary file's position, and return its offset. Raises OSError if the disk is full."""
    start = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
    try:
        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
    except OSError as error:
        folder = tempfile.gettempdir()
        raise OSError(f"cannot keep {what} in {folder} ({error}); set TMPDIR to another folder") from None
    return start


def note_use(weight: Tensor) -> None:
    """Say that a weight is about to be read. This does nothing unless a PageFile is open."""
    for mapping, used in _in_use.items():
        if id(weight) not in used and len(used) >= _RESIDENT_WEIGHTS:
            mapping.madvise(mmap.MADV_DONTNEED)
            used.clear()
        used.add(id(weight))
