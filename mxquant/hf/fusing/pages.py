"""Huge pages for weights and KV caches. Decoding reads each byte once, so with 4 kB pages it waits for the TLB."""

import ctypes
import sys
from collections.abc import Iterable

from torch import Tensor

from mxquant.tensor import MXTensor

_HUGE_PAGE, _LARGEST_GAP = 2 << 20, 64 << 10
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25  # The second needs Linux 6.1.


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask for huge pages under a tensor that has not been written yet."""
    _advise(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, _MADV_HUGEPAGE)


def move_to_huge_pages(weights: Iterable[Tensor]) -> None:
    """Have Linux back the packed weights with huge pages. Their addresses and contents stay as they are."""
    parts = (part for weight in weights if isinstance(weight, MXTensor) for part in (weight.qdata, weight.scale))
    begin = end = 0
    # Small weights mostly lie next to each other, and together fill a page.
    for address, size in sorted((part.data_ptr(), part.nbytes) for part in parts if part.is_cpu):
        if address > end + _LARGEST_GAP:
            _advise(begin, end, _MADV_COLLAPSE)
            begin = address
        end = max(end, address + size)
    _advise(begin, end, _MADV_COLLAPSE)


def _advise(begin: int, end: int, advice: int) -> None:
    """Applies to the whole huge pages in the range. It is only a hint, so a failure is ignored."""
    begin, end = -(-begin // _HUGE_PAGE) * _HUGE_PAGE, end // _HUGE_PAGE * _HUGE_PAGE
    if begin < end and sys.platform == "linux":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), advice)
