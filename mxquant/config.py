"""Configs say what weights become. torchao's `quantize_` and `FqnToConfig` take them as ours does."""

import warnings
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mxquant._layers import own_parameters, weight_axes
from mxquant._pickling import picklable
from mxquant._torchao import AOBaseConfig, register_quantize_module_handler
from mxquant.formats import (
    ELEMENTS,
    Format,
    Packed,
    block_format,
    check_choice,
    check_format_name,
    element_name,
    format_title,
    named_scale_type,
)
from mxquant.tensor import MXTensor
from mxquant.tensor.labels import update_labels


class _Config(AOBaseConfig):
    quant_method: ClassVar[str] = "mxquant"  # what transformers reads to find the quantizer

    def __str__(self) -> str:
        """The call that makes this config, without the defaults. A recipe prints its configs in this way."""
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


@picklable
@dataclass(frozen=True, kw_only=True)
class MXConfig(_Config):
    """Weights in blocks that share a scale. The default is MXFP4, weight-only.

    Args:
        elem_dtype: a format's name ("mxfp4", "mxfp6", "mxfp8", "mxint8" or "nvfp4"); or an element type's name, or the
            matching torch dtype. The config keeps the element type, and "nvfp4" also sets `round_scales_to_power_of_2`.
            "q5_0" is llama.cpp's format of that name, which takes 5.5 bits in a GGUF file and 6.25 in memory.
        block_size: 16, 32, 64, 128 or 256; by default 32, or 16 when scales are not powers of two.
        scale_rounding: "floor", "even", "ceil", "rceil", "nearest" or "stochastic"; by default "even", or "rceil"
            with stochastic casting. "search" tries several scales for each block and keeps the one of least squared
            error; it is the only choice that also applies to NVFP4.
        stochastic_casting: round each weight up or down at random, without bias.
        round_scales_to_power_of_2: False gives e4m3 block scales under a float32 tensor scale, which is NVFP4.
        activation_dtype: an element type to which each layer rounds its input, under the weights' kind of scales; or
            the name of a format with such scales. None leaves inputs as they are. With e4m3 scales, `quantize_` takes
            their tensor scale from each input as a whole, and `gptq_` calibrates a fixed one.
        hadamard: store each block rotated by a Hadamard matrix. Of other tools, only vLLM reads such weights.

    Raises:
        ValueError: a field has a value that is not supported.
    """

    elem_dtype: str | torch.dtype = "fp4_e2m1"
    block_size: int | None = None
    scale_rounding: str | None = None
    stochastic_casting: bool = False
    round_scales_to_power_of_2: bool = True
    activation_dtype: str | torch.dtype | None = None
    hadamard: bool = False

    def __post_init__(self) -> None:
        weights = self.weight_format
        object.__setattr__(self, "elem_dtype", "q5_0" if weights.q5_0 else weights.elem_dtype)
        object.__setattr__(self, "round_scales_to_power_of_2", weights.scale_type == "e8m0")
        if named_scale_type(self.activation_dtype) not in (None, weights.scale_type):
            raise ValueError(
                f"activation_dtype={self.activation_dtype!r} does not go with {format_title(weights)} weights, since "
                f"activations get the same kind of scales; name an element type, such as "
                f"{element_name(self.activation_dtype or '')!r}"
            )
        if self.activation_dtype is not None:
            object.__setattr__(self, "activation_dtype", element_name(self.activation_dtype, "activation_dtype"))

    @property
    def weight_format(self) -> Format:
        """The format that weights are cast to, with the defaults filled in."""
        return self._format(self.elem_dtype, self.block_size, self.scale_rounding, self.stochastic_casting)

    @property
    def activation_format(self) -> Format | None:
        """The format that a layer rounds its input to, or None. It has the weights' blocks, and is never random."""
        if self.activation_dtype is None:
            return None
        rule = None if self.scale_rounding in ("stochastic", "search") else self.scale_rounding
        return self._format(self.activation_dtype, self.weight_format.block_size, rule, stochastic=False)

    def _format(
        self, elem_dtype: str | torch.dtype, block_size: int | None, rule: str | None, stochastic: bool
    ) -> Format:
        return block_format(
            elem_dtype,
            block_size,
            rule,
            stochastic_casting=stochastic,
            round_scales_to_power_of_2=self.round_scales_to_power_of_2,
            hadamard=self.hadamard,
            default_rounding="even",
        )


@picklable
@dataclass(frozen=True, kw_only=True)
class Float8Config(_Config):
    """Float8 weights under float32 scales.

    Args:
        elem_dtype: "fp8_e4m3" or "fp8_e5m2", or the matching torch dtype.
        granularity: "row" for a scale for each output feature (and each token), or "tensor" for one in all.
        round_scales_to_power_of_2: move each scale to the next power of two at which nothing clips.
        quantize_activations: each layer rounds its input in the same way.

    Raises:
        ValueError: a field has a value that is not supported.
    """

    elem_dtype: str | torch.dtype = "fp8_e4m3"
    granularity: str = "row"
    round_scales_to_power_of_2: bool = False
    quantize_activations: bool = False

    def __post_init__(self) -> None:
        names = {ELEMENTS[name].torch_dtype: name for name in ("fp8_e4m3", "fp8_e5m2")}
        if isinstance(self.elem_dtype, torch.dtype):
            object.__setattr__(self, "elem_dtype", names.get(self.elem_dtype, self.elem_dtype))
        check_choice("elem_dtype", self.elem_dtype, names.values())
        check_choice("granularity", self.granularity, ("row", "tensor"))
        check_choice("round_scales_to_power_of_2", self.round_scales_to_power_of_2, (False, True))
        check_choice("quantize_activations", self.quantize_activations, (False, True))

    @property
    def weight_format(self) -> Format:
        """The format that weights are cast to."""
        rule = "rceil" if self.round_scales_to_power_of_2 else "nearest"
        return Format(element_name(self.elem_dtype), scale_type=self.granularity, scale_rounding=rule)

    @property
    def activation_format(self) -> Format | None:
        """The format that a layer rounds its input to, or None."""
        return self.weight_format if self.quantize_activations else None


WeightConfig = MXConfig | Float8Config


def as_config(config: Any, argument: str = "config") -> Any:
    """The MXConfig for a format's name or an element type. Anything else is returned as it is."""
    if not isinstance(config, str | torch.dtype):
        return config
    check_format_name(config, argument)  # so that an error names the caller's argument
    return MXConfig(elem_dtype=config)


def quantize_weight(weight: Tensor, config: WeightConfig, axis: int = -1) -> MXTensor:
    """`weight` as `config` describes it, for a product that sums over `axis`."""
    return MXTensor.from_hp(weight, config, axis=axis)


ENLARGED = "packing would enlarge it, since it has too few inputs to fill a block"


def is_enlarged(weight: Tensor, config: WeightConfig, axis: int) -> bool:
    """Whether `quantize_weight` would give more bytes than the weight has, as for a depthwise convolution."""
    if not weight.dim():
        return False
    shape = list(weight.shape)
    length = shape.pop(axis)
    parts = Packed.empty([*shape, length], config.weight_format, torch.device("meta"))[:3]
    return sum(part.nbytes for part in parts if isinstance(part, Tensor)) > weight.numel() * weight.element_size()


def warn_if_enlarged(module: nn.Module, name: str, config: WeightConfig, axis: int) -> bool:
    """`is_enlarged` for torchao's `quantize_`, which has no summary to give the reason in."""
    if enlarged := is_enlarged(weight := getattr(module, name), config, axis):
        warnings.warn(f"{type(module).__name__}.{name} {tuple(weight.shape)} stays dense: {ENLARGED}", stacklevel=2)
    return enlarged


@register_quantize_module_handler(MXConfig)
@register_quantize_module_handler(Float8Config)
def _transform(module: nn.Module, config: WeightConfig, *, parameter_name: str = "weight") -> nn.Module:
    """What torchao's `quantize_` calls for each module or parameter that it picks."""
    if type(plain := vars(module).get(parameter_name)) is Tensor:  # as PEFT leaves a weight that it has merged
        setattr(module, parameter_name, nn.Parameter(plain, requires_grad=False))
    axes = weight_axes(module)
    if parameter_name in own_parameters(module):
        axes = {parameter_name: axes.get(parameter_name, -1)}
    elif not axes or parameter_name != "weight":
        raise ValueError(f"{type(module).__name__} has no parameter {parameter_name!r} to quantize")
    for name, axis in axes.items():
        weight = getattr(module, name)
        if not isinstance(weight, MXTensor) and not warn_if_enlarged(module, name, config, axis):
            setattr(module, name, nn.Parameter(quantize_weight(weight, config, axis), requires_grad=False))
    update_labels(module)
    return module
