"""Three methods of transformers' PreTrainedModel that importing this wraps, since none has a hook for what we need."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from mxquant.hf.models.destination import check_keeps_source
from mxquant.hf.models.origin import record_source
from mxquant.quantize.swapping import has_packed_weights
from mxquant.tensor import MXTensor


def _wraps(name: str, bind: Callable[[Any], Any] = lambda function: function) -> Callable[[Any], None]:
    """Replace a method by the decorated function, which gets the original as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(PreTrainedModel, name)
        original = getattr(original, "mxquant_original", original)  # if this module is imported a second time
        method = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        vars(method)["mxquant_original"] = original
        setattr(PreTrainedModel, name, bind(method))

    return install


@_wraps("_load_pretrained_model", staticmethod)
def _load(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers keeps only the name that it was given: not the revision, the subfolder or the working directory."""
    if load_config.pretrained_model_name_or_path and checkpoint_files and not _has_adapter(model):
        record_source(model, load_config.pretrained_model_name_or_path, checkpoint_files, load_config.download_kwargs)
    return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@_wraps("save_pretrained")
def _save(original: Any, model: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """The quantizer is not told the folder, and so cannot keep packed weights from replacing their dense source."""
    if has_packed_weights(model) and not _has_adapter(model):
        check_keeps_source(model, Path(save_directory))
    return original(model, save_directory, *args, **kwargs)


@_wraps("get_memory_footprint")
def _footprint(original: Any, model: Any, *args: Any, **kwargs: Any) -> int:
    """transformers multiplies by `element_size()`, which for a packed weight is that of its dense dtype."""
    packed = [weight for weight in model.parameters() if isinstance(weight, MXTensor)]
    return original(model, *args, **kwargs) - sum(w.numel() * w.element_size() - w.nbytes for w in packed)


def _has_adapter(model: Any) -> bool:
    """If so, transformers loads and saves the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)
