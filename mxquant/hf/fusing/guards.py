"""Guards, as in `torch.compile`: the values that a program was built from, and the checks that they are unchanged.

A step of the model empties the CPU's caches, so a check takes time in proportion to the objects that it touches.
"""

import contextvars
import copy
import gc
import operator
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mxquant._torch_private import FORWARD_HOOKS, hooks_registered
from mxquant.tensor import MXTensor

Probe = Callable[[Any, str], Any]  # reads one value, given its owner and a name


def tensor(table: dict[str, Any], name: str) -> Any:
    """The address and the layout of a parameter or a buffer."""
    if (x := table[name]) is None:
        return None
    if not isinstance(x, MXTensor):
        return type(x), x.data_ptr(), x.shape, x.dtype, x.is_contiguous()
    data, scales = x.qdata, (x._scale.data_ptr(), x.tensor_scale is None or x.tensor_scale.data_ptr())
    return data.data_ptr(), data.shape, data.is_contiguous(), scales, x.format, x._length, x.axis, x.activations


def class_and_size(module: Any, _: str) -> Any:
    """Changes if a module gets another class, or an attribute such as its own `forward`."""
    return module.__class__, len(vars(module))


def forward_type(module: Any, _: str) -> Any:
    """Changes if a fused `forward` is wrapped or replaced."""
    return type(vars(module).get("forward"))


def hooks(module: Any, _: str) -> Any:
    return tuple(key for name in FORWARD_HOOKS for key in getattr(module, name))


def children(table: dict[str, nn.Module], _: str) -> Any:
    return dict(table)


def attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, AttributeError)


class Guards:
    """What each probe read from a model. It holds no tensor. Writes to a weight need no check: the kernels see them."""

    def __init__(self) -> None:
        self._records: dict[Probe, tuple[list[Any], list[str], list[Any]]] = {}  # owners, names and values
        self._known: set[tuple[Probe, int, str]] = set()
        self._hook_count = hooks_registered()
        self._implied_by = weakref.WeakSet[Guards]()  # Strong references would form a cycle with the model.

    def record(self, probe: Probe, owner: Any, name: str = "") -> Any:
        value = probe(owner, name)
        if (key := (probe, id(owner), name)) not in self._known:
            self._known.add(key)
            owners, names, values = self._records.setdefault(probe, ([], [], []))
            owners.append(owner)
            names.append(name)
            values.append(copy.copy(value) if isinstance(value, list | dict) else value)
        return value

    def are_current(self) -> bool:
        """Whether every probe gives what it gave."""
        try:
            return self._hooks_are_current() and all(map(self._agrees, self._records.keys() - {hooks}))
        except (AttributeError, KeyError, TypeError, RuntimeError, ReferenceError):  # An owner changed, or is gone.
            return False

    def are_implied_or_current(self) -> bool:
        """`are_current`, which is skipped if `checked_guards` holds guards that once passed together with these."""
        if (checked := checked_guards.get()) in self._implied_by:
            return True
        if (current := self.are_current()) and checked is not None:
            self._implied_by.add(checked)
        return current

    def _agrees(self, probe: Probe) -> bool:
        owners, names, values = self._records[probe]
        return (owners if probe is children else list(map(probe, owners, names))) == values  # Dicts need no copy.

    def _hooks_are_current(self) -> bool:
        count = hooks_registered()  # It does not count removals.
        if (count != self._hook_count or any(self._records[hooks][2])) and not self._agrees(hooks):
            return False
        self._hook_count = count
        return True


# While the decoding loop runs a prompt, this holds the guards that it has just checked. They include all those of the
# decoder's program, so `forward` need not check its own.
checked_guards = contextvars.ContextVar[Guards | None]("checked_guards", default=None)


class ChangeDetector:
    """A quicker check than `Guards.are_current`, for use between the tokens of one call.

    It sees new hooks and replaced modules, weights and data, but no edited setting. It holds the weights.
    """

    def __init__(self, guards: Guards) -> None:
        tables, names, _ = guards._records[tensor]
        weights = [x for x in map(dict.get, tables, names) if x is not None]
        self._packed = [x for x in weights if isinstance(x, MXTensor)]
        self._tables = [*tables, *guards._records[children][0]]
        self._tensors = [x.qdata if isinstance(x, MXTensor) else x for x in weights]
        # The garbage collector lists the values of many dicts twice as fast as a loop, where it lists all of them.
        dicts = [*self._tables, *map(vars, self._packed)]
        is_complete = len(gc.get_referents(*dicts)) >= sum(map(len, dicts))
        self._list_values = gc.get_referents if is_complete else _dict_values
        self._objects, self._numbers = self._read()

    def has_changed(self) -> bool:
        objects, numbers = self._read()
        return numbers != self._numbers or any(map(operator.is_not, objects, self._objects))

    def _read(self) -> tuple[list[Any], list[int]]:
        objects = self._list_values(*self._tables)
        objects += self._list_values(*map(vars, self._packed))  # `swap_tensors` gives a tensor another dict.
        return objects, [len(objects), hooks_registered(), *map(Tensor.data_ptr, self._tensors)]


def _dict_values(*dicts: Any) -> list[Any]:
    return [value for each in dicts for value in each.values()]
