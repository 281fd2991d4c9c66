"""Ops that have no packed form. They run on the dense values, and what they write is quantized again."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant._torch_private import tree_leaves, tree_map_only
from mxquant.tensor import writes
from mxquant.tensor.decoded import DecodedView
from mxquant.tensor.dispatch import (
    ANY_OTHER_OP,
    FUNCTION_HANDLERS,
    RAW_MEMORY_HANDLERS,
    check_may_decode,
    implements,
    unsupported,
)
from mxquant.tensor.frozen import check_frozen
from mxquant.tensor.mxtensor import MXTensor, to_dense
from mxquant.tensor.requantizing import equal_or_nan
from mxquant.tensor.views import copy_strides

_QUANTIZED = (MXTensor, DecodedView)

# In-place ops that write to some elements only, by the start of their names.
_PARTIAL_WRITES = ("index_", "_index_put", "masked_", "scatter_", "put_", "tril_", "triu_", "embedding_renorm_")
# In-place ops whose new values are given, and not computed from the old ones.
_ASSIGNMENTS = ("copy_", "fill_", "index_copy_", "index_fill_", "index_put_", "_index_put_impl_", "masked_fill_")

_warned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _qdata(t: Any) -> Tensor:
    return (t.source if isinstance(t, DecodedView) else t).qdata


def _warn_decoded(name: Any, *tensors: Tensor) -> None:
    """Warn that `name` needed the dense values, once for a tensor and all its views."""
    check_may_decode(name, "on packed values")
    storages = [_qdata(t).untyped_storage() for t in tensors]
    if not any(storage in _warned for storage in storages):
        warnings.warn(
            f"{name} has no packed form, so an MXTensor was dequantized for it, which costs the time and memory of a "
            "dense tensor on each call; call dequantize() yourself to do that once, and without this warning",
            stacklevel=1,  # With one location, Python's default filter shows it once for an op, however many weights.
        )
    _warned.update(storages)


def _empty_dense(t: Tensor) -> Tensor:
    """What `torch.empty_like` would give for the dense tensor of t's values."""
    return _qdata(t).new_empty_strided(t.shape, copy_strides(t), dtype=t.dtype)


def _decode(t: Any) -> Tensor:
    return to_dense(t) if t.is_contiguous() else _empty_dense(t).copy_(to_dense(t))


def _written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = _torch_private.schema_arguments(func)
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    return [t for t in tree_leaves(written) if isinstance(t, _QUANTIZED)]


def _is_sequence(arg: Any) -> bool:
    """Whether a foreach op's argument has an entry for each target."""
    return isinstance(arg, list) or (isinstance(arg, Tensor) and arg.dim() > 0)


@implements(ANY_OTHER_OP)
def _run_on_dense_values(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = func.__name__.partition(".")[0]
    # A dense temporary cannot serve ops that alias or inspect memory, or collectives, whose schemas hide their writes.
    needs_memory = func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(("as_strided", "is_set_to"))
    if needs_memory or "c10d" in func.namespace:
        raise unsupported(func)
    if func.namespace == "aten" and (name.startswith("new_") or name.endswith("_like")):
        template = args[0][None][:0] if name.startswith("new_") else args[0]  # new_* needs only a dtype and device.
        if isinstance(template, _QUANTIZED):
            return func(_empty_dense(template), *args[1:], **kwargs)

    targets = _written_arguments(func, args, kwargs)
    if name != "copy_":
        for target in targets:
            check_frozen(target)
    if name.startswith("_foreach_") and name.endswith("_") and len(args[0]) > 1:
        # One at a time, so that each step sees the earlier writes to its aliases, and one target is dense at once.
        for i in range(len(args[0])):
            func(*(arg[i : i + 1] if _is_sequence(arg) else arg for arg in args), **kwargs)
        return None
    return _decode_run_and_write(func, name, {id(t): t for t in targets}, args, kwargs)


def _decode_run_and_write(func: Any, name: str, targets: dict[int, Tensor], args: Any, kwargs: Any) -> Any:
    """Call `func` on dense temporaries, and quantize those of the `targets`, which it writes to, back into them."""
    operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, _QUANTIZED)]
    # DecodedViews go first. Once they are dense, the op may have a packed form for its other operands.
    to_decode = [t for t in operands if isinstance(t, DecodedView)] or operands
    read = {id(t): t for t in to_decode if id(t) not in targets}
    if read and name not in ("copy_", "dequantize", "equal"):
        _warn_decoded(func, *read.values())
    values = {key: _decode(t) for key, t in (read | targets).items()}
    dense_args, dense_kwargs = tree_map_only(_QUANTIZED, lambda t: values.get(id(t), t), (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    is_partial = name.startswith(_PARTIAL_WRITES) and name.endswith("_")
    for key, target in targets.items():
        if values[key].shape != target.shape:
            raise unsupported(func, f"with an output of shape {tuple(target.shape)}, which it would resize")
        unchanged = equal_or_nan(values[key], to_dense(target)) if is_partial else None
        writes.write(target, values[key], keep=unchanged, is_update=name not in _ASSIGNMENTS)
    originals = {id(values[key]): target for key, target in targets.items()}
    return tree_map_only(Tensor, lambda t: originals.get(id(t), t), result) if targets else result


# Python methods that read a tensor's memory without calling an op.


@implements(Tensor.tolist, Tensor.numpy, Tensor.__array__, table=RAW_MEMORY_HANDLERS)
def _export_copy(func: Any, t: Tensor, *args: Any, **kwargs: Any) -> Any:
    if func is Tensor.numpy and not kwargs.get("force"):
        raise unsupported("numpy()", "without force=True, since the array would share its memory")
    _warn_decoded(f"{func.__name__}()", t)
    result = func(to_dense(t), *args, **kwargs)
    if func is not Tensor.tolist:
        result.flags.writeable = False  # A write would not reach the tensor.
    return result


@implements(Tensor.__format__, table=RAW_MEMORY_HANDLERS)
def _format(func: Any, t: Tensor, spec: str) -> str:
    return func(t, spec) if t.dim() else format(t.item(), spec)


@implements(Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_, table=RAW_MEMORY_HANDLERS)
def _refuse_raw_memory(func: Any, *args: Any, **kwargs: Any) -> None:
    raise unsupported(f"{func.__name__}()")


@implements(Tensor.storage, table=RAW_MEMORY_HANDLERS)
def _storage(func: Any, t: Tensor) -> None:
    # safetensors and transformers call this when they save, and would swallow a NotImplementedError.
    raise TypeError(
        "an MXTensor has no single storage; save its model with mxquant.save or mxquant.hf.save, or call dequantize()"
    )


FUNCTION_HANDLERS.update(RAW_MEMORY_HANDLERS)
