"""transformers' DynamicCache, kept in buffers that have spare capacity.

Its layers stay what they are, and hold views of the buffers, so everything that edits a cache still works: beam search,
cropping, copying, an unfused call. Such a cache is copied into a new buffer, as transformers does on every token.
"""

import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from mxquant.backends import abi
from mxquant.hf.fusing.errors import Unfusable


class _Buffer(NamedTuple):
    data: Tensor  # [keys and values of each layer, sequences, heads, capacity, head size]
    start: int  # The cached tokens lie between these two.
    end: int
    views: tuple[Tensor, ...] = ()  # what the layers were given, except the first


# By the first view, so a buffer is freed with the layers' tensors. Each entry is used once: two caches that share
# their tensors cannot both append to it.
_buffers = WeakTensorKeyDictionary()


class KVCache:
    """Space for `tokens` more keys and values in each layer. The cache changes only when `commit` is called."""

    def __init__(self, cache: Any, layers: int, tokens: int, shape: tuple[int, int, int], dtype: torch.dtype) -> None:
        """`shape` is (sequences, key heads, head size)."""
        self._tokens = tokens
        self.records = (abi.Cache * layers)()
        self._groups = []
        for (window, trims), indices in _by_window(cache, layers).items():
            group = [cache.layers[index] for index in indices]
            buffer = _buffer_with_capacity(
                [t for layer in group for t in (layer.keys, layer.values)], tokens, shape, dtype
            )
            self._groups.append((window, trims, group, buffer))
            data, start, end, _ = buffer
            start = max(start, end - window + 1) if window else start
            address, pitch = data.data_ptr() + start * shape[2] * dtype.itemsize, data.stride(0) * dtype.itemsize
            capacity = data.shape[3]
            for index in indices:
                self.records[index] = abi.Cache(address, address + pitch, end - start, capacity)
                address += 2 * pitch

    def commit(self) -> None:
        for window, trims, group, (data, start, end, _) in self._groups:
            end += self._tokens
            start = max(start, end - window + 1) if trims else start
            views = data[:, :, :, start:end].unbind()
            _buffers[views[0]] = _Buffer(data, start, end, views[1:])
            for layer, keys, values in zip(group, views[::2], views[1::2], strict=True):
                if not layer.is_initialized:
                    layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values
                if window:
                    layer.cumulative_length += self._tokens


def _by_window(cache: Any, layers: int) -> dict[tuple[int, bool], list[int]]:
    """The layers that can share a buffer, by their window (0 for none) and by whether they drop the tokens before it.

    Assisted generation keeps those tokens until it calls `crop`.
    """
    if type(cache) is not DynamicCache:
        raise Unfusable(f"the cache is a {type(cache).__name__}, not a plain DynamicCache")
    if cache.offloading:
        raise Unfusable("the cache offloads its layers")
    while cache.layer_class_to_replicate is not None and len(cache.layers) < layers:
        cache.layers.append(cache.layer_class_to_replicate())
    if len(cache.layers) < layers:
        raise Unfusable("the cache has fewer layers than the model")
    groups = defaultdict(list)
    for index, layer in enumerate(cache.layers[:layers]):
        sliding = type(layer) is DynamicSlidingWindowLayer
        if not sliding and type(layer) is not DynamicLayer:
            raise Unfusable(f"the cache has a {type(layer).__name__} that the kernels cannot fill")
        groups[(layer.sliding_window, not layer.record_past) if sliding else (0, False)].append(index)
    return groups


def _buffer_with_capacity(held: list[Any], tokens: int, shape: tuple[int, int, int], dtype: torch.dtype) -> _Buffer:
    sequences, heads, size = shape
    buffer = None if held[0] is None else _buffers.pop(held[0], None)
    if buffer is not None and len(held) == len(buffer.data) and all(map(operator.is_, held[1:], buffer.views)):
        found, capacity = buffer.data.shape[1:], buffer.data.shape[3]
        if (found, buffer.data.dtype) == (
            (sequences, heads, capacity, size),
            dtype,
        ) and buffer.end + tokens <= capacity:
            return buffer
    cached = [t for t in held if t is not None and t.numel()]
    length = cached[0].shape[-2] if cached else 0
    wanted = (sequences, heads, length, size), dtype, True, False
    if len(cached) not in (0, len(held)) or any(
        (t.shape, t.dtype, t.is_cpu, t.requires_grad) != wanted for t in cached
    ):
        raise Unfusable("the cache holds tensors of another shape, dtype or device, or with gradients")
    # Spare capacity of an eighth keeps the cost of copying proportional to the tokens added.
    capacity = length + tokens + max(64, (length + tokens) // 8)
    data = torch.zeros(len(held), sequences, heads, capacity, size, dtype=dtype, device="cpu")
    for place, t in zip(data[:, :, :, :length], cached, strict=False):
        place.copy_(t)
    return _Buffer(data, 0, length)
