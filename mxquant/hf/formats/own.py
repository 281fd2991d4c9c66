"""A transformers folder in mxquant's own format, which holds any model; and a dense folder."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mxquant.checkpoint import manifest
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import conversions_for_own_format
from mxquant.hf.folder.source import unloaded_tensors
from mxquant.hf.formats import folders
from mxquant.hf.formats.types import Export, Join

QUANTIZATION_CONFIG = {"quant_method": manifest.KEY, "version": manifest.VERSION}


def read(location: Location, variant: str | None) -> Checkpoint:
    """The files' metadata says which weights are packed, so a folder that declares nothing is read in the same way."""
    return folders.read(_reader, location, variant, _arrange)


def _reader(config: dict[str, Any]) -> Join:
    if config:
        manifest.check_version(config)
    return _join


def _join(tensors: dict[str, Stored], metadata: Mapping[str, str]) -> None:
    if manifest.KEY in metadata:
        for name in manifest.unflatten(tensors, metadata)["transient"]:
            tensors.pop(name, None)


def _arrange(tensors: dict[str, Stored], model: Any, conversions: list[Any]) -> list[Any]:
    is_packed = any(stored.format for stored in tensors.values())
    return conversions_for_own_format(tensors, model, conversions) if is_packed else conversions


def write(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    return Export(*manifest.flatten(unloaded_tensors(model) | state), dict(QUANTIZATION_CONFIG))
