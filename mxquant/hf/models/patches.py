"""The four methods of transformers that importing this replaces, since none has a hook for our needs."""

import functools
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers import AutoHfQuantizer

from mxquant.config import as_config
from mxquant.hf.models.destination import check_keeps_source
from mxquant.hf.models.origin import record_source
from mxquant.hf.models.plugin import has_loaded_adapter
from mxquant.quantize.swapping import has_packed_weights

_stock: Any = PreTrainedModel
_load, _save, _footprint = _stock._load_pretrained_model, _stock.save_pretrained, _stock.get_memory_footprint
_find_quantizer = AutoHfQuantizer.from_config


def _find_quantizer_by_name(_: type, quantization_config: Any, **kwargs: Any) -> Any:
    """transformers looks for the config's `quant_method`, which a format's name does not have."""
    return _find_quantizer(as_config(quantization_config, "quantization_config"), **kwargs)


@functools.wraps(_load)
def _load_and_record(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers keeps only the name that it was given: not the revision, the subfolder or the working directory."""
    if load_config.pretrained_model_name_or_path and checkpoint_files and not has_loaded_adapter(model):
        record_source(model, load_config.pretrained_model_name_or_path, checkpoint_files, load_config.download_kwargs)
    return _load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)


@functools.wraps(_save)
def _check_and_save(self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
    """The quantizer is not told the folder, and so cannot keep packed weights from replacing their dense source."""
    if has_packed_weights(self) and not has_loaded_adapter(self):
        check_keeps_source(self, Path(save_directory))
    return _save(self, save_directory, *args, **kwargs)


@functools.wraps(_footprint)
def _packed_footprint(self: Any, return_buffers: bool = True) -> int:
    """transformers multiplies by `element_size()`, which for a packed weight is that of its dense dtype."""
    if not has_packed_weights(self):
        return _footprint(self, return_buffers)
    return sum(tensor.nbytes for tensor in (*self.parameters(), *(self.buffers() if return_buffers else ())))


_stock._load_pretrained_model = staticmethod(_load_and_record)
_stock.save_pretrained = _check_and_save
_stock.get_memory_footprint = _packed_footprint
AutoHfQuantizer.from_config = classmethod(_find_quantizer_by_name)
