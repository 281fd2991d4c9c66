"""Methods that belong to one model, as attributes of it. Its class stays what it is."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from mxquant._pickling import picklable
from mxquant._torch_private import REPLICATE


class Method:
    """Stands in for the method `name` of one model."""

    name: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # It holds this object, and should be freed without the garbage collector.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    @property
    def __wrapped__(self) -> Any:
        """The class's own method, which `inspect.signature` follows too."""
        if (model := self._model()) is None:
            raise ReferenceError(f"the fused model is gone; keep the model, not only its {self.name}")
        return getattr(type(model), self.name).__get__(model)


def attach(model: Any, method: Method) -> None:
    """Give the model the method, unless it has its own, and keep shallow copies from calling the original model."""
    for each in method, _Reduce(model), _Replicate(model):
        vars(model).setdefault(each.name, each)


@picklable
class _Reduce(Method):
    """Makes `copy.copy`, `copy.deepcopy` and pickle give the new model methods of its own."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        make, args, state, *rest = self.__wrapped__(protocol)
        kinds = [type(value) for value in state.values() if isinstance(value, Method)]
        return _make_with_methods, (make, args, kinds), _without_methods(state), *rest


@picklable
class _Replicate(Method):
    """Leaves the methods out of DataParallel's replicas."""

    name = REPLICATE

    def __call__(self) -> Any:
        replica = self.__wrapped__()
        replica.__dict__ = _without_methods(vars(replica))
        return replica


@picklable
def _make_with_methods(make: Callable[..., Any], args: tuple[Any, ...], kinds: list[type[Method]]) -> Any:
    model = make(*args)
    vars(model).update({kind.name: kind(model) for kind in kinds})
    return model


def _without_methods(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, Method)}
