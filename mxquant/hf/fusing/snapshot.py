"""Reading a model in a way that can be repeated on each forward, to notice any change.

The kernels hold raw pointers to the weights, so they see writes in place. Everything else shows here: a replaced or
moved weight, a new hook or adapter, an edited setting. The comparisons run for every token, so they loop in `map`.
"""

import copy
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from mxquant._torch_private import CHILDREN, FORWARD_HOOKS, hooks_registered, parameter_tables
from mxquant.hf.fusing.errors import Unfusable
from mxquant.tensor import MXTensor

_encoding = operator.attrgetter("format", "_length", "axis", "activations")
_qdata, _scale, _tensor_scale = map(operator.attrgetter, ("qdata", "_scale", "tensor_scale"))
_shape, _dtype = operator.attrgetter("shape"), operator.attrgetter("dtype")


class Snapshot:
    """What has been read from a model. It holds the modules, but none of their tensors."""

    def __init__(self) -> None:
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._replaced: list[nn.Module] = []
        self._packed: tuple[list[nn.Module], list[str]] = [], []
        self._dense: tuple[list[nn.Module], list[str]] = [], []
        self._absent: tuple[list[nn.Module], list[str]] = [], []
        self._state: list[Any] = []

    def setting(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(copy.copy(value))
        return value

    def children(self, module: Any) -> dict[str, nn.Module]:
        return self.setting(module, CHILDREN)

    def replace_call(self, module: nn.Module, path: str) -> None:
        """Note a module that the kernels stand in for. Raises Unfusable if its call does more than its class says."""
        hooks = [hook for name in FORWARD_HOOKS for hook in self.setting(module, name).values()]
        # transformers leaves these in place once `output_hidden_states` has been used. They are idle in other calls.
        if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
            raise Unfusable(f"{path} has a hook")
        if "forward" in vars(module):
            raise Unfusable(f"{path} has a forward of its own")
        self._replaced.append(module)

    def parameter(self, module: nn.Module, name: str) -> Tensor | None:
        (value,) = _parameters([module], [name])
        if value is not getattr(module, name):
            raise Unfusable(f"the {name} of a {type(module).__name__} is not a parameter")
        modules, names = self._absent if value is None else self._packed if isinstance(value, MXTensor) else self._dense
        modules.append(module)
        names.append(name)
        return value

    def finish(self) -> None:
        """Call this once everything has been read."""
        self._state = self._read()

    def is_current(self) -> bool:
        try:
            return self._read() == self._state and list(map(getattr, self._owners, self._names)) == self._values
        except (AttributeError, TypeError, RuntimeError):  # A weight has become another kind of thing.
            return False

    def _read(self) -> list[Any]:
        packed, dense = _parameters(*self._packed), _parameters(*self._dense)
        payloads = list(map(_qdata, packed))
        tensors = [*dense, *payloads, *map(_scale, packed), *(t for t in map(_tensor_scale, packed) if t is not None)]
        state: list[Iterable[Any]] = [
            map(type, [*self._replaced, *dense, *packed, *_parameters(*self._absent)]),
            map(len, map(vars, self._replaced)),  # It grows if a `forward` is set.
            map(_encoding, packed),
            map(Tensor.data_ptr, tensors),
            map(_shape, dense + payloads),
            map(Tensor.is_contiguous, dense + payloads),
            map(_dtype, dense),
        ]
        return list(map(list, state))


class PinnedWeights:
    """Keeps a current snapshot's weights alive, which makes a far cheaper comparison possible: that of identities.

    It sees new hooks and replaced modules, weights and data, but no edited setting.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        places = snapshot._packed, snapshot._dense, snapshot._absent
        self._tables = [table for modules, _ in places for table in parameter_tables(modules)]
        self._names = [name for _, names in places for name in names]
        self._packed, self._dense = _parameters(*snapshot._packed), _parameters(*snapshot._dense)
        self._children = [
            getattr(owner, name)
            for owner, name in zip(snapshot._owners, snapshot._names, strict=True)
            if name == CHILDREN
        ]
        self._objects, self._state = self._read()
        self._state[0] = list(map(copy.copy, self._children))
        parts = (part for weight in self._packed for part in weight._parts())
        self._memory = [tensor.untyped_storage() for tensor in (*self._dense, *parts)]

    def is_current(self) -> bool:
        try:
            objects, state = self._read()
        except (AttributeError, RuntimeError):
            return False
        return all(map(operator.is_, objects, self._objects)) and state == self._state

    def _read(self) -> tuple[list[Any], list[Any]]:
        objects = [*map(dict.get, self._tables, self._names), *map(_scale, self._packed)]
        tensors = [*self._dense, *map(_qdata, self._packed)]
        return objects, [self._children, hooks_registered(), *map(Tensor.data_ptr, tensors)]


def _parameters(modules: list[nn.Module], names: list[str]) -> list[Any]:
    return list(map(dict.get, parameter_tables(modules), names))
