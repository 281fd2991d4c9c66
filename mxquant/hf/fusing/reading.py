"""Reading a model so that each value which a program relies on gets a guard, which is checked before every call."""

import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor, nn

from mxquant._torch_private import CHILDREN, FORWARD_HOOKS, TENSOR_TABLES
from mxquant.engine import Unfusable
from mxquant.hf.fusing import guards
from mxquant.hf.fusing.methods import Method

# transformers wraps some functions with the `kernels` package, if that is installed.
_LIBRARIES = ("torch.", "transformers.", "kernels.")


class MissingAttribute(Unfusable, AttributeError):
    """A module lacks what its family's program reads. As an AttributeError, it lets `hasattr` work on a `Tracked`."""


class Reader:
    """Decides which modules the kernels may stand in for: those that run only the code that transformers shipped."""

    def __init__(self, root: nn.Module, names: dict[int, str]) -> None:
        self.guards, self.names = guards.Guards(), names
        self.files = {type(root).__module__}  # those of the family's own classes
        self._code: dict[tuple[type, Any, str], set[str]] = {}

    def enter(self, module: Any, path: str, class_names: tuple[str, ...] = ()) -> None:
        """The module must be of one of the family's own classes, or else of a class of torch that is named."""
        kind, path = module.__class__, path or "the model"
        self.guards.record(guards.class_and_size, module)
        self.guards.record(guards.hooks, module)
        if children := getattr(module, CHILDREN):
            self.guards.record(guards.children, children)
        named = kind.__name__ in class_names and kind.__module__.startswith(("torch.nn.", "transformers."))
        if not (named if class_names else kind.__module__ in self.files or kind is nn.ModuleList):
            cause = "has an adapter" if hasattr(module, "base_layer") else f"is a {kind.__module__}.{kind.__name__}"
            raise Unfusable(f"{path} {cause}")
        for name in "forward", "__call__":
            self.check_method(module, path, name)

    def check_hooks(self, module: Any, path: str) -> None:
        hooks = [hook for name in FORWARD_HOOKS for hook in getattr(module, name).values()]
        # transformers leaves these in place once `output_hidden_states` has been used. They are idle in other calls.
        if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
            raise Unfusable(f"{path or 'the model'} has a hook")

    def check_method(self, module: Any, path: str, name: str) -> set[str]:
        """Refuse a method that has been replaced, on the module or on its class. Returns the names that it uses."""
        kind, own = module.__class__, vars(module)
        used = self._check_function(kind, kind, name)
        for method in own.keys() & {name, *used}:
            if inspect.isfunction(getattr(kind, method, None)) and not isinstance(own[method], Method):
                raise Unfusable(f"{path} has a {method} of its own")
        return used

    def check_attention(self, implementation: str) -> None:
        if implementation not in ("eager", "sdpa", "flex_attention"):
            raise Unfusable(f"the attention implementation is {implementation}")
        if implementation != "eager":
            registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
            _library_code(self.guards.record(operator.getitem, registry, implementation), f"{implementation} attention")
            self._check_function(object, nn.functional, "scaled_dot_product_attention")

    def _check_function(self, kind: type, owner: Any, name: str) -> set[str]:
        """Refuse `owner.name` if it was replaced, and likewise the functions that it calls from the file of `kind`."""
        if (kind, owner, name) in self._code:
            return self._code[kind, owner, name]
        used = self._code[kind, owner, name] = set()
        function = _library_code(self.guards.record(guards.attribute, owner, name), f"{owner.__name__}.{name}")
        file = sys.modules.get(getattr(function, "__globals__", {}).get("__name__", ""))
        if owner is kind and file and file.__name__ not in [base.__module__ for base in kind.__mro__]:
            raise Unfusable(f"{kind.__name__}.{name} has been replaced by {function.__qualname__}")
        if file and file.__name__ == kind.__module__:
            # Names such as `to` and `float` are a tensor's methods here, not the module's.
            used.update(each for each in function.__code__.co_names if not hasattr(nn.Module, each))
            for callee in sorted(used):
                for scope in kind, file, nn.functional:
                    if callable(value := getattr(scope, callee, None)) and not isinstance(value, type):
                        used |= self._check_function(kind, scope, callee)
        return used


def _library_code(function: Any, name: str) -> Any:
    """The function inside its decorators, all of which must come from torch or transformers."""
    while True:
        if inspect.isfunction(function):
            scope = function.__globals__
            known = scope.get("__name__", "").startswith(_LIBRARIES)
            known &= function.__code__.co_filename == scope.get("__file__")
        else:
            known = inspect.isbuiltin(function) or type(function).__module__.startswith(_LIBRARIES)
        if not known:
            raise Unfusable(f"{name} has been replaced by other code")
        inner = getattr(function, "__wrapped__", None)
        if isinstance(function, nn.Module):  # `kernels` turns a function into a module.
            inner = inspect.getclosurevars(function.forward).nonlocals.get("func")
        if inner is None:
            return function
        function = inner


class Tracked:
    """A proxy for a module or a config. Reading an attribute adds a guard for it, and checks the module's code."""

    def __init__(self, reader: Reader, target: Any, path: str = "") -> None:
        # The root holds the guards, and should be freed without the garbage collector.
        self._target: Any = target if path else weakref.proxy(target)
        self._reader, self._path = reader, path
        self._entered = not isinstance(target, nn.Module)

    def _enter(self, *class_names: str, hooks_run: bool = False) -> "Tracked":
        if class_names or not self._entered:
            self._reader.enter(self._target, self._path, class_names)
            if not hooks_run:
                self._reader.check_hooks(self._target, self._path)
            self._entered = True
        return self

    def __getattr__(self, name: str) -> Any:
        self._enter()
        reader, target, path = self._reader, self._target, f"{self._path}.{name}".lstrip(".")
        if isinstance(target, nn.Module):
            if (child := getattr(target, CHILDREN).get(name)) is not None:
                return Tracked(reader, child, path)
            for table in (getattr(target, each) for each in (*TENSOR_TABLES, "__dict__")):
                if name in table and (isinstance(table[name], Tensor) or table is not vars(target)):
                    reader.guards.record(guards.tensor, table, name)
                    value = table[name]  # after the record, so that a change by another thread is noticed
                    reader.names[id(value)] = path
                    return value
        if (value := reader.guards.record(guards.attribute, target, name)) is AttributeError:
            raise MissingAttribute(f"{path} is missing")
        if callable(value):
            raise Unfusable(f"{path} is a function, not a module")
        return Tracked(reader, value, path) if isinstance(value, transformers.PreTrainedConfig) else value

    def __iter__(self) -> Iterator["Tracked"]:
        """The modules of a ModuleList."""
        return (getattr(self, name) for name in list(getattr(self._enter()._target, CHILDREN)))
