"""Finding the checkpoint of a model that `hf.load` did not load: one from `from_pretrained`, or from a pickle."""

import contextlib
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from transformers.conversion_mapping import get_model_conversion_mapping

from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.source import Source, attach, identities, remember, source_of, unused_names
from mxquant.hf.formats import open_checkpoint
from mxquant.tensor import MXTensor

_VARIANT = re.compile(r"(?:pytorch_)?model\.(\w+)(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)")


def record_source(model: Any, name: str, checkpoint_files: list[str], options: dict[str, Any] | None) -> None:
    """Note which files `from_pretrained` is reading. They are opened only if `find_source` is called."""
    files = [Path(file).parent.resolve() / Path(file).name for file in checkpoint_files]
    commit = next((folder.name for folder in files[0].parents if folder.parent.name == "snapshots"), None)
    options = {**(options or {}), "revision": commit, "force_download": False}
    attach(model, Source(Location(files[0] if files[0].suffix == ".gguf" else name, **options), identities(files)))


def find_source(model: Any) -> Source | None:
    """The model's source, whose checkpoint is opened now if it was not before."""
    source = source_of(model)
    if source is not None and (source.is_opened or identities(source.files) != source.files):
        return source  # If the files have changed, the folder now holds another model.
    if source is None:
        checkpoint = _find_by_name(model)
    else:
        variant = _VARIANT.fullmatch(next(iter(source.files)).name)
        checkpoint = _open(model, source.location, variant and variant[1])
    if checkpoint is not None:
        remember(model, checkpoint, trust_remote_code=False)
    return source_of(model)


def _open(model: Any, location: Location, variant: str | None = None) -> Checkpoint | None:
    """None for a folder that is gone or that mxquant cannot read. A failed download raises."""
    with contextlib.suppress(ValueError, FileNotFoundError, NotADirectoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about loading, which is done.
        checkpoint = open_checkpoint(location, variant)
        checkpoint.arrange(checkpoint.tensors, model, get_model_conversion_mapping(model))
        return checkpoint
    return None


def _find_by_name(model: Any) -> Checkpoint | None:
    """The checkpoint on this machine that `name_or_path` leads to. That may also be a mere label."""
    if not (name := model.name_or_path or model.config.name_or_path):
        return None
    if (location := Location(name)).is_local:
        return _open(model, location)
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    found = [checkpoint for folder in sorted(snapshots.glob("*")) if (checkpoint := _open(model, Location(folder)))]
    matching = found if len(found) < 2 else [checkpoint for checkpoint in found if _has_weights_of(model, checkpoint)]
    if len(matching) == 1:
        return matching[0]
    if any(unused_names(model, checkpoint) for checkpoint in found):
        raise ValueError(
            f"the cache has {len(found)} revisions of {name}, with tensors that the model did not load, and mxquant "
            f"cannot tell which one it came from. Set model.name_or_path to that revision's folder in {snapshots}"
        )
    return None


def _has_weights_of(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether each weight that is still dense equals the stored one of its name."""
    pairs = [(weight, checkpoint.tensors.get(name)) for name, weight in model.named_parameters()]
    dense = [(weight, stored) for weight, stored in pairs if stored and not isinstance(weight, MXTensor)]
    return all(weight.is_meta or torch.equal(weight, stored.read().to(weight)) for weight, stored in dense)
