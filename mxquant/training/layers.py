"""Switching modules to a training recipe. Each gets a subclass of its own class, until its weights are packed.

So a module keeps its identity, parameters and hooks. A layer's subclass has a property for each trained weight, and a
linear layer's also has our `forward`. In quantization-aware training the modules around a layer are switched as well,
since any of them may read its weight: their methods tell `weights` that the model is running.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mxquant._pickling import picklable
from mxquant._torch_private import parameter_tables, uncompiled
from mxquant.tensor import MXTensor
from mxquant.training import gradients, siblings, weights
from mxquant.training.configs import TrainingConfig


class _Switched(nn.Module):
    """A mixin placed before a module's own class."""

    _dense_class: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_layer, (self._dense_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        own = vars(self)
        if "mx_config" in own and "mx_adapters" not in own:  # as releases 5a32b0d and 2518dcc stored a layer
            own.setdefault("mx_axes", {"weight": 1 if isinstance(self, nn.Linear) else 0})
            own.update(mx_adapters=[], mx_siblings=tuple((table, []) for table in own.get("mx_siblings", ())))
        _set_class(self, tuple(own.get("mx_axes", ())))


class Layer(_Switched):
    """A module with trained weights of its own."""

    mx_config: TrainingConfig
    mx_axes: dict[str, int]  # the blocked dimension of each trained weight
    mx_adapters: list[Any]  # the PEFT layers whose updates are added to a weight before it is rounded
    mx_siblings: siblings.Siblings
    mx_hook: RemovableHandle  # of `_keep_fast_path_off`, if the recipe needs it

    def operands(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The values that `quantize_` will pack for this weight, and the siblings' rows that set its tensor scale."""
        if (forward := self.mx_config.forward) is None:
            return weight, None
        rows = siblings.largest_rows(self.mx_siblings, name, forward, weight)
        return siblings.with_updates(weight, name, self.mx_adapters), rows

    def rounded_weight(self, name: str, weight: Tensor) -> Tensor:
        assert self.mx_config.forward is not None
        return gradients.rounded(*self.operands(name, weight), self.mx_axes[name], self.mx_config.forward)

    def mx_merge_adapters(self) -> None:
        """`quantize_` calls this before it casts the layer's weights."""
        for adapter in unmerged_adapters(self):
            adapter.merge()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        is_packing = isinstance(param, MXTensor) and name in self.mx_axes
        if is_packing and unmerged_adapters(self):
            raise ValueError(
                "LoRA adapters in quantization-aware training are rounded together with their base weights, so they "
                "must be merged before those are packed; call merge_and_unload() or merge_adapter() first"
            )
        super().register_parameter(name, param)
        # Packing the last of its weights, by whatever function, turns the layer back into its own class.
        if is_packing and all(isinstance(getattr(self, each), MXTensor) for each in self.mx_axes):
            switch_back(self)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), repr(self.mx_config)]))


def unmerged_adapters(module: nn.Module) -> list[Any]:
    """The PEFT layers whose merge would change the packed weights of this module."""
    if not isinstance(module, Layer) or not is_rounded(module):
        return []
    lists = module.mx_adapters, *(adapters for _, adapters in module.mx_siblings)
    return [adapter for adapters in lists for adapter in adapters if adapter.unmerged_names()]


def is_rounded(module: nn.Module) -> bool:
    """Whether this is a layer in quantization-aware training."""
    return isinstance(module, Layer) and "mx_config" in vars(module) and module.mx_config.forward is not None


def _rounds_in_evaluation(module: nn.Module) -> bool:
    """Whether this is a layer whose output differs from the dense layer's."""
    config = vars(module).get("mx_config")
    return config is not None and (config._rounds_output or config.forward is not None)


def has_rounded(model: nn.Module) -> bool:
    return any(map(is_rounded, model.modules()))


def _dense_weight(module: nn.Module, name: str) -> Tensor | None:
    # DataParallel's replicas and pruned layers hold a weight as a plain attribute.
    return module.__dict__[name] if name in module.__dict__ else next(parameter_tables([module])).get(name)


def _weight_property(name: str) -> property:
    def get(layer: Layer) -> Tensor:
        if (weight := _dense_weight(layer, name)) is None:
            raise AttributeError(name)
        has_values = not (isinstance(weight, MXTensor) or weight.is_meta or siblings.is_sharded(weight))
        if has_values and is_rounded(layer) and weights.is_model_running():
            if type(weight) in (Tensor, nn.Parameter):
                return weights.RoundedWeight.of(layer, name, weight)
            with torch.enable_grad():  # torch.export's fake tensors can take no subclass, and this gives a dense one.
                return layer.rounded_weight(name, weight)
        return weight

    return property(get, lambda layer, value: vars(layer).update({name: value}), lambda layer: vars(layer).pop(name))


def _linear_forward(dense_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(dense_forward)
    def forward(self: Any, input: Tensor) -> Tensor:
        config = self.__dict__.get("mx_config")  # Another library may still hold this method after the layer is packed.
        if config is None or not (torch.is_grad_enabled() or _rounds_in_evaluation(self)):
            return dense_forward(self, input)
        if (weight := _dense_weight(self, "weight")) is None:  # A parametrization computes it.
            weight = self.weight
        if isinstance(weight, MXTensor):
            return dense_forward(self, input)
        weight, rows = self.operands("weight", weight)
        return gradients.linear(input, weight, rows, self.bias, self.mx_axes["weight"], config)

    return forward


def linear_class(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base is nn.Linear or base.__name__ == "Conv1D"), None)


@functools.cache
def _switched_class(dense_class: Any, names: tuple[str, ...]) -> type[_Switched]:
    """The subclass for a module whose trained weights have these names."""
    members: dict[str, Any] = {"_dense_class": dense_class} | {name: _weight_property(name) for name in names}
    members |= weights.model_methods(dense_class)
    if not names:  # transformers finds much by a class's name and module.
        members |= {"__module__": dense_class.__module__, "__qualname__": dense_class.__qualname__}
        return type(dense_class.__name__, (_Switched, dense_class), members)
    if (kind := linear_class(dense_class)) and dense_class.forward is kind.forward:
        members["forward"] = _linear_forward(kind.forward)
    return type(f"MXTraining{dense_class.__name__}", (Layer, dense_class), members)


@picklable
def _new_layer(dense_class: type) -> _Switched:
    """Pickles of a whole model call this, so its arguments never change. `__setstate__` then sets the right class."""
    return object.__new__(_switched_class(dense_class, ()))


def _set_class(module: nn.Module, names: tuple[str, ...] | None) -> None:
    """Give the module the subclass for these trained weights, or for None its own class."""
    old = type(module)
    if isinstance(module, _Switched) and "_dense_class" not in vars(old):
        return  # FSDP or a parametrization has added a class of its own, which must stay.
    dense_class = vars(old).get("_dense_class", old)
    module.__class__ = dense_class if names is None else _switched_class(dense_class, names)
    for key, value in vars(module).items():  # accelerate's hooks keep the bound `forward`, and call that.
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is old.forward:
            vars(module)[key] = MethodType(type(module).forward, module)


@picklable
def _keep_fast_path_off(module: nn.Module, args: object) -> None:
    """A hook that does nothing. Without one, torch's TransformerEncoderLayer reads the weight and skips `forward`."""


def _remove_hook(module: nn.Module) -> None:
    if hook := vars(module).pop("mx_hook", None):
        hook.remove()


def switch(module: nn.Module, name: str, axis: int, config: TrainingConfig) -> None:
    """Train this weight of the module under `config`."""
    own = vars(module)
    own.update(mx_config=config, mx_axes={**own.get("mx_axes", {}), name: axis}, mx_siblings=())
    own.setdefault("mx_adapters", [])
    _remove_hook(module)
    if config._rounds_output:
        own["mx_hook"] = module.register_forward_pre_hook(_keep_fast_path_off)
    _set_class(module, tuple(own["mx_axes"]))


def switch_back(module: nn.Module) -> None:
    """Undo `switch`."""
    if isinstance(module, Layer) and "_dense_class" in vars(type(module)):
        for name in "mx_config", "mx_axes", "mx_adapters", "mx_siblings":
            del vars(module)[name]
        _remove_hook(module)
        _set_class(module, () if has_rounded(module) else None)


def update_enclosing(model: nn.Module) -> None:
    """Switch the modules that enclose a layer in quantization-aware training, and no others.

    Also keep a TransformerEncoder from passing nested tensors to layers that round their output.
    """
    for module in model.modules():
        has_no_forward = type(module) in (nn.ModuleList, nn.ModuleDict)
        if isinstance(module, Layer) or has_no_forward or uncompiled(module) is not module:
            continue
        if isinstance(module, nn.TransformerEncoder) and any(map(_rounds_in_evaluation, module.modules())):
            module.use_nested_tensor = False
        if has_rounded(module):
            _set_class(module, ())
        elif isinstance(module, _Switched):
            _set_class(module, None)
