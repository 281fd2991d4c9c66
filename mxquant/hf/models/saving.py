"""`hf.save`, and the files that it writes."""

import copy
import glob
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from mxquant._messages import format_bytes
from mxquant._pickling import picklable
from mxquant._torch_private import uncompiled
from mxquant.checkpoint import atomic, manifest
from mxquant.checkpoint.stored import shard_metadata, write_safetensors
from mxquant.hf import formats
from mxquant.hf.folder import companions
from mxquant.hf.folder.publish import model_files, publishing
from mxquant.hf.folder.source import Source
from mxquant.hf.formats.types import Export
from mxquant.hf.models import carrying
from mxquant.hf.models.destination import check_keeps_source, check_may_replace
from mxquant.hf.models.origin import find_source
from mxquant.hf.models.plugin import check_no_adapters

_SHARD_BYTES = 5 * 10**9
_MOST_NAMED = 20  # of the files and tensors that a summary prints


@picklable
@dataclass(frozen=True, repr=False)
class SaveSummary:
    """What `hf.save` wrote."""

    path: str
    format: str  # "dense" for a model without packed weights
    nbytes: int
    reason: str | None  # why the default format was not compressed-tensors
    not_copied: tuple[str, ...]  # the files, folders and tensors of the model's checkpoint that were left behind
    runs_in_vllm: bool = False  # as far as its format goes; vLLM must also implement the architecture

    def __repr__(self) -> str:
        more = f" and {len(self.not_copied) - _MOST_NAMED} more" if self.not_copied[_MOST_NAMED:] else ""
        lines = [f"Not copied: {', '.join(self.not_copied[:_MOST_NAMED])}{more}"] if self.not_copied else []
        lines.append(f"Wrote {self.path}: {format_bytes(self.nbytes)} in the {self.format} format")
        if self.format == "mxquant":
            reason = f". It is not compressed-tensors, because {self.reason}" if self.reason else ""
            lines.append(f"Loading it needs mxquant{reason}")
        return "\n".join(lines)


def _write_weights(tensors: dict[str, Tensor], folder: Path, metadata: dict[str, str], needs_index: bool) -> None:
    split = split_torch_state_dict_into_shards(dict(sorted(tensors.items())), max_shard_size=_SHARD_BYTES)
    common = {"format": "pt", **(shard_metadata(metadata) if metadata and split.is_sharded else {})}
    for number, (file, names) in enumerate(sorted(split.filename_to_tensors.items())):
        shard = manifest.writable({name: tensors[name] for name in names})
        write_safetensors(shard, folder / file, common | metadata if number == 0 else common, file)
    if split.is_sharded or needs_index:
        record = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(record, indent=2) + "\n")


def _write_configs(model: Any, export: Export, source: Source | None, folder: Path) -> None:
    if model.can_generate():  # Its save_pretrained would refuse settings that only have no effect, such as a top_p.
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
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
    # save_pretrained would drop or refuse these, such as `transformers_weights`.
    if settings := {**(_dropped_keys(config, source) if source else {}), **export.settings}:
        config.update(settings)
        config.to_json_file(folder / "config.json")


def _dropped_keys(config: Any, source: Source) -> dict[str, Any]:
    """The entries of the checkpoint's config.json that transformers takes out of a config, and other tools may read."""
    keys = {*vars(GenerationConfig()), "attn_implementation", "experts_implementation"}
    dropped = {key: value for key, value in source.config.items() if key in keys and not hasattr(config, key)}
    if source.is_whole and source.config.get("architectures", config.architectures) != config.architectures:
        dropped["architectures"] = source.config["architectures"] or config.architectures
    return dropped


def _other_safetensors(path: Path, stale: set[str]) -> set[str]:
    """Those that will stay in the destination, beside the new weights."""
    return {file.name for file in path.glob("*.safetensors")} - model_files(path) - stale if path.is_dir() else set()


def save(
    model: Any,
    folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    tokenizer: Any = None,
    overwrite: bool | None = None,
    prefix_space: str | None = None,
) -> SaveSummary:
    """Save a transformers model with its weights packed.

    A folder also gets the rest of the model's checkpoint: the tensors that transformers did not load, the tokenizer,
    extra weight files and so on. The summary names whatever is left behind: hidden files, training state, the model in
    other formats, and files over 100 MB, except extra weights of up to half the model's size. A model of another class
    or depth than its checkpoint gets no extra tensors or weights. Shards hold up to 5 GB, and loading a saved folder
    and saving it again gives the same bytes.

    The checkpoint is the one that was read. For a pickled model, or one from `from_pretrained` before `mxquant.hf` was
    imported, it is what `name_or_path` leads to, on disk or in the Hub's cache. A packed checkpoint can be saved over
    itself if `overwrite` is not given and no more of its weights were packed. A folder that holds an adapter is
    refused, since `from_pretrained` would apply it. Savers take turns under a file lock, which holds between machines
    only if the file system supports `flock`.

    Args:
        model: a PreTrainedModel, however it was quantized.
        folder: or for "gguf", a file. An earlier model there is replaced, but only once the new one is written in full.
        format: "compressed-tensors" or "gpt-oss", which transformers loads without mxquant; "gguf", for llama.cpp; or
            "mxquant", which holds any model. By default it is gguf for a name that ends in .gguf, and otherwise
            compressed-tensors if that can express the model, or else mxquant.
        tokenizer: saved in place of the checkpoint's.
        overwrite: by default an earlier model in `folder` is replaced, and no file that you put there. True and False
            save as `mxquant quantize` does with and without `--overwrite`.
        prefix_space: for GGUF, and a SentencePiece tokenizer that adds a space before the text but not after special
            tokens, which llama.cpp cannot do. "always" adds it in both places, and "never" in neither.

    Returns:
        A summary with the format, the size, and the checkpoint's files that were not copied.

    Raises:
        TypeError: `model` is no transformers model, has PEFT adapters, or was quantized by another library; or
            `tokenizer` is no transformers tokenizer.
        ValueError: `format` is unknown or cannot express the model, or `folder` holds the dense weights that the model
            was made from. Nothing has been written.
        OSError: the folder cannot be written, or a download failed. It still holds one whole model, if it did before.

    Warns:
        UserWarning: transformers or the servers will refuse the folder, or config.json asks for another dtype than the
            model's; or a GGUF file has no place for a tensor or a generation setting.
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
    format = formats.for_destination(format, path, prefix_space)
    is_file = formats.is_file(format)

    def check() -> None:
        check_keeps_source(model, path, even_if_packed=overwrite is not None)
        check_may_replace(path, is_file, overwrite)

    check()
    source = find_source(model)
    if source is None:
        carried = carrying.Carried()
    elif is_file:
        carried = carrying.into_file(model, source)
        if tokenizer is None and source.load_tokenizer:
            tokenizer = source.load_tokenizer()
    else:
        carried = carrying.into_folder(model, source, path, overwrite is not None, has_tokenizer=tokenizer is not None)
    if prefix_space is not None:
        tokenizer = formats.gguf.with_prefix_space(tokenizer, prefix_space)
    export = formats.export(model, format, tokenizer)
    for note in export.notes:
        warnings.warn(note, stacklevel=2)

    stale = [*map(glob.escape, carried.stale), *(() if overwrite is None else companions.STALE)]
    if tokenizer is not None:  # transformers would merge an earlier tokenizer's into it.
        stale += carrying.OLD_TOKEN_FILES
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) if is_file else publishing(path, stale, check) as staged:
        if export.write_file:
            export.write_file(staged)
        else:
            carried.write(staged, exact=overwrite is not None)
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
            # Without an index, servers load every safetensors file in the folder.
            needs_index = any(staged.glob("*.safetensors")) or bool(_other_safetensors(path, carried.stale))
            _write_weights(export.tensors, staged, export.metadata, needs_index)
            _write_configs(model, export, source, staged)
        size = sum(file.stat().st_size for file in (staged, *staged.rglob("*")) if file.is_file())
        check()  # Another process may have saved there meanwhile.
    return SaveSummary(str(path), export.format, size, export.reason, tuple(carried.left), export.runs_in_vllm)
