"""From a GGUF file to what a transformers folder would hold: a config, unread tensors and a tokenizer."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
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
from mxquant.hf.formats.gguf import architectures, blocks, container, sampling, settings, vocabulary
from mxquant.hf.formats.gguf.architectures import EMBEDDING, SUPPORTED, Place
from mxquant.hf.formats.gguf.container import Blob, Metadata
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
        config, tensors = _model(path, metadata, blobs)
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
        extras=Extras(metadata, {name: blob for name, blob in blobs.items() if name.endswith(_IGNORED)}),
    )


def _own_record(metadata: Metadata, key: str) -> dict[str, Any] | None:
    """The JSON that mxquant stored under `key`, unless a tool has since changed the keys that llama.cpp reads."""
    if key not in metadata or metadata.get(settings.FINGERPRINT) != settings.fingerprint(metadata):
        return None
    with errors_in(key):
        return parse_json(field(metadata, key, str))


def _model(path: Path, metadata: Metadata, blobs: dict[str, Blob]) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The contents of config.json, and the tensors under the model's own names."""
    own, family = _own_record(metadata, settings.CONFIG), SUPPORTED[settings.model_type(metadata)]
    left = {name: blob for name, blob in blobs.items() if not name.endswith(_IGNORED)}
    if EMBEDDING not in left:
        raise ValueError(f"it has no {EMBEDDING}")
    factors = left.pop(settings.ROPE_FACTORS, None)
    config = settings.from_keys(metadata, left, left[EMBEDDING].shape[0], factors and _values(factors))
    if (layers := config["num_hidden_layers"]) > len(left):
        raise ValueError(f"it declares {layers} layers, and has only {len(left)} tensors")
    dtype, places = _dtype(left.values(), own or {}), architectures.places(family, layers, config["head_dim"])
    tensors = {name: _take(path, left, place, dtype) for name, place in places.items() if left.keys() & place.names}
    if left:
        raise ValueError(f"transformers' {family.prefix} has no place for {listing(left)}")
    _check_types(blobs, tensors)
    # A tool may have changed the head or the RoPE factors, and left the keys alone.
    if own and metadata.get(settings.ROPE_CHECKSUM) in (None, settings.rope_checksum(blobs)):
        return own | {"tie_word_embeddings": config["tie_word_embeddings"]}, tensors
    return config | vocabulary.token_ids(metadata) | {"dtype": str(dtype).removeprefix("torch.")}, tensors


def _take(path: Path, left: dict[str, Blob], place: Place, dtype: torch.dtype) -> Stored:
    """Remove one parameter's tensors from `left`, and return the entry that reads them."""
    if missing := [name for name in place.names if name not in left]:
        raise ValueError(f"it has no {listing(missing)}")
    parts = [left.pop(name) for name in place.names]
    if len({(part.type, part.shape) for part in parts}) > 1:
        raise ValueError(f"{listing(place.names)} differ in type or shape, and transformers joins them")
    kind, shape = parts[0].type, [1] * place.single_row + list(parts[0].shape)
    if place.is_weight and len(shape) < 2:
        raise ValueError(f"{listing(place.names)} has shape {shape}, and should be a matrix")
    scales = [left.pop(architectures.scale_name(name), None) for name in place.names if kind == Type.NVFP4]
    shape[-2 if place.is_weight else -1] *= len(parts)
    if place.transposed:
        shape[-2:] = reversed(shape[-2:])
    format = blocks.PACKED[kind] if place.is_weight and _is_packed(parts[0]) else None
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
    """Whether we have a format for this tensor. For Q8_0, the scales of its first row decide."""
    if blob.type == Type.Q8_0:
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
            x = torch.from_numpy(_joined(place, [_values(part).float().unsqueeze(-1).numpy() for part in parts]))
            return x.mT if place.single_row else x.squeeze(-1)
        rows = _joined(place, [part.read() for part in parts])
        if kind in blocks.PACKED and (packed := blocks.decode(rows, kind)) is not None:
            if kind == Type.NVFP4:
                packed = packed._replace(tensor_scale=_tensor_scales(place, parts, scales)).as_rowwise().as_tensorwise()
            return wrap(packed, dtype, -2 if place.transposed else -1)
        x = blocks.decode_dense(rows, kind)
        return x.mT.contiguous() if place.transposed else x
