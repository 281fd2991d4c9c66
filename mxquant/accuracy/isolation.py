"""Run a model without changing it or its inputs: copy the inputs, and undo what the run did to the model.

A copy of the model would be simpler, but it would double the memory of the weights.
"""

import contextlib
import copy
import gc
import operator
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mxquant._torch_private import is_view, no_torch_function, tree_leaves
from mxquant.interception.operands import is_in_place

_SCALARS = {type(None), bool, int, float, str, bytes}
_MUTABLE = dict, list, set, deque
_CONTAINERS = *_MUTABLE, tuple, UserDict, UserList, SimpleNamespace, nn.Module
# Objects from these packages, such as loggers, queues and compiled code, hold a process's state and not a model's.
_OPAQUE_PACKAGES = "mxquant.", "torch._", "torch.distributed."


def _children(x: Any) -> list[Any]:
    module = type(x).__module__
    opaque = module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_OPAQUE_PACKAGES)
    if isinstance(x, Tensor | type) or (opaque and not isinstance(x, _CONTAINERS)):
        return []
    return [getattr(x, "__dict__", None), *gc.get_referents(x)]  # The referents include items and `__slots__`.


def _reachable(root: Any, children: Callable[[Any], list[Any]] = _children) -> list[Any]:
    """`root` and the objects in its items and attributes, at any depth."""
    found, pending = {}, [root]
    while pending:
        if type(x := pending.pop()) not in _SCALARS and id(x) not in found:
            found[id(x)] = x
            pending += children(x)
    return list(found.values())


def copy_inputs(inputs: Any, device: torch.device | None = None) -> Any:
    """A deep copy with detached tensors on `device`. Modules, functions and what cannot be copied are shared."""
    memo: dict[int, Any] = {}
    for x in _reachable(inputs, lambda x: [] if isinstance(x, nn.Module) else _children(x)):
        if isinstance(x, Tensor):
            memo[id(x)] = x.detach().to(device, copy=True)
        elif isinstance(x, nn.Module) or not _children(x):
            memo[id(x)] = x
            with contextlib.suppress(TypeError):  # such as a lock or an open file
                memo[id(x)] = x if callable(x) else copy.deepcopy(x)
    return copy.deepcopy(inputs, memo)


def storages(tensors: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tensors if isinstance(x, Tensor) and x.layout == torch.strided}


def _contents(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


class ModelState(TorchFunctionMode):
    """A snapshot of a model's attributes, buffers, caches and parameters. `with state.restoring():` can be repeated.

    Containers and buffers are copied at once. Any other tensor may be large, so it is copied only when this mode sees
    a call that is about to write to it.
    """

    def __init__(self, model: nn.Module, *others: Any) -> None:
        super().__init__()
        with no_torch_function():
            objects = _reachable((model, *others))
            if any(nn.parameter.is_lazy(x) for x in objects):
                raise ValueError("the model has lazy modules that are not initialized; run it once first")
            self._containers = [(x, _contents(x)) for x in objects if isinstance(x, _MUTABLE) and x]
            self._empty = [x for x in objects if isinstance(x, _MUTABLE) and not x]  # Most are tables of hooks.
            self._generators = [(x, x.get_state()) for x in objects if isinstance(x, torch.Generator)]
            self._storages = storages(objects)
            self._saved_buffers = [
                _SavedTensor(x) for x in model.buffers() if x.layout == torch.strided and not x.is_meta
            ]
        self._written: dict[int, _SavedTensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if is_in_place(name) or kwargs.get("inplace"):
            self._save(args[0] if args else list(kwargs.values()))
        elif kwargs.get("max_norm") is not None and name.startswith("embedding"):  # It renormalizes its weight.
            self._save(args[1])
        if "out" in kwargs:
            self._save(kwargs["out"])
        return func(*args, **kwargs)

    def _save(self, tensors: Any) -> None:
        with no_torch_function():
            for x in tree_leaves(tensors):
                if id(x) not in self._written and storages([x]) & self._storages and not x.is_meta:
                    self._written[id(x)] = _SavedTensor(x)

    def restore(self) -> None:
        with no_torch_function():
            for saved in *reversed(self._written.values()), *self._saved_buffers:
                saved.restore()
        self._written.clear()
        for generator, state in self._generators:
            generator.set_state(state)
        for container in filter(None, self._empty):
            container.clear()
        for container, before in self._containers:
            now = _contents(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                container.clear()
                if isinstance(container, dict):
                    for key, value in zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True):
                        container[key] = value
                else:
                    container.update(before) if isinstance(container, set) else container.extend(before)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo at the end of the block what was done to the model in it. That may overwrite the model's outputs."""
        try:
            with self:
                yield
        finally:
            self.restore()


class _SavedTensor:
    def __init__(self, x: Tensor) -> None:
        self._x, self._memory, self._values, self._is_leaf = x, x.data, x.detach().clone(), x.is_leaf

    def restore(self) -> None:
        x, memory = self._x, self._memory
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            if type(memory) is Tensor and not (x.dtype == memory.dtype and x.is_set_to(memory)):
                x.data = memory
            if not torch.equal(memory, self._values):
                memory.copy_(self._values)
            if self._is_leaf and not x.is_leaf and not is_view(x):
                x.detach_()  # The run wrote values to it that have a gradient.
