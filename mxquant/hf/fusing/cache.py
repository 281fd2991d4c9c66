"""A transformers cache as the attention kernel needs it: in buffers that have spare capacity.

The cache's layers hold views of the buffers, so everything that edits a cache still works: beam search, cropping,
copying, an unfused call. Such a cache is then copied into a new buffer, as transformers does on every token.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from mxquant.backends import abi
from mxquant.engine import Unfusable
from mxquant.engine.pages import prefer_huge_pages
from mxquant.hf.fusing.cache_formats import CACHE_FORMATS, MX_FORMATS, row_widths
from mxquant.hf.fusing.packed_cache import MXCache, PackedLayer, set_format_, stored

# For the first view of each buffer: the buffer, its rows before the view, and its other views. So a buffer is
# freed with the layers' tensors. Each entry is used once: two caches that share their tensors cannot both append to it.
_buffers = WeakTensorKeyDictionary()


class _Layout(NamedTuple):
    """What the layers in one buffer have in common."""

    heads: int
    size: int
    format: str
    window: int = 0
    trims: bool = False  # drops the tokens before the window, which assisted generation keeps until it calls `crop`

    @property
    def is_packed(self) -> bool:
        return CACHE_FORMATS.index(self.format) >= CACHE_FORMATS.index("int16")

    @property
    def row(self) -> tuple[int, torch.dtype]:
        """The length and dtype of a stored row."""
        if self.is_packed:
            return sum(row_widths(self.format, self.size)), torch.uint8
        return self.size, getattr(torch, self.format)


class KVCache:
    """The keys and values of a forward call or of a decoding loop. `cache` changes only when `commit` is called.

    Args:
        cache: a DynamicCache, an MXCache, or None for a single call whose keys and values are not kept.
        shapes: the key heads and the head size of each layer that has keys of its own, by the layer's index.
        sequences: the batch size.
        dtype: the model's.
        shared: the layers whose keys later layers read. Without a cache, all others use the same memory.
    """

    def __init__(
        self,
        cache: Any,
        shapes: Mapping[int, tuple[int, int]],
        sequences: int,
        dtype: torch.dtype,
        shared: Collection[int] = (),
    ) -> None:
        self.records = (abi.Cache * (max(shapes, default=0) + 1))()  # by the layer's index
        self._dtype = dtype
        layers = {} if cache is None else _layers(cache, shapes)
        self.position = next(iter(layers.values())).get_seq_length() if layers else 0
        indices = defaultdict(list)
        for index, shape in shapes.items():
            alone = index if cache is None and index in shared else None
            indices[_layout(layers.get(index), shape, dtype), alone].append(index)
        self._groups = [
            _Group(layout, {index: layers.get(index) for index in group}, sequences, self.position)
            for (layout, _), group in indices.items()
        ]
        self._limit = -1  # the position up to which the records have room

    def reserve(self, tokens: int) -> None:
        """Make `records` describe buffers with room for `tokens` more."""
        if self.position + tokens > self._limit:
            for group in self._groups:
                group.reserve(self.position, tokens)
                group.describe(self.records)
            self._limit = min((group.limit for group in self._groups), default=-1)

    def advance(self, tokens: int) -> None:
        """Keep `tokens` of those that the kernels wrote. A negative count takes back some since the last `reserve`."""
        self.position += tokens

    def commit(self) -> None:
        """Give the cache all tokens so far."""
        for group in self._groups:
            group.commit(self.position, self._dtype)
        self._limit = -1


class _Group:
    """The layers that share a buffer: [keys and values of each layer, sequences, heads, capacity, row]."""

    def __init__(self, layout: _Layout, layers: dict[int, Any], sequences: int, position: int) -> None:
        self.layout, self.layers, self.sequences = layout, layers, sequences
        self.is_kept = None not in layers.values()
        held = [vars(layer)[name] for layer in layers.values() if layer is not None for name in ("keys", "values")]
        cached = [t for t in held if t is not None and t.numel()]
        length, (width, dtype) = cached[0].shape[-2] if cached else 0, layout.row
        wanted = (sequences, layout.heads, length, width), dtype, True, False
        if len(cached) not in (0, len(held)) or any(
            (t.shape, t.dtype, t.is_cpu, t.requires_grad) != wanted for t in cached
        ):
            raise Unfusable("the cache holds tensors of another shape, dtype or device, or with gradients")
        if any(layer is not None and layer.get_seq_length() != position for layer in layers.values()):
            raise Unfusable("the cache's layers hold different numbers of tokens")
        # The rows, as a buffer or as the layers' tensors, and the position of the first.
        self.data: Any = cached
        self.first = self.oldest = position - length
        if cached and (buffer := _buffers.pop(cached[0], None)) is not None:
            data, skipped, views = buffer
            if len(cached) == len(data) and all(map(operator.is_, cached[1:], views)):
                self.data, self.first = data, self.oldest - skipped

    @property
    def limit(self) -> int:
        return self.first + self.data.shape[3] if isinstance(self.data, Tensor) else -1

    def reserve(self, position: int, tokens: int) -> None:
        if position + tokens > self.limit:
            needed = position + tokens - self._start(position)
            self._move(position, needed + (self._spare(needed) if self.is_kept else 0))

    def describe(self, records: Any) -> None:
        data, format = self.data, CACHE_FORMATS.index(self.layout.format)
        address, pitch, count, capacity = data.data_ptr(), data.stride(0) * data.itemsize, len(data), data.shape[3]
        for place, index in enumerate(self.layers):
            keys = address + 2 * place % count * pitch
            records[index] = abi.Cache(keys, keys + pitch, self.first, capacity, format)

    def commit(self, position: int, dtype: torch.dtype) -> None:
        if not self.is_kept or not isinstance(self.data, Tensor):
            return
        length, layout = position - self._start(position), self.layout
        if self.data.shape[3] - length > self._spare(length) * 5 // 4:  # as after a prompt that outgrew the window
            self._move(position, length + self._spare(length))
        skipped = position - length - self.first
        views = self.data[:, :, :, skipped : skipped + length].unbind()
        format = layout.format if layout.is_packed else None
        _buffers[views[0]] = self.data, skipped, views[1:]
        for layer, keys, values in zip(self.layers.values(), views[::2], views[1::2], strict=True):
            if not layer.is_initialized:
                stored(layer).lazy_initialization(keys, values)
            if vars(layer).get("format") != format or not vars(layer)["keys"].numel():
                set_format_(layer, format, layout.size, dtype)
            vars(layer).update(keys=keys, values=values)
            if layer.is_sliding:
                layer.cumulative_length = position

    def _start(self, position: int) -> int:
        """The position of the oldest token that is still needed."""
        return max(self.oldest, position - self.layout.window + 1 if self.layout.trims else 0)

    def _spare(self, tokens: int) -> int:
        """Spare capacity in proportion to the tokens keeps the cost of copying in proportion too."""
        return tokens // 5 if self.layout.format in MX_FORMATS else max(tokens // 8, 64 // self.sequences)

    def _move(self, position: int, capacity: int) -> None:
        layers = len(self.layers) if self.is_kept else 1
        start, (width, dtype) = self._start(position), self.layout.row
        data = torch.empty(2 * layers, self.sequences, self.layout.heads, capacity, width, dtype=dtype, device="cpu")
        prefer_huge_pages(data)
        if self.is_kept:  # A saved view brings its whole buffer, which must not hold what was in this memory before.
            data[:, :, :, position - start :] = 0
        kept, places = slice(start - self.first, position - self.first), data[:, :, :, : position - start]
        copies = [(places, self.data)] if isinstance(self.data, Tensor) else zip(places, self.data, strict=False)
        for place, rows in copies:
            place.copy_(rows[..., kept, :])
        self.data, self.first, self.oldest = data, start, start


def _layers(cache: Any, indices: Collection[int]) -> dict[int, Any]:
    if type(cache) not in (DynamicCache, MXCache):
        raise Unfusable(f"the cache is a {type(cache).__name__}, not a plain DynamicCache or an MXCache")
    if cache.offloading:
        raise Unfusable("the cache offloads its layers")
    count = max(indices, default=-1) + 1
    while cache.layer_class_to_replicate is not None and len(cache.layers) < count:
        cache.layers.append(cache.layer_class_to_replicate())
    if len(cache.layers) < count:
        raise Unfusable("the cache has fewer layers than the model")
    return {index: cache.layers[index] for index in indices}


def _layout(layer: Any, shape: tuple[int, int], dtype: torch.dtype) -> _Layout:
    dense = str(dtype).removeprefix("torch.")
    # At long contexts a token reads more of the cache than of the weights, so float32 is stored in 16 bits. With a
    # scale for each row, the error is that of the products' 16-bit activations.
    format = "int16" if dtype == torch.float32 else dense
    if layer is None:
        return _Layout(*shape, format)
    if getattr(layer, "plain_class", type(layer)) not in (DynamicLayer, DynamicSlidingWindowLayer):
        raise Unfusable(f"the cache has a {type(layer).__name__} that the kernels cannot fill")
    is_packed, keys = isinstance(layer, PackedLayer), vars(layer)["keys"]
    if keys is not None and keys.numel():
        if is_packed and (layer.dense_dtype, *layer.head_sizes.values()) != (dtype, shape[1], shape[1]):
            raise Unfusable("the cache holds tensors of another shape or dtype")
        format = layer.format if is_packed else dense
    elif is_packed and layer.format in MX_FORMATS:
        format = layer.format
    return _Layout(*shape, format, *((layer.sliding_window, not layer.record_past) if layer.is_sliding else ()))
