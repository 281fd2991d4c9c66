"""The plugin that transformers calls while it loads and saves a model."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxquant._pickling import picklable
from mxquant._torchao import AOBaseConfig, FqnToConfig, register_quantize_module_handler
from mxquant.checkpoint import manifest
from mxquant.checkpoint.records import errors_in
from mxquant.checkpoint.stored import MANIFEST_TENSOR, Stored, open_safetensors, shard_metadata
from mxquant.config import Float8Config, WeightConfig
from mxquant.formats import DENSE_DTYPES, Format, check_choice
from mxquant.hf.folder.limits import check_parameters
from mxquant.hf.folder.names import conversions_for_own_format, destinations, own_state
from mxquant.hf.formats import own
from mxquant.hf.models.disk import DiskOffload
from mxquant.hf.models.packing import Packer
from mxquant.hf.models.sharding import check_shardable, local_part
from mxquant.quantize import Summary, dequantize_
from mxquant.quantize.recipes import ConfigOrRecipe
from mxquant.quantize.swapping import has_packed_weights
from mxquant.tensor import MXTensor
from mxquant.tensor.labels import update_labels

METHOD = "mxquant"
# prepare_model_for_kbit_training has a fixed list of methods. For any other, it makes the model float32 and leaves
# activation checkpointing off. An MXTensor is a torchao tensor, and PEFT treats it as one everywhere else.
_METHOD_FOR_PEFT = "torchao"


def _recipe_method(recipe: FqnToConfig) -> str:
    if not any(isinstance(config, WeightConfig | str | torch.dtype) for config in recipe.fqn_to_config.values()):
        raise AttributeError("quant_method")
    return METHOD


# transformers finds a quantizer by this attribute of its quantization_config. Other libraries' recipes still lack it.
FqnToConfig.quant_method = property(_recipe_method)


class _KeepDense(AOBaseConfig):
    """A config with which torchao's `quantize_` changes nothing."""


register_quantize_module_handler(_KeepDense)(lambda module, config: module)


@picklable
@register_quantization_config(METHOD)
class MXQuantizationConfig(QuantizationConfigMixin):
    """What config.json says of a folder in our format. Each weight's format is in the files' metadata."""

    requantize: WeightConfig | None = None  # set only in old pickles, whose PEFT layers call `_requantize` to merge

    def __init__(self) -> None:
        self.quant_method = METHOD

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> "MXQuantizationConfig":
        with errors_in("quantization_config"):
            manifest.check_version(config_dict)
        return cls()

    def to_dict(self) -> dict[str, Any]:
        return dict(own.QUANTIZATION_CONFIG)

    @property
    def get_apply_tensor_subclass(self) -> Callable[[], AOBaseConfig | None]:
        """PEFT wants this before it wraps a torchao tensor. The layers of `hf.adapters` never call the result."""
        return self._requantize

    def _requantize(self) -> AOBaseConfig | None:
        # Rounding to the nearest float8 would erase small updates, so those layers stay dense after a merge.
        return _KeepDense() if isinstance(self.requantize, Float8Config) else self.requantize


@dataclass
class LoadPlan:
    """What `hf.load` passes as a quantization_config, along with a state dict whose weights are already joined."""

    tensors: dict[str, Stored]  # that state dict
    inspect: Callable[[Any, list[Any]], list[Any]]  # sees the empty model and its conversions, and returns those to use
    make_packer: Callable[[Any], Packer] | None  # takes the empty model
    quant_method: str = METHOD


class _MapWeights(ConversionOps):
    """Applies `change(name, tensor)` to each weight. transformers deep-copies this, so pass no bound method."""

    def __init__(self, change: Callable[[str, Tensor], Tensor]) -> None:
        self.change = change

    def convert(self, input_dict: dict[str, Any], full_layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        if len(tensors) == 1:  # Its key may be a pattern.
            tensors = {full_layer_name: tensors.popitem()[1]}
        return {name: self.change(name, tensor) for name, tensor in tensors.items()}


@picklable
@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Serves `hf.load`, `from_pretrained(quantization_config=MXConfig())`, and `from_pretrained` on our folders."""

    is_trainable = is_compileable = True
    is_qat_trainable = True  # Without adapters, Trainer would otherwise refuse the model even for `evaluate`.

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(MXQuantizationConfig(), **kwargs)
        self.request = None if self.pre_quantized else quantization_config  # kept only until the weights are loaded
        if not isinstance(self.request, LoadPlan | ConfigOrRecipe | None):
            raise TypeError(f"quantization_config must be an MXConfig, a Float8Config or a recipe: {self.request!r}")
        self.stored: dict[str, Stored] = {}
        self.formats: dict[str, Format] = {}  # of the weights that will be packed
        self.packer: Packer | None = None
        self.disk: DiskOffload | None = None
        self.conversions: list[Any] | None = None
        self.summary: Summary | None = None

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        # transformers calls this a second time, once it has worked out a device_map such as "auto".
        self.disk = DiskOffload(device_map) if isinstance(device_map, dict) and "disk" in device_map.values() else None

    def update_attn_implementation(self, config: Any) -> Any:
        # transformers serializes the config after this hook, so the caller's object is replaced by ours here.
        config.quantization_config = self.quantization_config
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if isinstance(self.request, LoadPlan):
            return  # `update_weight_conversions` plans, once the model has been checked.
        if checkpoint_files:
            with errors_in(f"config.json of {model.name_or_path}"):  # A byte holds at most two values.
                check_parameters(model, 2 * sum(map(os.path.getsize, checkpoint_files)))
        self._plan(model, None if self.request is None else Packer(model, self.request, None))
        if self.pre_quantized and checkpoint_files:
            self.stored, metadata = open_safetensors(checkpoint_files)
            with errors_in(checkpoint_files[0]):
                manifest.unflatten(self.stored, metadata)

    def _plan(self, model: Any, packer: Packer | None) -> None:
        self.packer, targets = packer, packer.expected if packer else {}
        self.formats = {name: target.config.weight_format for name, target in targets.items()}
        check_shardable(model, targets.values(), self.pre_quantized)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if isinstance(self.request, LoadPlan):
            conversions = self.request.inspect(model, weight_conversions)
            self._plan(model, self.request.make_packer(model) if self.request.make_packer else None)
            formats = {name: stored.format for name, stored in self.request.tensors.items() if stored.format}
            for name, (target, _) in destinations(formats, model, conversions).items():
                self.formats[target] = formats[name]
            return conversions
        return self._conversions_that_join(model, weight_conversions) if self.stored else weight_conversions

    def _conversions_that_join(self, model: Any, usual: list[Any]) -> list[Any]:
        """For `from_pretrained` on our folder: conversions that replace each weight's codes by the packed weight."""
        conversions = conversions_for_own_format(self.stored, model, usual)
        packed, state = {}, model.state_dict(keep_vars=True)
        formats = {name: stored.format for name, stored in self.stored.items() if stored.format}
        for name, (target, converter) in destinations(formats, model, conversions).items():
            stored = self.stored[name]
            if converter is not None:  # It would be given the packed bytes as if they were values.
                raise ValueError(f"{stored.file}: transformers converts {name} into {target}; use mxquant.hf.load")
            if target in state:
                check_choice(f"the packed weight {target}'s dtype", state[target].dtype, DENSE_DTYPES)
            packed[target], self.formats[target] = stored, formats[name]

        in_float32 = model._get_dtype_plan(model.dtype)  # The empty model has one dtype throughout.

        def join(name: str, tensor: Tensor) -> Tensor:
            if name not in packed:
                return tensor
            kept = (dtype for pattern, dtype in in_float32.items() if re.search(pattern.replace("*", ".*"), name))
            weight = packed[name].read().to(tensor.device, next(kept, model.get_parameter_or_buffer(name).dtype))
            return self.disk.storable(name, weight) if self.disk else weight

        leaves = sorted({name.rpartition(".")[2] for name in packed})
        scales = {MANIFEST_TENSOR, *(rf"{leaf}\.(tensor_)?scale$" for leaf in leaves)}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *scales}
        return [*conversions, *(WeightConverter(leaf, leaf, [_MapWeights(join)]) for leaf in leaves)]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        format = self.formats.get(param_name)
        return param.element_size() if format is None else (format.block_bytes + 1) / format.block_size

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        if self.disk is not None and self.disk.is_offloaded(param_name):
            return param_name in self.formats
        return self.packer is not None and param_name in self.packer.expected

    def get_quantize_ops(self) -> _MapWeights:
        def pack(name: str, tensor: Tensor) -> Tensor:
            if self.disk is not None and self.disk.is_offloaded(name):  # If it is dense, `finish` packs it.
                return self.disk.storable(name, tensor)
            return self.packer.pack(name, tensor) if self.packer else tensor

        return _MapWeights(pack)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.disk is not None:
            self.disk.finish(model, self.packer)
        self.summary = self.packer.finish() if self.packer else None
        for weight in model.parameters():
            if isinstance(local_part(weight), MXTensor):
                weight.requires_grad_(False)
        update_labels(model)
        model.quantization_method = _METHOD_FOR_PEFT
        used = [c for c in model._weight_conversions if not isinstance(getattr(c, "operations", [0])[0], _MapWeights)]
        self.conversions = model._weight_conversions = used or None  # None stands for the architecture's usual ones.
        self.request, self.stored, self.packer, self.disk = None, {}, None, None
        return model

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        model._weight_conversions = self.conversions
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_(model)
        # save_pretrained leaves the config's dtype, which is the default here, as a string.
        return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype or model.dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if has_loaded_adapter(model):
            return None, {}
        check_no_adapters(model)
        # Set only now, because a model that was quantized in place may share its config with a dense one.
        model.config.quantization_config = self.quantization_config
        model._weight_conversions = []  # No conversion can be applied to the parts of a packed weight.
        tensors, metadata = manifest.flatten(own_state(model))
        # transformers writes the metadata into every shard, so the manifest is stored as a tensor instead.
        text = torch.frombuffer(bytearray(metadata[manifest.KEY].encode()), dtype=torch.uint8)
        return {MANIFEST_TENSOR: text, **tensors}, shard_metadata(metadata)

    def is_serializable(self) -> bool:
        return True


def has_loaded_adapter(model: Any) -> bool:
    """Whether transformers itself added an adapter to the model. It then loads and saves the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


def check_no_adapters(model: nn.Module) -> None:
    """Raise if PEFT has wrapped layers, whose names no plain model could load."""
    if isinstance(model, nn.Module) and any(name.split(".")[-1] == "base_layer" for name, _ in model.named_modules()):
        raise TypeError(
            "this model has PEFT adapters; save them with the PEFT model's save_pretrained(), "
            "or fold them in with its merge_and_unload() first"
        )


def update_quantizer(model: Any) -> None:
    """Give a packed model our quantizer, which `save_pretrained` and PEFT look for, and take it from a dense one."""
    quantizer, packed = getattr(model, "hf_quantizer", None), has_packed_weights(model)
    method = quantizer and quantizer.quantization_config.quant_method
    # TorchAoConfig(MXConfig()) leaves torchao's quantizer, which cannot save our tensors.
    is_unused = method == "torchao" and all(type(p) in (Tensor, nn.Parameter, MXTensor) for p in model.parameters())
    if (quantizer is None and packed) or is_unused:
        quantizer = model.hf_quantizer = Quantizer(MXQuantizationConfig())
        quantizer.conversions = getattr(model, "_weight_conversions", None)
    if isinstance(quantizer, Quantizer):
        model.quantization_method = _METHOD_FOR_PEFT
        if not packed:
            quantizer.remove_quantization_config(model)
