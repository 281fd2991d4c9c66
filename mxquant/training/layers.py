"""Switching a layer to MX training: its class gets a subclass with our `forward`, until a weight is packed."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mxquant._layers import weight_axes
from mxquant._pickling import picklable
from mxquant._torch_private import parameter_tables
from mxquant.config import MXConfig
from mxquant.quantize import Target
from mxquant.quantize.casting import cast_groups
from mxquant.tensor import MXTensor
from mxquant.training import gradients

if TYPE_CHECKING:
    from mxquant.training import MXTrainingConfig


class _Switched(nn.Module):
    """A mixin placed before a layer's own class, so that the layer keeps its identity, parameters and hooks."""

    mx_config: "MXTrainingConfig"
    _dense_class: Any

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        # Packing the last of its weights, by whatever function, turns the layer back into its own class.
        weights = getattr(self, "mx_axes", ["weight"])
        if isinstance(param, MXTensor) and all(isinstance(getattr(self, each), MXTensor) for each in weights):
            self.switch_back()

    def switch_back(self) -> None:
        if type(self) is _layer_class(self._dense_class):  # A parametrization may have added a class of its own.
            for name in "mx_config", "mx_axes", "mx_siblings":
                vars(self).pop(name, None)
            self.__class__ = self._dense_class

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), repr(self.mx_config)]))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_layer, (self._dense_class,), self.__getstate__()


class _Layer(_Switched):
    """A Linear or a Conv1D."""

    weight: Tensor
    bias: Tensor | None
    # The parameters of the layers that share its NVFP4 tensor scale. Holding the layers would make reference cycles.
    mx_siblings: tuple[dict[str, Any], ...] = ()

    def forward(self, input: Tensor) -> Tensor:
        config = self.mx_config
        if isinstance(self.weight, MXTensor) or (config.forward is None and not torch.is_grad_enabled()):
            return super().forward(input)
        axis = 1 if isinstance(self, nn.Linear) else 0
        weights = [table["weight"].detach() for table in self.mx_siblings if "weight" in table]
        # FSDP has not gathered a sibling that is in another unit.
        weights = [w.full_tensor() if hasattr(w, "full_tensor") else w for w in weights if not isinstance(w, MXTensor)]
        siblings = [weight.to(self.weight.device, self.weight.dtype) for weight in weights]
        return gradients.linear(input, self.weight, self.bias, axis, config, siblings)


class Experts(_Switched):
    """A module of stacked experts. Its own `forward` runs, on rounded weights."""

    mx_axes: dict[str, int]  # the blocked dimension of each weight that is rounded

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # `forward` runs on a shallow copy that holds the rounded weights, so other threads never see them.
        copy, config = object.__new__(self._dense_class), self.mx_config.forward
        assert config is not None
        copy.__dict__.update(self.__dict__)
        for name, axis in self.mx_axes.items():
            weight = getattr(self, name)
            copy.__dict__[name] = weight if isinstance(weight, MXTensor) else gradients.rounded(weight, config, axis)
        return self._dense_class.forward(copy, *args, **kwargs)


def _linear_class(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base is nn.Linear or base.__name__ == "Conv1D"), None)


def expert_axes(module: nn.Module) -> dict[str, int]:
    """The module's stacks of experts. DBRX has none: its matrices are cut up and multiplied by another module."""
    return {name: axis for name, axis in weight_axes(module).items() if getattr(module, name).dim() == 3}


@functools.cache
def _layer_class(dense_class: type) -> type[_Switched]:
    mixin = _Layer if _linear_class(dense_class) else Experts
    return type(f"MXTraining{dense_class.__name__}", (mixin, dense_class), {"_dense_class": dense_class})


@picklable
def _new_layer(dense_class: type) -> _Switched:
    """Pickles of a whole model call this, so its arguments never change."""
    return object.__new__(_layer_class(dense_class))


def obstacle(module: nn.Module, config: "MXTrainingConfig") -> str | None:
    """Why this module cannot be switched: our `forward` would compute something else, or never be called."""
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads the weight without calling the layer"
    kind = _linear_class(type(module))
    if kind is None and not expert_axes(module):
        return f"training covers Linear and Conv1D, not {type(module).__name__}"
    if kind is None and config.forward is None:
        return "experts are covered only by forward=; their gradients stay dense"
    if "forward" in vars(module) or (kind and type(module).forward not in (kind.forward, _Layer.forward)):
        return f"{type(module).__name__} has a forward of its own"
    return None


def switch(module: Any, name: str, config: "MXTrainingConfig") -> None:
    if not isinstance(module, _Switched):
        module.__class__ = _layer_class(module.__class__)
    module.mx_config = config
    vars(module).pop("mx_siblings", None)
    if isinstance(module, Experts):
        module.mx_axes = {**getattr(module, "mx_axes", {}), name: expert_axes(module)[name]}


def link_siblings(targets: list[Target], forward: MXConfig) -> None:
    """Tell each layer which others `quantize_` will cast it with, under one tensor scale."""
    for group in cast_groups(replace(target, config=forward) for target in targets):
        for target in group:
            tables = tuple(parameter_tables(other.module for other in group if other is not target))
            for place in target, *target.tied:
                if tables and isinstance(place.module, _Layer):
                    place.module.mx_siblings = tables
