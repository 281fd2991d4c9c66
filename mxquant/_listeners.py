"""Tells transformers and PEFT of packed weights. Their support in `hf` is imported only once a model needs it."""

import pkgutil
import sys
import warnings
from typing import Any

from torch import nn

_SUPPORT = {"transformers": "mxquant.hf.models.plugin", "peft": "mxquant.hf.adapters.layers"}


def announce(model: nn.Module) -> None:
    """Update the transformers models and PEFT layers in `model`, after some of its weights were swapped."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if (models := [m for m in model.modules() if isinstance(m, pretrained)]) and (plugin := _support("transformers")):
        for module in models:
            plugin.update_quantizer(module)
    if any(map(_is_from_peft, model.modules())) and (adapters := _support("peft")):
        adapters.on_change(model)


def watch_peft(packed: type) -> None:
    """From now on, let `hf.adapters` see, and replace, each module with `packed` parameters that PEFT wraps."""

    def on_registration(parent: nn.Module, name: str, child: Any) -> nn.Module | None:
        by_peft = child is not None and (_is_from_peft(child) or _is_from_peft(parent))
        if by_peft and any(isinstance(p, packed) for p in child.parameters()) and (adapters := _support("peft")):
            return adapters.on_registration(parent, name, child)
        return None

    nn.modules.module.register_module_module_registration_hook(on_registration)  # type: ignore[arg-type]


def _is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _support(library: str) -> Any:
    try:
        return pkgutil.resolve_name(_SUPPORT[library])
    except ImportError as error:
        warnings.warn(
            f"mxquant cannot import its support for {library}: {error}. The model runs and "
            "mxquant.save can store it, but save_pretrained and merging adapters may fail or lose accuracy",
            stacklevel=1,
        )
        return None
