"""The checkpoint that a model came from, and its tensors that transformers does not load, such as `mtp.*` drafters."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import destinations

_ATTRIBUTE = "_mxquant_source"
# Buffers that older releases of transformers saved, and that a model computes for itself.
_STALE = re.compile(r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias|(attn|attention)\.bias)$")
_LAYER_COUNT = re.compile(r"(num|n|encoder|decoder)_(\w+_)?layers?|depth")


def identity(file: Path) -> tuple[int, ...] | None:
    """A value that is the same by every path and link to a file, and differs for a later file on the same inode."""
    if not file.is_file():
        return None
    status = file.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def identities(files: Iterable[Path]) -> dict[Path, object]:
    return {file: identity(file) for file in files}


@dataclass(frozen=True, eq=False)
class Source:
    """What saving a model needs to know of its checkpoint. Stored tensors keep their files open, so they outlast it."""

    location: Location
    files: dict[Path, object]  # the weights and config.json, each with its `identity` when the model was loaded
    is_opened: bool = False  # False until `remember` has filled in the fields below
    # False if the model has another head or depth than the checkpoint, whose other parts then do not belong to it.
    is_whole: bool = False
    unused: dict[str, Stored] = field(default_factory=dict)  # the tensors that the model has no place for
    calibration: dict[str, Stored] = field(default_factory=dict)
    extras: Any = None
    config: dict[str, Any] = field(default_factory=dict)
    packed_values: int = 0
    load_tokenizer: Callable[[], Any] | None = None

    def __deepcopy__(self, memo: Any) -> "Source":  # A copy of a model has the same source.
        return self

    def __reduce__(self) -> Any:  # A pickle gets None: open files cannot be pickled, and a token must not be.
        return type(None), ()


def attach(model: Any, source: Source) -> None:
    """Set the source of a model. Its submodels, such as its decoder, can be saved too, and get only the location."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module)[_ATTRIBUTE] = source if module is model else Source(source.location, source.files)


def source_of(model: Any) -> Source | None:
    return vars(model).get(_ATTRIBUTE)


def remember(model: Any, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """Note that the model was loaded from this checkpoint."""
    source = Source(
        checkpoint.location,
        identities(checkpoint.files),
        is_opened=True,
        is_whole=_has_same_class(model, checkpoint.config) and _has_all_layers(model.config, checkpoint.config),
        unused={name: checkpoint.tensors[name] for name in unused_names(model, checkpoint)},
        calibration=checkpoint.calibration,
        extras=checkpoint.extras,
        config=checkpoint.config,
        packed_values=sum(math.prod(stored.shape) for stored in checkpoint.tensors.values() if stored.format),
        load_tokenizer=functools.partial(checkpoint.load_tokenizer, trust_remote_code),
    )
    attach(model, source)


def unloaded_tensors(model: Any) -> dict[str, Tensor]:
    """The tensors of the model's checkpoint that it has no place for, read now."""
    source = source_of(model)
    return {name: stored.read() for name, stored in source.unused.items()} if source and source.is_whole else {}


def unused_names(model: Any, checkpoint: Checkpoint) -> list[str]:
    """The checkpoint's tensors that are no parameter or buffer of the model, which may be on the meta device."""
    names, state = [name for name in checkpoint.tensors if not _STALE.search(name)], model.state_dict(keep_vars=True)
    for conversions in [], getattr(model, "_weight_conversions", None) or [], get_model_conversion_mapping(model):
        names = [name for name, (target, _) in destinations(names, model, conversions).items() if target not in state]
    return names


def _has_same_class(model: Any, config: dict[str, Any]) -> bool:
    """config.json may name a class that only a server has. A generating model then stands in for it."""
    names = [str(name) for name in config.get("architectures") or ()]
    is_foreign = not any(hasattr(transformers, name) for name in names)
    return not names or type(model).__name__ in names or (is_foreign and model.can_generate())


def _has_all_layers(config: Any, record: dict[str, Any]) -> bool:
    for key, value in record.items():
        if isinstance(value, dict) and not _has_all_layers(getattr(config, key, None), value):
            return False
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and getattr(config, key, value) != value:
            return False
    return True
