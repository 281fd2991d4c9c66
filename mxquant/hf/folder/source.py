"""The checkpoint that a model came from, and its tensors that transformers does not load, such as `mtp.*` drafters."""

import functools
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from mxquant.checkpoint import manifest
from mxquant.checkpoint.records import field
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import destinations

# Buffers that older releases of transformers saved, and that a model computes for itself.
_STALE = re.compile(r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias|(attn|attention)\.bias)$")
_LAYER_COUNT = re.compile(r"(num|n|encoder|decoder)_(\w+_)?layers?|depth")


class Source(NamedTuple):
    location: Location
    # The tensors that the model has no place for. They keep their files open, and so outlast the folder. None if the
    # model has another head or depth than the checkpoint, whose other parts are then not its own.
    unloaded: dict[str, Stored] | None
    load_tokenizer: Callable[[], Any] | None = None


# Kept beside the models, because open files can be neither copied nor pickled.
_SOURCES: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()


def remember(model: Any, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """Note that the model was loaded from this checkpoint."""
    unloaded = _unloaded(model, checkpoint.config, checkpoint.tensors)
    load_tokenizer = functools.partial(checkpoint.load_tokenizer, trust_remote_code)
    _SOURCES[model] = Source(checkpoint.location, unloaded, load_tokenizer)


def source_of(model: Any) -> Source | None:
    """What `hf.load` noted, or else what the model's `name_or_path` leads to on this machine."""
    if model in _SOURCES or not model.name_or_path:
        return _SOURCES.get(model)
    try:
        folder = Location(model.name_or_path, local_files_only=True)
        config, _, quantization, _ = folder.declaration
        _, tensors, metadata = folder.weights(field(config, "transformers_weights", str, None), None)
        if manifest.KEY in metadata:
            manifest.unflatten(tensors, metadata)
        elif quantization:  # Its scales would look like tensors of their own.
            return None
    except (OSError, ValueError):  # The name may be a mere label, or a folder that is gone.
        return None
    return Source(folder, _unloaded(model, config, tensors))


def unloaded_tensors(model: Any) -> dict[str, Tensor]:
    """The tensors of the model's checkpoint that it has no place for, read now."""
    source = source_of(model)
    return {name: stored.read() for name, stored in ((source and source.unloaded) or {}).items()}


def _unloaded(model: Any, config: dict[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Stored] | None:
    architectures = config.get("architectures") or [type(model).__name__]
    if type(model).__name__ not in architectures or not _has_all_layers(model.config, config):
        return None
    names, state = [name for name in tensors if not _STALE.search(name)], model.state_dict(keep_vars=True)
    for conversions in [], getattr(model, "_weight_conversions", None) or [], get_model_conversion_mapping(model):
        names = [name for name, (target, _) in destinations(names, model, conversions).items() if target not in state]
    return {name: tensors[name] for name in names}


def _has_all_layers(config: Any, record: dict[str, Any]) -> bool:
    for key, value in record.items():
        if isinstance(value, dict) and not _has_all_layers(getattr(config, key, None), value):
            return False
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and getattr(config, key, value) != value:
            return False
    return True
