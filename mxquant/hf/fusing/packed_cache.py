"""`MXCache`, and the layers of a transformers cache whose keys and values are packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import DynamicCache

from mxquant._pickling import picklable
from mxquant.formats import DENSE_DTYPES, check_choice, check_dense
from mxquant.hf.fusing.cache_formats import MX_FORMATS, decode, encode

# The layers that only slice, join and reorder their keys and values, and so work on packed rows too.
PACKABLE_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


@picklable
class MXCache(DynamicCache):
    """A KV cache that stays packed. Pass it as `cache` to a model or to `generate`.

    A fused model's attention reads it packed. Any other model, on any device, gets the dequantized keys and values of
    one layer at a time. In both, a token attends to its own key and value as they were stored. A layer's `keys` and
    `values` are dequantized copies, so assign to them instead of editing them in place. Recurrent states stay dense.

    Args:
        config: the model's config.
        format: "mxint8", "mxfp8" or "nvfp4". Blocks run along each head, and are rounded as `fake_quantize` rounds
            them. With "nvfp4", each token's key or value in each head has a tensor scale of its own.
    """

    def __init__(self, config: PreTrainedConfig, format: str = "mxint8") -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's config, such as model.config, not {type(config).__name__}")
        check_choice("format", format, MX_FORMATS)
        if config.is_encoder_decoder:
            raise ValueError("MXCache is for decoder-only models, and this config is an encoder-decoder's")
        super().__init__(config=config)
        self.format = format
        for layer in self.layers:
            if type(layer) in PACKABLE_LAYERS:
                set_format_(layer, format)
            elif isinstance(layer, cache_utils.CacheLayerMixin):
                raise ValueError(f"MXCache cannot pack the {type(layer).__name__} that this model's attention needs")

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds, with its spare capacity and any recurrent states."""
        storages = [tensor.untyped_storage() for tensor in stored_tensors(self) if tensor is not None]
        return sum({id(storage): storage.nbytes() for storage in storages}.values())


def stored_tensors(cache: Any) -> list[Tensor | None]:
    """The keys, values and recurrent states of a transformers cache, without unpacking any."""
    tensors = []
    for layer in map(vars, cache.layers):
        tensors += [layer.get("keys"), layer.get("values")]
        tensors += [*layer.get("conv_states", {}).values(), *layer.get("recurrent_states", {}).values()]
    return tensors


def _on_rows(name: str) -> Callable[..., Any]:
    """The method `name` of transformers' own class, applied to the packed rows."""
    return lambda self, *args, **kwargs: getattr(stored(self), name)(*args, **kwargs)


def _dense_property(name: str) -> property:
    def read(self: "PackedLayer") -> Tensor | None:
        if self.format not in MX_FORMATS:
            return getattr(self.unpack_(), name)
        return self.decoded(name, vars(self)[name])

    def write(self: "PackedLayer", x: Tensor | None) -> None:
        if self.format not in MX_FORMATS:
            return setattr(self.unpack_(), name, x)
        self.__dict__[name] = None if x is None else self.encoded(name, x)

    return property(read, write)


class PackedLayer(cache_utils.DynamicLayer):
    """A mixin for one of PACKABLE_LAYERS, whose `__dict__` then holds packed rows under "keys" and "values".

    The "int16" format is the kernels' own choice for a float32 DynamicCache, which nobody else should notice. So such a
    layer turns back into an ordinary one as soon as other code reads or writes its keys or values.
    """

    plain_class: type
    format: str
    head_sizes: dict[str, int]  # of "keys" and "values"
    dense_dtype: torch.dtype

    keys, values = _dense_property("keys"), _dense_property("values")
    get_seq_length, crop, reset = map(_on_rows, ("get_seq_length", "crop", "reset"))
    reorder_cache, offload, prefetch = map(_on_rows, ("reorder_cache", "offload", "prefetch"))
    batch_repeat_interleave, batch_select_indices = map(_on_rows, ("batch_repeat_interleave", "batch_select_indices"))

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if self.format not in MX_FORMATS:
            return self.unpack_().update(keys, values, *args, **kwargs)
        layer, new = stored(self), {"keys": keys, "values": values}
        visible, results = layer.update(*(self.encoded(*item) for item in new.items()), *args, **kwargs), []
        for (name, x), rows in zip(new.items(), visible, strict=True):
            if (kept := getattr(layer, name)).shape[-2] < rows.shape[-2]:
                setattr(layer, name, kept.clone())  # A window's view would keep the whole prompt in memory.
            results.append(dense := self.decoded(name, rows))
            if x.requires_grad:  # Gradients pass straight through the rounding.
                dense[..., -x.shape[-2] :, :] += x - x.detach()
        return tuple(results)

    def encoded(self, name: str, x: Tensor) -> Tensor:
        if x.dim() == 1 and not len(x):  # transformers' mark of an empty layer
            return x.to(torch.uint8)
        check_dense(name, x)
        self.head_sizes, self.dense_dtype = {**self.head_sizes, name: x.shape[-1]}, x.dtype
        return encode(x, self.format)

    def decoded(self, name: str, rows: Any) -> Any:
        if rows is None or rows.dim() == 1:
            return None if rows is None else rows.to(self.dense_dtype)
        return decode(rows, self.format, self.head_sizes[name], self.dense_dtype)

    def unpack_(self) -> Any:
        dense = {name: self.decoded(name, vars(self)[name]) for name in ("keys", "values")}
        self.__dict__.update(dense)
        set_format_(self, None)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle would write the buffer that all layers share once for each view of it.
        rows = {name: x.clone() for name in ("keys", "values") if (x := vars(self)[name]) is not None}
        return new_packed_layer, (self.plain_class,), vars(self) | rows


@functools.cache
def _packed_class(plain: type) -> type:
    return type(f"Packed{plain.__name__}", (PackedLayer, plain), {"plain_class": plain})


@picklable
def new_packed_layer(plain_class: type) -> Any:
    return object.__new__(_packed_class(plain_class))


def stored(layer: Any) -> Any:
    """A layer of transformers' own class that shares this one's attributes, and shows its keys and values as stored."""
    if not isinstance(layer, PackedLayer):
        return layer
    plain: Any = object.__new__(layer.plain_class)
    plain.__dict__ = vars(layer)
    return plain


def set_format_(layer: Any, format: str | None, size: int = 0, dtype: torch.dtype = DENSE_DTYPES[0]) -> None:
    """Say what the layer's tensors hold: packed rows for heads of this size and dtype, or with None dense values."""
    plain: Any = getattr(layer, "plain_class", type(layer))
    layer.__class__ = plain if format is None else _packed_class(plain)
    if format is None:
        for name in "format", "head_sizes", "dense_dtype":
            vars(layer).pop(name, None)
    else:
        layer.format, layer.head_sizes, layer.dense_dtype = format, {"keys": size, "values": size}, dtype
