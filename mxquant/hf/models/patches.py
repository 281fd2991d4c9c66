"""Three methods of transformers' PreTrainedModel that importing this replaces, since none has a hook for our needs."""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from mxquant.hf.models.destination import check_keeps_source
from mxquant.hf.models.origin import record_source
from mxquant.quantize.swapping import has_packed_weights

_stock: Any = PreTrainedModel
_load, _save, _footprint = _stock._load_pretrained_model, _stock.save_pretrained, _stock.get_memory_footprint


@functools.wraps(_load)
def _load_and_record(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers keeps only the name that it was given: not the revision, the subfolder or the working directory."""
    if load_config.pretrained_model_name_or_path and checkpoint_files and not _has_adapter(model):
        record_source(model, load_config.pretrained_model_name_or_path, checkpoint_files, load_config.download_kwargs)
    return _load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@functools.wraps(_save)
def _check_and_save(self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """The quantizer is not told the folder, and so cannot keep packed weights from replacing their dense source."""
    if has_packed_weights(self) and not _has_adapter(self):
        check_keeps_source(self, Path(save_directory))
    return _save(self, save_directory, *args, **kwargs)


@functools.wraps(_footprint)
def _packed_footprint(self: Any, return_buffers: bool = True) -> int:
    """transformers multiplies by `element_size()`, which for a packed weight is that of its dense dtype."""
    if not has_packed_weights(self):
        return _footprint(self, return_buffers)
    return sum(tensor.nbytes for tensor in (*self.parameters(), *(self.buffers() if return_buffers else ())))


def _has_adapter(model: Any) -> bool:
    """If so, transformers loads and saves the adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


_stock._load_pretrained_model = staticmethod(_load_and_record)
_stock.save_pretrained = _check_and_save
_stock.get_memory_footprint = _packed_footprint
