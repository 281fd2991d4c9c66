"""`save` and `load`: any module, quantized or not, as one safetensors file."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mxquant._layers import offloaded_weights
from mxquant._messages import listing
from mxquant._torch_private import uncompiled
from mxquant.checkpoint import atomic
from mxquant.checkpoint.manifest import flatten, unflatten, why_unsavable
from mxquant.checkpoint.records import errors_in
from mxquant.checkpoint.stored import Stored, open_safetensors, write_safetensors
from mxquant.formats import DENSE_DTYPES
from mxquant.quantize.swapping import weights_changed
from mxquant.tensor import MXTensor


def _state_and_transient(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The model's state dict, and the buffers that it leaves out."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    state = model.state_dict(keep_vars=True)
    return state, {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}


def with_offloaded(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """The model's `state`, with the value of each tensor that accelerate has offloaded. The model is not changed."""
    result = dict(state)
    for prefix, module in model.named_modules(remove_duplicate=False):
        if (weights := offloaded_weights(module)) is None:
            continue
        # A hook serves its module's children too, unless they have their own.
        for name in module.state_dict():
            fqn, owner = f"{prefix}.{name}" if prefix else name, module.get_submodule(name.rpartition(".")[0])
            is_served = owner is module or offloaded_weights(owner) is None
            if is_served and isinstance(result.get(fqn), Tensor) and result[fqn].is_meta:
                result[fqn] = weights[name]
    return result


def _check_json(name: str, value: Any) -> None:
    try:
        survives = json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        survives = False
    if not survives:
        raise TypeError(f"cannot save {name} without pickle; make it a tensor, or dicts, lists, strings and numbers")


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's parameters and buffers to one safetensors file, packed weights as they are.

    Tied weights are stored once. The file appears whole or not at all, and an earlier one survives a failure.

    Args:
        model: any module, quantized or not, compiled or not.
        path: the file to write, in a folder that exists.

    Raises:
        TypeError: the model holds something that safetensors and JSON cannot, such as a meta or sparse tensor.
        ValueError: the state dict already uses a name that a packed weight's scales need.
        OSError: the file cannot be written.
    """
    model = uncompiled(model)
    state, transient = _state_and_transient(model)
    state = with_offloaded(model, state)
    extra_state = {name: state.pop(name) for name, value in list(state.items()) if not isinstance(value, Tensor)}
    for name, value in extra_state.items():
        _check_json(name, value)
    # A model built on the meta device has no other source for its non-persistent buffers.
    transient = {name: buffer for name, buffer in transient.items() if not why_unsavable(buffer)}
    tensors, metadata = flatten(state | transient, transient=sorted(transient), extra_state=extra_state)
    with atomic.replacing(Path(path)) as file:
        write_safetensors(tensors, file, metadata, path)


def _check_fit(name: str, stored: Stored, target: Tensor) -> None:
    if nn.parameter.is_lazy(target):
        raise ValueError(f"the model's {name} is not initialized yet; run the model once first")
    if stored.shape != target.shape:
        raise ValueError(f"{name} has shape {list(stored.shape)}, but the model's has {list(target.shape)}")
    kinds = {(dtype.is_floating_point, dtype.is_complex) for dtype in (stored.dtype, target.dtype)}
    if len(kinds) > 1 or (stored.format and target.dtype not in DENSE_DTYPES):
        held = f"packed {stored.dtype}" if stored.format else stored.dtype
        raise ValueError(f"{name} holds {held}, but the model's is {target.dtype}")


def _read(stored: Stored, target: Tensor) -> Tensor:
    """What replaces `target`: on its device and in its dtype, unless it is only a meta tensor."""
    value = stored.read() if target.is_meta else stored.read().to(target.device, target.dtype)
    if isinstance(target, nn.Parameter):
        return nn.Parameter(value, requires_grad=target.requires_grad and not stored.format)
    return value


def _copy_in_place(targets: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Copy dense values into the model's own tensors where that is possible, so that optimizers keep hold of them."""
    filled = set()
    for name, value in values.items():
        target = targets.get(name)
        if target is None or isinstance(target, MXTensor) or isinstance(value, MXTensor):
            continue
        can_write = not target.is_meta and not target.is_inference() and target.is_contiguous()
        # Memory that is already filled belongs to a weight that the model ties and the file does not.
        if can_write and target.data_ptr() not in filled:
            with torch.no_grad():
                values[name] = target.copy_(value)
            filled.add(target.data_ptr())


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Fill `model` from a file that `save` wrote. The model may be dense, quantized or on the meta device.

    Weights are packed and tied as the file has them. They take the model's device and dtype; meta tensors get the
    file's dtype on the CPU. The whole file is checked and read first, so an error leaves the model unchanged.

    Args:
        model: a module with the same names and shapes as the saved one. It is changed in place.
        path: the file to read.

    Raises:
        TypeError: `model` is not a module.
        ValueError: the file is damaged, is of a newer version, or does not fit the model; or the model is offloaded.
        OSError: the file cannot be opened.
    """
    model = uncompiled(model)
    state, transient = _state_and_transient(model)
    if any(offloaded_weights(module) is not None for module in model.modules()):
        raise ValueError(
            "accelerate has offloaded this model, and would put its old weights back on each call; load before you "
            "offload, or first call accelerate.hooks.remove_hook_from_submodules(model)"
        )
    extras = {name for name, value in state.items() if name.endswith("_extra_state") or not isinstance(value, Tensor)}
    targets = {name: value for name, value in state.items() if name not in extras}
    targets |= {name: buffer for name, buffer in transient.items() if buffer.is_meta}
    tensors, metadata = open_safetensors([path])
    with errors_in(path):
        manifest = unflatten(tensors, metadata)
        sources, extra_state = {name: name for name in tensors} | manifest["ties"], manifest["extra_state"]
        if missing := {*targets, *(extras - extra_state.keys())} - sources.keys():
            raise ValueError(f"the file lacks the model's {listing(sorted(missing))}")
        if unexpected := {*sources, *extra_state} - state.keys() - set(manifest["transient"]):
            raise ValueError(f"the model has no place for {listing(sorted(unexpected))}")
        for name, target in targets.items():
            _check_fit(name, tensors[sources[name]], target)

    values: dict[str, Tensor] = {}
    for name, target in targets.items():
        if sources[name] not in values:
            values[sources[name]] = _read(tensors[sources[name]], target)
    for name in extras:
        state[name] = extra_state[name] if name in extra_state else tensors[sources[name]].read()

    # Nothing below depends on the file.
    _copy_in_place(targets, values)
    for name in targets:
        if name in state:
            state[name] = values[sources[name]]
        else:
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, values[sources[name]])
    model.load_state_dict(state, assign=True)
    for value in values.values():
        if isinstance(value, MXTensor):
            value.requires_grad_(False)
    weights_changed(model)
