"""Training with MX gradients, and quantization-aware training. `layers` switches the modules."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn

from mxquant import _listeners
from mxquant._layers import weight_axes
from mxquant._messages import type_name
from mxquant._pickling import picklable
from mxquant._torchao import AOBaseConfig, register_quantize_module_handler
from mxquant.config import MXConfig
from mxquant.formats import Format, block_format, check_dense
from mxquant.quantize import FilterFn, Summary, model_bytes, plan
from mxquant.quantize.summary import bits_per_weight
from mxquant.quantize.swapping import convert
from mxquant.tensor import MXTensor
from mxquant.training import layers
from mxquant.training.layers import _new_layer  # noqa: F401 (pickles of earlier releases name it here)

__all__ = ["MXTrainingConfig"]


@picklable
@dataclass(frozen=True, kw_only=True)
class MXTrainingConfig(AOBaseConfig):
    """Linear layers keep their dense weights, and compute both backward products from operands in MX blocks of 32.

    The default is the MXFP4 recipe of Tseng, Yu and Park (2025), whose gradients are unbiased. The noise comes from
    torch's default generator, as dropout's does.

    Args:
        elem_dtype: the operands' element type, by name or as the matching torch dtype.
        stochastic_casting: round each value up or down at random. False rounds to nearest, which is biased.
        hadamard: first rotate both operands by one Hadamard matrix with random signs, which spreads outliers.
        forward: run the forward pass as the model would after `quantize_` with this config, with a straight-through
            gradient. That covers every weight that it would pack, however the model uses it. None leaves the
            forward pass as it is.

    Raises:
        ValueError: `elem_dtype` is not supported, or a flag is not a bool.
        TypeError: `forward` is neither None nor an `MXConfig`.
    """

    elem_dtype: str | torch.dtype = "fp4_e2m1"
    stochastic_casting: bool = True
    hadamard: bool = True
    forward: MXConfig | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "elem_dtype", self._format.elem_dtype)
        if self.forward is not None and not isinstance(self.forward, MXConfig):
            raise TypeError(f"forward must be None or an MXConfig, such as MXConfig(), not {type_name(self.forward)}")

    @property
    def _format(self) -> Format:
        # rceil never clips, which would shrink the gradient under either rounding.
        return block_format(
            self.elem_dtype, scale_rounding="rceil", stochastic_casting=self.stochastic_casting, hadamard=self.hadamard
        )


@picklable
class _TrainingSummary(Summary):
    def __repr__(self) -> str:
        count = len({name.rpartition(".")[0] for name in self.quantized})
        headline = f"Switched {count} layer{'' if count == 1 else 's'} to MX training; the weights stay dense"
        return "\n".join([headline, *super().__repr__().splitlines()[1:]])


@convert.register(MXTrainingConfig)
def _convert(config: MXTrainingConfig, model: nn.Module, filter_fn: FilterFn | None) -> Summary:
    chosen = plan(model, filter_fn, config.forward)
    places = [place for target in chosen.targets for place in (target, *target.tied)]
    missed = {place.fqn: reason for place in places if (reason := layers.obstacle(place.module, config))}
    for place in places:
        if place.fqn not in missed:
            layers.switch(place.module, place.name, place.axis, config)
        elif layers.is_rounded(place.module):  # An earlier call set `forward`.
            layers.switch_back(place.module)
    places = [place for place in places if place.fqn not in missed]
    if config.forward is not None:
        layers.link_siblings(chosen.targets, config.forward)
    _listeners.announce(model)

    size, bits = model_bytes(model), bits_per_weight([place.weight for place in places])
    summary = _TrainingSummary(tuple(place.fqn for place in places), chosen.skipped | missed, size, size, bits)
    if not places:
        warnings.warn(f"quantize_ found no layer to train in MX.\n{summary}", stacklevel=4)
    return summary


@register_quantize_module_handler(MXTrainingConfig)
def _transform(module: nn.Module, config: MXTrainingConfig, *, parameter_name: str = "weight") -> nn.Module:
    """What torchao's `quantize_` calls for each module or parameter that it picks."""
    if config.forward is not None:
        raise ValueError(
            "quantization-aware training needs mxquant.quantize_. torchao's quantize_ shows it one layer at a time, so "
            "a weight that another module reads would train without being rounded"
        )
    axes = weight_axes(module)
    if parameter_name not in ("weight", *axes):
        raise ValueError(f"MXTrainingConfig applies to a layer's weight, not to {parameter_name!r}")
    if reason := layers.obstacle(module, config) if axes else f"{type(module).__name__} has no weight to quantize":
        raise ValueError(f"MXTrainingConfig cannot apply to this module: {reason}")
    for name in [parameter_name] if parameter_name in axes else axes:
        check_dense(name, weight := getattr(module, name))
        if not isinstance(weight, MXTensor):
            layers.switch(module, name, axes[name], config)
    return module
