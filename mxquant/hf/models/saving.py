"""`hf.save`, and the files that it writes."""

import copy
import functools
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from mxquant._messages import format_bytes
from mxquant._pickling import picklable
from mxquant._torch_private import uncompiled
from mxquant.checkpoint import atomic, manifest
from mxquant.checkpoint.stored import write_safetensors
from mxquant.hf import formats
from mxquant.hf.folder import companions
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.publish import publishing, recover
from mxquant.hf.folder.source import Source, source_of
from mxquant.hf.formats.types import Export
from mxquant.hf.models.plugin import check_no_adapters

_SHARD_BYTES = 5 * 10**9


@picklable
@dataclass(frozen=True, repr=False)
class SaveSummary:
    """What `hf.save` wrote."""

    path: str
    format: str  # "dense" for a model without packed weights
    nbytes: int
    reason: str | None  # why the default format was not compressed-tensors
    not_copied: tuple[str, ...]  # files and folders of the model's checkpoint that were left behind

    def __repr__(self) -> str:
        lines = [f"Not copied: {', '.join(self.not_copied)}"] if self.not_copied else []
        lines.append(f"Wrote {self.path}: {format_bytes(self.nbytes)} in the {self.format} format")
        if self.format == "mxquant":
            reason = f". It is not compressed-tensors, because {self.reason}" if self.reason else ""
            lines.append(f"Loading it needs mxquant{reason}")
        return "\n".join(lines)


def _write_weights(tensors: dict[str, Tensor], folder: Path, metadata: dict[str, str]) -> None:
    split = split_torch_state_dict_into_shards(dict(sorted(tensors.items())), max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        shard = manifest.writable({name: tensors[name] for name in names})
        write_safetensors(shard, folder / file, {"format": "pt", **metadata}, file)
    if split.is_sharded:
        record = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(record, indent=2) + "\n")


def _write(model: Any, export: Export, folder: Path) -> None:
    """Write the files into an empty folder, config.json last; or the one file, if the format has no folder."""
    if export.write_file:
        return export.write_file(folder)
    _write_weights(export.tensors, folder, export.metadata)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    for part in config, config.get_text_config(decoder=True):
        vars(part).pop("quantization_config", None)
        if export.untie:
            part.tie_word_embeddings = False
    if export.quantization_config is not None:
        config.quantization_config = export.quantization_config
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if export.settings:  # save_pretrained would drop `transformers_weights`.
        config.update(export.settings)
        config.to_json_file(folder / "config.json")


def _check_may_replace(path: Path, is_file: bool, source: Location | None, overwrite: bool | None) -> None:
    recover(path)
    if is_file and path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file, such as {path / 'model.gguf'}")
    if not is_file and path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file; a model needs a folder")
    if overwrite is None or not path.exists():
        return
    if source and os.path.exists(source.name) and path.samefile(source.name):
        raise ValueError(f"{path} is the model itself, whose dense weights would be lost; choose another place")
    if not overwrite and path.is_file():
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")
    if not overwrite and any(not file.match(".mxquant-*") for file in path.iterdir()):
        raise FileExistsError(f"{path} is not empty; choose another folder, or pass overwrite=True")


def check_destination(path: Path, format: str | None, source: Location, overwrite: bool | None) -> None:
    """Raise what `save` would raise for this destination, so that no long work is lost. Nothing is left there."""
    _check_may_replace(path, formats.is_file(format), source, overwrite)
    with atomic.staging(next(parent for parent in (path, *path.resolve().parents) if parent.is_dir())) as scratch:
        if not formats.is_file(format) and not os.path.isfile(source.name):
            companions.copy_all(source, scratch, path)


def _copy_companions(source: Source, staged: Path, path: Path, overwrite: bool | None) -> list[str]:
    """Copy the files beside the source's weights, and return those that are left behind."""
    if os.path.isfile(source.location.name):
        if overwrite is not None and source.load_tokenizer:
            source.load_tokenizer().save_pretrained(staged)
    elif overwrite is not None:
        return companions.copy_all(source.location, staged, path)
    elif source.unloaded is not None:
        companions.copy_pipeline(source.location, staged, path)
    return []


def save(
    model: Any,
    folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    tokenizer: Any = None,
    overwrite: bool | None = None,
) -> SaveSummary:
    """Save a transformers model with its weights packed.

    A folder also gets the tensors of the model's checkpoint that transformers did not load, and its
    sentence-transformers pipeline if it has one.

    Args:
        model: a PreTrainedModel, however it was quantized.
        folder: or for "gguf", a file. An earlier model there is replaced, but only once the new one is written in full.
        format: "compressed-tensors" or "gpt-oss", which transformers loads without mxquant; "gguf", for llama.cpp; or
            "mxquant", which holds any model. By default it is gguf for a name that ends in .gguf, and otherwise
            compressed-tensors if that can express the model, or else mxquant.
        tokenizer: saved along with the model. A GGUF file needs one, and by default gets that of the checkpoint.
        overwrite: by default an earlier model in `folder` is replaced, and its other files stay. True and False save
            as `mxquant quantize` does with and without `--overwrite`.

    Returns:
        A summary with the format, the size, and the checkpoint's files that were not copied.

    Raises:
        TypeError: `model` is no transformers model, has PEFT adapters, or was quantized by another library; or
            `tokenizer` is no transformers tokenizer.
        ValueError: `format` is unknown or cannot express the model. Nothing has been written.
        OSError: the folder cannot be written. It still holds one whole model, if it did before.

    Warns:
        UserWarning: the result is compressed-tensors that either transformers or the servers cannot run correctly.
    """
    model = uncompiled(model)
    check_no_adapters(model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"hf.save takes a transformers model, not {type(model).__name__}; mxquant.save takes any module"
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and quantizer.quantization_config.quant_method not in ("mxquant", "torchao"):
        raise TypeError(f"{type(quantizer).__name__} loaded this model; use save_pretrained, or load it with hf.load")
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, such as AutoTokenizer gives, not {tokenizer!r:.60}"
        )
    path = Path(folder).expanduser()
    format, source = formats.for_destination(format, path), source_of(model)
    is_file = formats.is_file(format)
    if is_file and tokenizer is None and source and source.load_tokenizer:
        tokenizer = source.load_tokenizer()
    export = formats.export(model, format, tokenizer)
    for note in export.notes:
        warnings.warn(note, stacklevel=2)
    check = functools.partial(_check_may_replace, path, is_file, source and source.location, overwrite)
    stale = () if overwrite is None else companions.STALE
    check()
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) if is_file else publishing(path, stale, check) as staged:
        not_copied = _copy_companions(source, staged, path, overwrite) if source and not is_file else []
        if tokenizer is not None and not is_file:
            tokenizer.save_pretrained(staged)
        _write(model, export, staged)
        size = sum(file.stat().st_size for file in (staged, *staged.rglob("*")) if file.is_file())
        check()  # Another process may have saved there meanwhile.
    return SaveSummary(str(path), export.format, size, export.reason, tuple(not_copied))
