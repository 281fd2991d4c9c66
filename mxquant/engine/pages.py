"""Huge pages for weights and KV caches. Decoding reads each byte once, so with 4 kB pages it waits for the TLB."""

from collections.abc import Iterable

from torch import Tensor

from mxquant.engine.program import cpu_kernels
from mxquant.tensor import MXTensor

_LARGEST_GAP = 64 << 10  # between two weights that are moved as one range


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages under a tensor that has not been written yet."""
    cpu_kernels().library.mxq_use_huge_pages(tensor.data_ptr(), tensor.nbytes, False)


def move_to_huge_pages(weights: Iterable[Tensor]) -> None:
    """Have Linux back the packed weights with huge pages. Their addresses and contents stay as they are."""
    parts = (part for weight in weights if isinstance(weight, MXTensor) for part in (weight.qdata, weight.scale))
    move, begin, end = cpu_kernels().library.mxq_use_huge_pages, 0, 0
    # Small weights mostly lie next to each other, and together fill a page.
    for address, size in sorted((part.data_ptr(), part.nbytes) for part in parts if part.is_cpu):
        if address > end + _LARGEST_GAP:
            move(begin, end - begin, True)
            begin = address
        end = max(end, address + size)
    move(begin, end - begin, True)
