"""The facts about a model that a program relies on, and the checks that they still hold.

A step of the model empties the CPU's caches, so a check takes time in proportion to the objects that it touches.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mxquant._torch_private import FORWARD_HOOKS, hooks_registered
from mxquant.tensor import MXTensor

Probe = Callable[[Any, str], Any]
_qdata, _scale, _tensor_scale = map(operator.attrgetter, ("qdata", "_scale", "tensor_scale"))


def tensor(table: dict[str, Any], name: str) -> Any:
    """Where a parameter or a buffer lies, and how."""
    if (x := table[name]) is None:
        return None
    if not isinstance(x, MXTensor):
        return type(x), x.data_ptr(), x.shape, x.dtype, x.is_contiguous()
    data, scales = x.qdata, (x._scale.data_ptr(), x.tensor_scale is None or x.tensor_scale.data_ptr())
    return data.data_ptr(), data.shape, data.is_contiguous(), scales, x.format, x._length, x.axis, x.activations


def outline(module: Any, _: str) -> Any:
    """Changes if a module gets another class, or an attribute such as its own `forward`."""
    return module.__class__, len(vars(module))


def hooks(module: Any, _: str) -> Any:
    return tuple(key for name in FORWARD_HOOKS for key in getattr(module, name))


def children(table: dict[str, nn.Module], _: str) -> Any:
    return dict(table)


def attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, AttributeError)


class Facts:
    """Results of probes of a model. It holds no tensor, and the kernels see writes to a weight without its help."""

    def __init__(self) -> None:
        self._columns: dict[Probe, tuple[list[Any], list[str], list[Any]]] = {}
        self._known: set[tuple[Probe, int, str]] = set()
        self._hook_count = hooks_registered()

    def record(self, probe: Probe, owner: Any, name: str = "") -> Any:
        value = probe(owner, name)
        if (key := (probe, id(owner), name)) not in self._known:
            self._known.add(key)
            owners, names, values = self._columns.setdefault(probe, ([], [], []))
            owners.append(owner)
            names.append(name)
            values.append(copy.copy(value) if isinstance(value, list | dict) else value)
        return value

    def are_current(self) -> bool:
        """Whether every probe gives what it gave."""
        try:
            return self._hooks_are_current() and all(map(self._agrees, self._columns.keys() - {hooks}))
        except (AttributeError, KeyError, TypeError, RuntimeError):  # Something has become another kind of thing.
            return False

    def _agrees(self, probe: Probe) -> bool:
        owners, names, values = self._columns[probe]
        return (owners if probe is children else list(map(probe, owners, names))) == values

    def _hooks_are_current(self) -> bool:
        count = hooks_registered()  # It does not count removals.
        if (count != self._hook_count or any(self._columns[hooks][2])) and not self._agrees(hooks):
            return False
        self._hook_count = count
        return True


class Watch:
    """A quicker check of current facts, between the tokens of one call. It holds the weights, to compare identities.

    It sees new hooks and replaced modules, weights and data, but no edited setting.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts, (self._tables, self._names, _) = facts, facts._columns[tensor]
        weights = list(map(dict.get, self._tables, self._names))
        self._packed = [x for x in weights if isinstance(x, MXTensor)]
        self._dense = [x for x in weights if x is not None and not isinstance(x, MXTensor)]
        self._objects, self._addresses = self._read()

    def sees_no_change(self) -> bool:
        try:
            objects, addresses = self._read()
        except (AttributeError, RuntimeError):
            return False
        same_weights = all(map(operator.is_, objects, self._objects)) and addresses == self._addresses
        return same_weights and self._facts._agrees(children) and self._facts._hooks_are_current()

    def _read(self) -> tuple[list[Any], list[int]]:
        weights, packed = map(dict.get, self._tables, self._names), self._packed
        objects = [*weights, *map(_scale, packed), *map(_tensor_scale, packed)]
        return objects, list(map(Tensor.data_ptr, [*self._dense, *map(_qdata, packed)]))
