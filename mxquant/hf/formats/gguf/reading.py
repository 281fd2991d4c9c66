"""From a GGUF file to what a transformers folder would hold: a config, unread tensors and a tokenizer."""

import functools
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxquant._messages import listing
from mxquant.checkpoint.records import any_error_in, errors_in, field, parse_json
from mxquant.checkpoint.stored import Stored
from mxquant.hf.folder.checkpoint import Checkpoint
from mxquant.hf.folder.location import Location
from mxquant.hf.folder.names import conversions_for_own_format
from mxquant.hf.formats.gguf import architectures, blocks, container, rope, sampling, settings, vocabulary
from mxquant.hf.formats.gguf.architectures import EMBEDDING, SUPPORTED, Place
from mxquant.hf.formats.gguf.container import ARCHITECTURE, Blob, Metadata
from mxquant.tensor import wrap

# These tensors serve runtimes that quantize activations or the KV cache. The model has no place for them.
_IGNORED = (".input_scale", ".k_scale", ".v_scale")


class Extras(NamedTuple):
    """What a file holds besides the model's weights, for writing it to another GGUF file."""

    metadata: Metadata
    blobs: dict[str, Blob]


def checkpoint(location: Location) -> Checkpoint:
    """Open the file and check its header."""
    if not (path := Path(location.name)).is_file():
        raise FileNotFoundError(f"there is no file {location.name}; hf_hub_download fetches one from the Hub")
    location.watch(path)
    metadata, blobs = container.read(path)
    with any_error_in(path):
        config, tensors, unused = _model(path, metadata, blobs)
        generation = _own_record(metadata, settings.GENERATION_CONFIG)
        generation = generation or vocabulary.token_ids(metadata) | sampling.from_keys(metadata)
    return Checkpoint(
        location,
        config=config,
        config_file=path,
        generation=generation,
        generation_file=path,
        tensors=tensors,
        file=path,
        arrange=conversions_for_own_format,
        load_tokenizer=any_error_in(path)(lambda _: vocabulary.from_keys(metadata)),
        needs_all_tensors=True,  # llama.cpp would use each of them.
        extras=Extras(metadata, unused),
    )


def _own_record(metadata: Metadata, key: str) -> dict[str, Any] | None:
    """The JSON that mxquant stored under `key`, unless a tool has since changed the keys that llama.cpp reads."""
    if key not in metadata or metadata.get(settings.FINGERPRINT) != settings.fingerprint(metadata):
        return None
    with errors_in(key):
        return parse_json(field(metadata, key, str))


def _model(
    path: Path, metadata: Metadata, blobs: dict[str, Blob]
) -> tuple[dict[str, Any], dict[str, Stored], dict[str, Blob]]:
    """The contents of config.json, the tensors under the model's own names, and those that do not change its output."""
    own, family = _own_record(metadata, settings.CONFIG), SUPPORTED[settings.model_type(metadata)]
    if EMBEDDING not in blobs:
        raise ValueError(f"it has no {EMBEDDING}")
    factors = {name: _values(blobs[name]).float() for name in rope.TENSORS if name in blobs}
    config = settings.from_keys(metadata, blobs, blobs[EMBEDDING].shape[0], factors)
    unused = {name: blob for name, blob in blobs.items() if _is_unused(name, config, metadata)}
    left = {name: blob for name, blob in blobs.items() if name not in unused and name not in factors}
    dtype = _dtype(left.values(), own or {})
    # A tool may have changed the head or the RoPE factors, and left the keys alone.
    if own and metadata.get(settings.ROPE_CHECKSUM) in (None, settings.rope_checksum(blobs)):
        record = own | {"tie_word_embeddings": config["tie_word_embeddings"]}
    else:
        record = config | vocabulary.token_ids(metadata) | {"dtype": str(dtype).removeprefix("torch.")}
    sizes = SimpleNamespace(**config | record | {"num_hidden_layers": config["num_hidden_layers"]})
    places = {name: _as_stored(place, left) for name, place in architectures.places(family, sizes).items()}
    tensors = {name: _take(path, left, place, dtype) for name, place in places.items() if left.keys() & place.names}
    if left:
        raise ValueError(f"transformers' {family.prefix} has no place for {listing(left)}")
    _check_types(blobs, tensors)
    return record, tensors, unused


def _is_unused(name: str, config: dict[str, Any], metadata: Metadata) -> bool:
    """Also true in a block for multi-token prediction, and for the keys and values of a layer that reuses others."""
    layer, layers = architectures.layer_of(name), config["num_hidden_layers"]
    if layers <= layer < metadata[f"{metadata[ARCHITECTURE]}.block_count"]:
        return True
    reuses = layers - config.get("num_kv_shared_layers", 0) <= layer < layers
    return name.endswith(_IGNORED) or (reuses and bool(re.search(r"\.attn_(k|v|k_norm)\.", name)))


def _as_stored(place: Place, blobs: dict[str, Blob]) -> Place:
    """Other tools may keep transformers' shapes: a gate of one row, and the experts' gate and up rows in one tensor."""
    if place.unit_dim == 0 and place.names[0] in blobs and len(blobs[place.names[0]].shape) == 2:
        return place._replace(unit_dim=None)
    joined = place.names[0].replace(".ffn_gate_exps.", ".ffn_gate_up_exps.")
    return place._replace(names=[joined]) if joined in blobs and not place.reorder else place


def _take(path: Path, left: dict[str, Blob], place: Place, dtype: torch.dtype) -> Stored:
    """Remove one parameter's tensors from `left`, and return the entry that reads them."""
    if missing := [name for name in place.names if name not in left]:
        raise ValueError(f"it has no {listing(missing)}")
    parts = [left.pop(name) for name in place.names]
    if len({(part.type, part.shape) for part in parts}) > 1:
        raise ValueError(f"{listing(place.names)} differ in type or shape, and transformers joins them")
    kind, shape = parts[0].type, list(parts[0].shape)
    if len(shape) < -place.row_dim:
        raise ValueError(f"{listing(place.names)} has shape {shape}, and should be a matrix")
    scales = [left.pop(architectures.scale_name(name), None) for name in place.names if kind == Type.NVFP4]
    shape[place.row_dim] *= len(parts)
    if place.unit_dim is not None:
        shape.insert(place.unit_dim, 1)
    if place.transposed:
        shape[-2:] = reversed(shape[-2:])
    format = blocks.PACKED[kind] if place.is_weight and _is_packed(parts[0]) else None
    if kind in blocks.PACKED:
        blocks.check_input_order(kind, parts[0].shape[-1], place.input_order)
    read = functools.partial(_read, path, place, parts, scales, dtype)
    return Stored(path, tuple(shape), blocks.DENSE.get(kind, dtype), read, format)


def _values(blob: Blob) -> Tensor:
    return blocks.decode_dense(blob.read(), blob.type)


def _dtype(blobs: Iterable[Blob], own: dict[str, Any]) -> torch.dtype:
    """The model's dtype: the one that we recorded, or else a half-precision type if the file uses just one."""
    recorded = [dtype for dtype in blocks.DENSE.values() if str(dtype) == f"torch.{own.get('dtype')}"]
    candidates = recorded or list({blocks.DENSE[blob.type] for blob in blobs if blob.type in (Type.BF16, Type.F16)})
    return candidates[0] if len(candidates) == 1 else torch.float32


def _is_packed(blob: Blob) -> bool:
    """Whether we have a format for this tensor. For Q5_0 and Q8_0, the scales of its first row decide."""
    if blob.type in (Type.Q5_0, Type.Q8_0):
        return blocks.decode(blob.read(first_row=True), blob.type) is not None
    return blob.type in blocks.PACKED


def _check_types(blobs: dict[str, Blob], tensors: dict[str, Stored]) -> None:
    """Other quantized types are decoded only beside packed ones, as in llama.cpp's own files of gpt-oss."""
    others = {blob.type.name for blob in blobs.values() if blob.type not in blocks.DENSE and not _is_packed(blob)}
    names = ", ".join(sorted(others))
    if others and not any(stored.format for stored in tensors.values()):
        raise ValueError(f"it is quantized as {names}, with no MX or NVFP4 tensors; use from_pretrained(gguf_file=...)")
    if others:
        warnings.warn(f"mxquant has no format for the file's {names} tensors, so they are made dense", stacklevel=2)


def _joined(place: Place, parts: list[np.ndarray]) -> np.ndarray:
    """The parts' rows, each at its index in the parameter."""
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts, -2)
    return rows.take(torch.cat(place.rows(rows.shape[-2])).argsort().numpy(), -2) if place.reorder else rows


def _tensor_scales(place: Place, parts: list[Blob], scales: list[Blob | None]) -> Tensor:
    """The NVFP4 tensor scale of each row."""
    *experts, count, _ = parts[0].shape
    values = [torch.ones(experts) if scale is None else _values(scale).float().view(experts) for scale in scales]
    columns = [value[..., None, None].expand(*experts, count, 1).contiguous().numpy() for value in values]
    return torch.from_numpy(_joined(place, columns))


def _read(path: Path, place: Place, parts: list[Blob], scales: list[Blob | None], dtype: torch.dtype) -> Tensor:
    kind = parts[0].type
    with errors_in(path), any_error_in(listing(place.names)):
        if not place.is_weight:
            x = torch.cat([_values(part).float() for part in parts], place.row_dim)
            x = x.index_select(place.row_dim, torch.cat(place.rows(x.shape[place.row_dim])).argsort())
            x = place.conversion.from_file(x)
            return x if place.unit_dim is None else x.unsqueeze(place.unit_dim)
        rows = _joined(place, [part.read() for part in parts])
        if kind in blocks.PACKED and (packed := blocks.decode(place.with_inputs_ordered(rows, True), kind)) is not None:
            if kind == Type.NVFP4:
                packed = packed._replace(tensor_scale=_tensor_scales(place, parts, scales)).as_rowwise().as_tensorwise()
            return wrap(packed, dtype, -2 if place.transposed else -1)
        x = place.with_inputs_ordered(blocks.decode_dense(rows, kind), inverse=True)
        return x.mT.contiguous() if place.transposed else x
