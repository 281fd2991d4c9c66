"""Notifies transformers, PEFT and `training` when weights change. Support for each is imported when it is needed."""

import importlib
import sys
import warnings
from typing import Any

from torch import nn


def announce(model: nn.Module) -> None:
    """Update the modules in `model` that depend on its weights, after some were swapped or switched to training."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if (models := [m for m in model.modules() if isinstance(m, pretrained)]) and (plugin := _transformers_plugin()):
        for module in models:
            plugin.update_quantizer(module)
    if any(map(_is_from_peft, model.modules())):
        _peft_support().on_change(model)
    if training := _training():  # This comes last, since PEFT's layers are known by their exact classes.
        training.update_enclosing(model)


def watch_peft(packed: type) -> None:
    """Let `hf.adapters` replace new PEFT layers whose weights are of class `packed`, or trained with rounding."""

    def is_ours(module: nn.Module) -> bool:
        is_rounded = (training := _training()) and training.has_rounded(module)
        return is_rounded or any(isinstance(p, packed) for p in module.parameters())

    def on_registration(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
        if child is not None and (_is_from_peft(child) or _is_from_peft(parent)) and is_ours(child):
            return _peft_support().on_registration(parent, name, child)
        return None

    nn.modules.module.register_module_module_registration_hook(on_registration)  # type: ignore[arg-type]


def _training() -> Any:
    """The module `training.layers`, or None if it has not been imported, in which case no layer is in training."""
    return sys.modules.get("mxquant.training.layers")


def _is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _transformers_plugin() -> Any:
    try:
        return importlib.import_module("mxquant.hf.models.plugin")
    except ImportError as error:
        warnings.warn(
            f"mxquant cannot import its support for transformers: {error}. The model runs and mxquant.save can store "
            "it, but save_pretrained will raise an error",
            stacklevel=1,
        )
        return None


def _peft_support() -> Any:
    try:
        return importlib.import_module("mxquant.hf.adapters.layers")
    except ImportError as error:  # PEFT's own layers would take the weights for torchao's, and lose most of a merge.
        raise ImportError(
            f"mxquant cannot import its support for PEFT, which adapters on packed weights need: {error}. "
            "Upgrade peft and transformers, or call mxquant.dequantize_(model) first"
        ) from error
