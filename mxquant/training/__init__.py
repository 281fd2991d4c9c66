"""Training on rounded operands, and quantization-aware training. `configs` has the recipes; `layers` applies them."""

import inspect
import warnings

from torch import nn

from mxquant import _listeners
from mxquant._layers import CONVOLUTIONS, weight_axes
from mxquant._pickling import picklable
from mxquant._torchao import register_quantize_module_handler
from mxquant.formats import check_dense
from mxquant.quantize import FilterFn, Summary, model_bytes, plan
from mxquant.quantize.summary import bits_per_weight
from mxquant.quantize.swapping import convert
from mxquant.tensor import MXTensor
from mxquant.training import layers, siblings
from mxquant.training.configs import MXTrainingConfig, NVFP4TrainingConfig, TrainingConfig
from mxquant.training.layers import _new_layer  # noqa: F401 (pickles of earlier releases name it here)

__all__ = ["MXTrainingConfig", "NVFP4TrainingConfig"]


@picklable
class _TrainingSummary(Summary):
    def __repr__(self) -> str:
        count = len({name.rpartition(".")[0] for name in self.quantized})
        headline = f"Switched {count} layer{'' if count == 1 else 's'} to MX training; the weights stay dense"
        return "\n".join([headline, *super().__repr__().splitlines()[1:]])


@convert.register(TrainingConfig)
def _convert(config: TrainingConfig, model: nn.Module, filter_fn: FilterFn | None) -> Summary:
    chosen = plan(model, filter_fn, config.forward)
    places = [place for target in chosen.targets for place in (target, *target.tied)]
    unsupported = {place.fqn: reason for place in places if (reason := _why_unsupported(place.module, config))}
    for place in places:
        if place.fqn not in unsupported:
            layers.switch(place.module, place.name, place.axis, config)
        elif layers.is_rounded(place.module):  # An earlier call set `forward`.
            layers.switch_back(place.module)
    places = [place for place in places if place.fqn not in unsupported]
    if config.forward is not None:
        siblings.link(chosen.targets, config.forward)
    _listeners.announce(model)

    size, bits = model_bytes(model), bits_per_weight([place.weight for place in places])
    summary = _TrainingSummary(tuple(place.fqn for place in places), chosen.skipped | unsupported, size, size, bits)
    if not places:
        warnings.warn(f"quantize_ found no layer to train in MX.\n{summary}", stacklevel=4)
    return summary


@register_quantize_module_handler(MXTrainingConfig)
@register_quantize_module_handler(NVFP4TrainingConfig)
def _transform(module: nn.Module, config: TrainingConfig, *, parameter_name: str = "weight") -> nn.Module:
    """What torchao's `quantize_` calls for each module or parameter that it picks."""
    if config.forward is not None:
        raise ValueError(
            "quantization-aware training needs mxquant.quantize_. torchao's quantize_ shows it one layer at a time, so "
            "a weight that another module reads would train without being rounded"
        )
    axes = weight_axes(module)
    if parameter_name not in ("weight", *axes):
        raise ValueError(f"{type(config).__name__} applies to a layer's weight, not to {parameter_name!r}")
    if reason := _why_unsupported(module, config) if axes else f"{type(module).__name__} has no weight to quantize":
        raise ValueError(f"{type(config).__name__} cannot apply to this module: {reason}")
    for name in [parameter_name] if parameter_name in axes else axes:
        check_dense(name, weight := getattr(module, name))
        if not isinstance(weight, MXTensor):
            layers.switch(module, name, axes[name], config)
    return module


def _why_unsupported(module: nn.Module, config: TrainingConfig) -> str | None:
    """Why the config cannot apply to this module. `forward=` can round any weight; the rest needs a linear layer."""
    if config.forward is not None:
        return None
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads the weight without calling the layer"
    if (kind := layers.linear_class(type(module))) is None:
        is_mx = isinstance(config, MXTrainingConfig)
        instead = "covered only by forward=; their gradients stay dense" if is_mx else "not covered by this recipe"
        if isinstance(module, CONVOLUTIONS):
            return f"convolutions are {instead}"
        if hasattr(module, "weight"):
            return f"training covers Linear and Conv1D, not {type(module).__name__}"
        return f"experts are {instead}"
    forward = inspect.unwrap(module.forward)  # as accelerate's hooks wrap it
    if getattr(forward, "__func__", forward) is not kind.forward:
        return f"{type(module).__name__} has a forward of its own"
    return None
