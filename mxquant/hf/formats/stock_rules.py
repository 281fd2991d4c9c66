"""What stock transformers needs of a compressed-tensors checkpoint to read it correctly."""

import contextlib
import copy
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, logging
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import meta_device_safe_creation_ops

from mxquant.formats import same_encoding
from mxquant.hf.folder.names import destinations
from mxquant.tensor import MXTensor

# transformers leaves weights that it cannot find random, and only logs that. This value of `transformers_weights` in
# config.json, which is no file's name, makes it raise an error that quotes the value. Servers do not read that key.
REFUSAL = "none, as transformers would misread this model. Load it with vLLM, SGLang or mxquant.hf.load"


def check_experts(stacks: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Raise ValueError unless transformers can decode the experts' matrices that it joins into these stacks."""
    first = next(iter(stacks.values()), None)
    for name, stack in stacks.items():
        if not isinstance(stack, MXTensor):
            raise ValueError(f"transformers takes all experts for packed, and {name} is dense")
        format = stack.format
        if stack.activations or not (format.row_scaled or (format.element.bits, format.scale_type) == (4, "e8m0")):
            raise ValueError(f"transformers decodes weight-only MXFP4 and FP8 experts only, unlike {name}")
        assert isinstance(first, MXTensor)
        if dtype != torch.bfloat16 or not same_encoding(first.format, format):
            raise ValueError("transformers decodes experts correctly only in a bfloat16 model, and in one format")


class ModelClass(NamedTuple):
    """A class that can open the checkpoint, such as the one that `AutoModel` picks."""

    model: Any  # on the meta device
    names: dict[str, str]  # its name for each packed layer that it loads, by the name in the checkpoint

    def dense_layers(self) -> set[str]:
        linear = {name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        return linear - set(self.names.values())


def model_classes(model: Any, layers: Collection[str]) -> list[ModelClass]:
    """The classes of the model's architecture that load some of these packed layers, which have their stored names."""
    found, experts = [], [layer for layer in layers if ".experts." in layer]
    weights = [f"{layer}.weight" for layer in layers if ".experts." not in layer]
    for empty in _empty_models(model):
        state, prefix = empty.state_dict(keep_vars=True), f"{empty.base_model_prefix}."
        targets = destinations(weights, empty, get_model_conversion_mapping(empty))
        names = {
            name.removesuffix(".weight"): own.removesuffix(".weight")
            for name, (own, _) in targets.items()
            if own in state
        }
        if names or not weights:
            # An expert is no layer of the empty model, so only the base model's prefix is known to change its name.
            own_prefix = prefix if empty.base_model is not empty else ""
            names |= {layer: own_prefix + layer.removeprefix(prefix) for layer in experts}
            found.append(ModelClass(empty, names))
    return found


def _empty_models(model: Any) -> list[Any]:
    """On the meta device, each class beside the model's own that takes its config, or the config of its decoder."""
    configs = {type(config): config for config in (model.config.get_text_config(decoder=True), model.config)}
    own_class: Any = type(model)
    modules = [sys.modules.get(cls.__module__) for cls in own_class.__mro__ if issubclass(cls, PreTrainedModel)]
    members = [own_class, *(member for module in modules if module for member in list(vars(module).values()))]
    classes: Any = dict.fromkeys(cls for cls in members if isinstance(cls, type) and issubclass(cls, PreTrainedModel))
    models, verbosity = [], logging.get_verbosity()
    logging.set_verbosity_error()  # Some classes give advice about the config as they are built.
    try:
        for cls in classes:
            config = model.config if cls is own_class else configs.get(cls.config_class)
            # A class that cannot be built from this config cannot open the checkpoint either.
            with contextlib.suppress(Exception), torch.device("meta"), meta_device_safe_creation_ops():
                models += [] if config is None else [cls(copy.deepcopy(config))]
    finally:
        logging.set_verbosity(verbosity)
    return models


def must_dequantize(
    model: Any, state: dict[str, Tensor], classes: list[ModelClass], groups: list[dict[str, Any]]
) -> bool:
    """Whether the config must ask for weights to be expanded as they load. Raises ValueError if that cannot help.

    By default, a hook expands them at the first forward, always to bfloat16, and until then layers lack `weight`.
    """
    packed = {name.removesuffix(".weight"): tensor for name, tensor in state.items() if isinstance(tensor, MXTensor)}
    dtypes = {weight.dtype for weight in packed.values() if not weight.format.row_scaled}
    narrow = {name for name, weight in packed.items() if weight.format.element.bits < 8}
    can_dequantize = len(groups) == 1 and not groups[0]["input_activations"]
    # sentence-transformers calls `forward` itself, and `generate` calls an encoder alone. Both miss that hook.
    if can_dequantize and (not model.can_generate() or model.config.is_encoder_decoder):
        return True
    if dtypes <= {torch.bfloat16} and (not narrow or all(_initializes_without(each, narrow) for each in classes)):
        return False
    if not can_dequantize:
        raise ValueError(
            f"transformers runs a {type(model).__name__} in {model.dtype} only with one weight-only scheme"
        )
    return True


def _initializes_without(model_class: ModelClass, layers: set[str]) -> bool:
    """Whether the class gets through loading once compressed-tensors has removed these layers' `weight`."""
    names = {own for layer, own in model_class.names.items() if layer in layers}
    for name, module in model_class.model.named_modules():
        vars(module).pop("_is_hf_initialized", None)
        if name in names and isinstance(module, nn.Linear):
            del module.weight
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            model_class.model.initialize_weights()
    except (AttributeError, RuntimeError) as error:  # The second comes from an initializer that reads values.
        return isinstance(error, RuntimeError)
    return True
