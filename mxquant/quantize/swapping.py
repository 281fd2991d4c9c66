"""Replacing a model's weights in place, by packed ones or by dense ones again."""

import functools
import warnings
from typing import Any

from torch import Tensor, nn

from mxquant import _listeners
from mxquant._layers import offloaded_weights
from mxquant._messages import type_name
from mxquant._torchao import AOBaseConfig, FqnToConfig
from mxquant.config import Float8Config, MXConfig, as_config
from mxquant.quantize.casting import cast_group, cast_groups
from mxquant.quantize.choosing import ALREADY_QUANTIZED, FilterFn, Target, distinct_parameters, plan
from mxquant.quantize.recipes import ConfigOrRecipe
from mxquant.quantize.summary import Summary, model_bytes, summarize
from mxquant.tensor import MXTensor, tie_key
from mxquant.tensor.labels import update_labels


def quantize_(model: nn.Module, config: AOBaseConfig | str, filter_fn: FilterFn | None = None) -> Summary:
    """Replace the model's weights by frozen MXTensors, in place, and say what was done.

    By default that covers `nn.Linear` and transformers' `Conv1D` and experts, but not tied weights, the output head,
    or a transformers model's task head and the small layers that servers keep dense, such as routers.
    `filter_fn(module, fqn)` replaces that choice, and can also pick an `nn.Embedding` or a convolution. If it picks
    every module that shares a weight, they share the quantized one. A weight that packing would enlarge stays dense.
    Nothing changes unless every chosen weight can be quantized.

    Args:
        model: any module, on any device, `meta` included.
        config: a format's name such as "nvfp4", which stands for `MXConfig(elem_dtype="nvfp4")`; an `MXConfig` or a
            `Float8Config`; or a recipe of any of these, as torchao's `FqnToConfig`, whose names and patterns may also
            pick what stays dense by default. An `MXTrainingConfig` changes how the layers compute instead, and leaves
            their weights dense.
        filter_fn: takes a module and its qualified name, and returns whether to quantize its weights.

    Returns:
        A summary with the quantized weights' names, the reason for each one left dense, and the model's sizes.

    Raises:
        TypeError: an argument has the wrong type, or a chosen weight is not float32, bfloat16 or float16.
        ValueError: a name is unknown, or a recipe has a bad pattern or gives tied weights different configs.

    Warns:
        UserWarning: the model has nothing to quantize, or a key of the recipe matches nothing.
    """
    return convert(as_config(config), model, filter_fn)


@functools.singledispatch
def convert(config: Any, model: nn.Module, filter_fn: FilterFn | None) -> Summary:
    """`quantize_` for each type of config. Another type joins with `@convert.register`."""
    raise TypeError(f"config must be one of mxquant's, such as MXConfig() or the name 'nvfp4', not {type_name(config)}")


@convert.register(MXConfig)
@convert.register(Float8Config)
@convert.register(FqnToConfig)
def _convert_weights(config: ConfigOrRecipe, model: nn.Module, filter_fn: FilterFn | None) -> Summary:
    chosen = plan(model, filter_fn, config)
    bytes_before = model_bytes(model)
    for target in chosen.targets:
        # In quantization-aware training, a LoRA adapter's update is part of the weight that was rounded.
        if hasattr(target.module, "mx_merge_adapters"):
            target.module.mx_merge_adapters()  # type: ignore[operator]
    for group in cast_groups(chosen.targets):
        for target, weight in zip(group, cast_group(group), strict=True):
            install([target, *target.tied], weight)
    weights_changed(model)
    summary = summarize(model, chosen, bytes_before)
    if not chosen.targets and ALREADY_QUANTIZED not in chosen.skipped.values():
        warnings.warn(f"quantize_ found nothing to quantize.\n{summary}", stacklevel=4)
    return summary


def dequantize_(model: nn.Module) -> None:
    """Replace each MXTensor in the model by its dense values, in place. Ties and `requires_grad` stay as they are.

    Args:
        model: any module. Both its parameters and its buffers are covered.

    Raises:
        TypeError: `model` is not a module.
        ValueError: accelerate has offloaded a packed weight. Nothing has changed.
    """
    parameters = distinct_parameters(model)
    for name, module in model.named_modules():
        if offloaded_weights(module) is not None and has_packed_weights(module):
            raise ValueError(
                f"accelerate has offloaded the packed weights of {name or 'the model'}; bring them back first, with "
                "accelerate.hooks.remove_hook_from_submodules(model)"
            )
    for places in parameters:
        if isinstance(weight := places[0].weight, MXTensor):
            install(places, weight.dequantize(), weight.requires_grad)
    buffers = {name: t for name, t in model.named_buffers(remove_duplicate=False) if isinstance(t, MXTensor)}
    dense = {tie_key(buffer): buffer.dequantize() for buffer in buffers.values()}
    for fqn, buffer in buffers.items():
        parent, _, name = fqn.rpartition(".")
        setattr(model.get_submodule(parent), name, dense[tie_key(buffer)])
    weights_changed(model)


def weights_changed(model: nn.Module) -> None:
    """Update whatever depends on which weights are packed. Call this after swapping any weight."""
    for module in model.modules():
        # TransformerEncoder checks only its first layer before switching to nested tensors, which packed layers refuse.
        if isinstance(module, nn.TransformerEncoder) and has_packed_weights(module):
            module.use_nested_tensor = False
    update_labels(model)
    _listeners.announce(model)


def has_packed_weights(model: nn.Module) -> bool:
    return any(isinstance(weight, MXTensor) for weight in model.parameters())


def install(places: list[Target], tensor: Tensor, requires_grad: bool = False) -> None:
    """Make `tensor` one parameter that all of `places` share."""
    parameter = nn.Parameter(tensor, requires_grad)
    for place in places:
        setattr(place.module, place.name, parameter)
