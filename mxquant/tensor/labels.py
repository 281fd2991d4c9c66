"""What `print(model)` says of packed weights: `Linear(in_features=64, out_features=8, bias=True, weight=mxfp4)`."""

import functools
import weakref
from typing import Any

from torch import nn

from mxquant import _pickling
from mxquant._layers import own_parameters
from mxquant.formats import format_name
from mxquant.tensor.mxtensor import MXTensor


class Label:
    """The `extra_repr` of one module: that of its class, and then the format of each packed parameter."""

    def __init__(self, module: nn.Module | None) -> None:
        # The module holds this object, and its weights should be freed without the garbage collector.
        self._module = (lambda: None) if module is None else weakref.ref(module)

    def __call__(self) -> str:
        module = self._module()  # None in a shallow copy that has outlived the original
        return "" if module is None else ", ".join(filter(None, [type(module).extra_repr(module), *_formats(module)]))

    def __reduce__(self) -> tuple[Any, ...]:
        if (module := self._module()) is None or _formats(module):
            return _pickling.rebuild_label, (module,)
        return functools.partial, (type(module).extra_repr, module)  # A dense model must unpickle without mxquant.


def update_labels(model: nn.Module) -> None:
    """Give a Label to each module that has a packed parameter, and remove it from the others."""
    for module in model.modules():
        if _formats(module):
            vars(module)["extra_repr"] = Label(module)
        elif isinstance(module.extra_repr, Label):
            del module.extra_repr


def _formats(module: nn.Module) -> list[str]:
    packed = {name: weight for name, weight in own_parameters(module).items() if isinstance(weight, MXTensor)}
    activations = dict.fromkeys(weight.activations.elem_dtype for weight in packed.values() if weight.activations)
    fields = [f"{name}={format_name(weight.format)}" for name, weight in packed.items()]
    return fields + [f"activations={elem_dtype}" for elem_dtype in activations]
