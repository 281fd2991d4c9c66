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
        # The model holds this object, so a strong reference would keep its weights until the garbage collector runs.
        # But in `torch.load(file).generate(...)`, Python frees the model before the call. So this holds the model's
        # attributes instead, and removes itself from them when the model is freed, which ends that cycle.
        attributes, name = vars(model), self.name
        self._class, self._attributes = type(model), attributes
        self._model: Callable[[], Any] = weakref.ref(model, lambda _: attributes.pop(name, None))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)

    @property
    def model(self) -> Any:
        """The model, or once that has been freed, a new one with the same attributes."""
        if (model := self._model()) is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
            self._model = lambda: model
        return model

    @property
    def __wrapped__(self) -> Any:
        """The class's own method, which `inspect.signature` follows too."""
        model = self.model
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
