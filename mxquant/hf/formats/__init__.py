"""The table of checkpoint formats. `hf.load`, `hf.save` and the command line's choices all come from it."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from mxquant.accuracy.budget import CANDIDATES, MXFP4, MXFP6, MXFP8, MXINT8, NVFP4, Q5_0
from mxquant.checkpoint import manifest
from mxquant.config import MXConfig
from mxquant.formats import check_choice
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import own_state
from mxquant.hf.folder.source import unloaded_tensors
from mxquant.hf.formats import compressed_models, compressed_tensors, folders, gguf, gpt_oss, mlx, modelopt, own, quark
from mxquant.hf.formats.folders import declares
from mxquant.hf.formats.server_rules import groups_with_one_format
from mxquant.hf.formats.types import Export
from mxquant.quantize import FilterFn
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor

__all__ = ["FORMATS", "WRITERS", "check", "dry_run", "export", "for_destination", "is_file", "open_checkpoint"]


class CheckpointFormat(NamedTuple):
    """A row of the table. Its check is its writer, which `check` runs on the meta device."""

    recognises: Callable[[Location], bool]
    read: Callable[[Location, str | None], Checkpoint]  # also takes `from_pretrained`'s variant
    # Takes the model, its state dict and a tokenizer or None. A ValueError says why the format cannot hold the model.
    write: Callable[[Any, dict[str, Tensor], Any], Export] | None = None
    suffix: str | None = None  # of a format that is one file, which then includes the tokenizer
    filter_fn: FilterFn | None = None  # picks the weights that it packs, if not those of `quantize_`
    layer_configs: tuple[MXConfig, ...] = CANDIDATES  # what a budget may choose from
    head_configs: tuple[MXConfig, ...] = CANDIDATES  # the same for the head and the embedding
    # Groups the names of a model's weights by which must have the same format.
    groups: Callable[[Collection[str], Any], list[list[str]]] = lambda fqns, _: sibling_groups(fqns)
    # The size of a weight's values. Given its name and the model too, it may count the header and any second copy.
    stored_bytes: Callable[..., int] = lambda weight, *_: weight.nbytes


# The first row that recognises a checkpoint reads it. Single files come first, since the others open config.json.
FORMATS = {
    "gguf": CheckpointFormat(
        gguf.recognises,
        gguf.read,
        gguf.write,
        suffix=gguf.SUFFIX,
        layer_configs=(MXFP4, NVFP4, Q5_0, MXINT8),
        head_configs=(MXFP4, Q5_0, MXINT8),
        stored_bytes=gguf.stored_bytes,
    ),
    "compressed-tensors": CheckpointFormat(
        declares(compressed_tensors.METHOD),
        partial(folders.read, compressed_tensors.reader, restore_config=compressed_models.restore_config),
        compressed_models.write,
        layer_configs=(MXFP4, NVFP4, MXFP6, MXFP8),
        head_configs=(),
        groups=groups_with_one_format,
    ),
    "mxquant": CheckpointFormat(declares(manifest.KEY), own.read, own.write),
    "gpt-oss": CheckpointFormat(
        declares(gpt_oss.METHOD),
        partial(folders.read, lambda _: gpt_oss.join),
        gpt_oss.write,
        filter_fn=lambda _, fqn: fqn.endswith(".experts"),
        layer_configs=(MXFP4,),
        head_configs=(),
    ),
    "modelopt": CheckpointFormat(declares(modelopt.METHOD), partial(folders.read, modelopt.reader)),
    "quark": CheckpointFormat(declares(quark.METHOD), partial(folders.read, quark.reader)),
    "mlx": CheckpointFormat(declares(mlx.METHOD), partial(folders.read, mlx.reader)),
    "dense": CheckpointFormat(declares(None), own.read),
}
WRITERS = {name: format.write for name, format in FORMATS.items() if format.write}


def open_checkpoint(location: Location, variant: str | None = None) -> Checkpoint:
    """Open and check a checkpoint of any format, without reading its weights."""
    for format in FORMATS.values():
        if format.recognises(location):
            return format.read(location, variant)
    _, _, quantization, file = location.declaration
    raise ValueError(
        f"{file}: unknown quant_method {quantization['quant_method']!r}; mxquant reads {', '.join(FORMATS)}. "
        "Start from the unquantized model"
    )


def for_destination(format: str | None, path: Path | None, prefix_space: str | None = None) -> str | None:
    """The format that the user named, or else that the suffix of the destination names."""
    check_choice("format", format, (None, *WRITERS))
    if format is None and path is not None and not path.is_dir():
        name = path.name.lower()
        format = next((key for key, row in FORMATS.items() if row.suffix and name.endswith(row.suffix)), None)
    if prefix_space is not None and format != "gguf":
        raise ValueError(f"prefix_space={prefix_space!r} has no effect without format='gguf'; leave it out")
    return format


def is_file(format: str | None) -> bool:
    return format is not None and FORMATS[format].suffix is not None


def export(model: Any, format: str | None, tokenizer: Any = None) -> Export:
    """The model's checkpoint in `format`, not yet written.

    The default is compressed-tensors if stock transformers would read that correctly, and otherwise mxquant.
    """
    state = own_state(model)
    if not any(isinstance(tensor, MXTensor) for tensor in state.values()):
        if format is not None:
            raise ValueError(f"the model has no packed weights to save as {format}; quantize it first")
        state = compressed_models.as_published(model, state)
        for name, tensor in unloaded_tensors(model).items():
            state.setdefault(name, tensor.dequantize() if isinstance(tensor, MXTensor) else tensor)
        return Export(state, {}, None)
    return _write(model, state, format, tokenizer)


def check(meta_model: Any, format: str | None, tokenizer: Any = None) -> int:
    """Raise what `export` would raise for this model once it is loaded, apart from faults in its values.

    Returns the most that the files with the weights would take, in bytes.
    """
    export = dry_run(meta_model, format, tokenizer)
    return export.nbytes or sum(tensor.nbytes + _header_bytes(name, tensor) for name, tensor in export.tensors.items())


def dry_run(meta_model: Any, format: str | None, tokenizer: Any = None) -> Export:
    """`export` for a model on the meta device."""
    tied = dict(meta_model.named_parameters(remove_duplicate=False)).keys() - dict(meta_model.named_parameters()).keys()
    state = {name: tensor for name, tensor in meta_model.state_dict().items() if name not in tied}
    export = Export(unloaded_tensors(meta_model) | state, {}, None, format="mxquant")  # which holds any model
    if format != "mxquant" and any(isinstance(tensor, MXTensor) for tensor in state.values()):
        if format is not None:
            export = _write(meta_model, state, format, tokenizer)
        else:
            with contextlib.suppress(ValueError):
                export = compressed_models.write(meta_model, state, None, by_default=True)
                export = export._replace(format="compressed-tensors")
    return export


def _header_bytes(name: str, tensor: Tensor) -> int:
    """At most what a tensor adds to a safetensors header. A packed one has up to three entries, and metadata."""
    return (4 if isinstance(tensor, MXTensor) else 1) * (len(name) + 125)


def _write(model: Any, state: dict[str, Tensor], format: str | None, tokenizer: Any) -> Export:
    try:
        if format is None:
            return compressed_models.write(model, state, None, by_default=True)._replace(format="compressed-tensors")
        return WRITERS[format](model, state, tokenizer)._replace(format=format)
    except ValueError as error:
        if format == "mxquant":
            raise
        if format is not None:
            raise ValueError(f"{format} cannot express this model: {error}; format='mxquant' can") from None
        return own.write(model, state, None)._replace(format="mxquant", reason=str(error))
