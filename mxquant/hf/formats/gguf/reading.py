"""From a GGUF file to what a transformers folder would hold: a config, unread tensors and a tokenizer."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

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
from mxquant.hf.formats.gguf import architectures, blocks, container, settings, vocabulary
from mxquant.hf.formats.gguf.architectures import ARCHITECTURES, EMBEDDING, Place
from mxquant.hf.formats.gguf.container import Blob
from mxquant.tensor import wrap

# These serve runtimes that quantize activations or the cache.
_IGNORED = (".input_scale", ".k_scale", ".v_scale")


class GgufFile:
    """An opened file, whose header has been checked."""

    def __init__(self, location: Location) -> None:
        self.location, self.path = location, Path(location.name)
        if not self.path.is_file():
            raise FileNotFoundError(f"there is no file {location.name}; hf_hub_download fetches one from the Hub")
        location.watch(self.path)
        self.metadata, self._blobs = container.read(self.path)

    def checkpoint(self) -> Checkpoint:
        config, tensors = self._model()
        return Checkpoint(
            self.location,
            config=config,
            config_file=self.path,
            generation=self._record(settings.GENERATION_CONFIG),
            generation_file=self.path,
            tensors=tensors,
            file=self.path,
            arrange=conversions_for_own_format,
            load_tokenizer=self._tokenizer,
            needs_all_tensors=True,  # llama.cpp would use each of them.
        )

    def _tokenizer(self, trust_remote_code: bool) -> Any:
        with any_error_in(self.path):
            return vocabulary.from_keys(self.metadata)

    def _record(self, key: str) -> dict[str, Any] | None:
        """One of our own records, unless a tool has since changed the keys that llama.cpp reads."""
        if key not in self.metadata or self.metadata.get(settings.FINGERPRINT) != settings.fingerprint(self.metadata):
            return None
        with errors_in(self.path), errors_in(key):
            return parse_json(field(self.metadata, key, str))

    def _model(self) -> tuple[dict[str, Any], dict[str, Stored]]:
        """The contents of config.json, and the tensors under the model's own names."""
        own = self._record(settings.CONFIG)
        with any_error_in(self.path):
            architecture = ARCHITECTURES[settings.model_type(self.metadata)]
            left = {name: blob for name, blob in self._blobs.items() if not name.endswith(_IGNORED)}
            if EMBEDDING not in left:
                raise ValueError(f"it has no {EMBEDDING}")
            factors = left.pop(settings.ROPE_FACTORS, None)
            config = settings.from_keys(self.metadata, left, left[EMBEDDING].shape[0], factors and _values(factors))
            if (layers := config["num_hidden_layers"]) > len(left):
                raise ValueError(f"it declares {layers} layers, and has only {len(left)} tensors")
            dtype = _dtype(left.values(), own or {})
            places = architectures.places(architecture, layers, config["head_dim"])
            tensors = {
                name: self._stored(left, place, dtype) for name, place in places.items() if left.keys() & place.parts
            }
            if left:
                raise ValueError(f"transformers' {architecture.family.prefix} has no place for {listing(left)}")
            _check_types(self._blobs, tensors)
        config |= vocabulary.token_ids(self.metadata) | {"dtype": str(dtype).removeprefix("torch.")}
        return own or config, tensors

    def _stored(self, left: dict[str, Blob], place: Place, dtype: torch.dtype) -> Stored:
        """Take one parameter's tensors out of `left`."""
        if missing := [name for name in place.parts if name not in left]:
            raise ValueError(f"it has no {listing(missing)}")
        parts = [left.pop(name) for name in place.parts]
        if len({(part.type, part.shape) for part in parts}) > 1:
            raise ValueError(f"{listing(place.parts)} differ in type or shape, and transformers joins them")
        kind, shape = parts[0].type, list(parts[0].shape)
        if place.is_weight and len(shape) < 2:
            raise ValueError(f"{listing(place.parts)} has shape {shape}, and should be a matrix")
        scales = [left.pop(architectures.scale_name(name), None) for name in place.parts if kind == Type.NVFP4]
        shape[-2 if place.is_weight else -1] *= len(parts)
        if place.transposed:
            shape[-2:] = reversed(shape[-2:])
        packed = place.is_weight and _is_packed(parts[0])
        read = functools.partial(_read, self.path, place, parts, scales, dtype)
        dtype = blocks.DENSE.get(kind, dtype)
        return Stored(
            self.path, (1,) * place.single_row + tuple(shape), dtype, read, blocks.PACKED[kind] if packed else None
        )


def _values(blob: Blob) -> Tensor:
    return blocks.decode_dense(blob.read(), blob.type)


def _dtype(blobs: Iterable[Blob], own: dict[str, Any]) -> torch.dtype:
    """The model's dtype: the one that we recorded, or that of the file's half-precision tensors."""
    types = {blob.type for blob in blobs}
    recorded = [dtype for dtype in blocks.DENSE.values() if str(dtype) == f"torch.{own.get('dtype')}"]
    return [*recorded, *(blocks.DENSE[kind] for kind in (Type.BF16, Type.F16) if kind in types), torch.float32][0]


def _is_packed(blob: Blob) -> bool:
    """Whether we have a format for this tensor. For Q8_0, its first row has to tell."""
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
    if None in place.parts.values():
        return parts[0]
    *experts, count, width = parts[0].shape
    result = np.empty((*experts, count * len(parts), width), parts[0].dtype)
    for part, rows in zip(parts, filter(None, place.parts.values()), strict=True):
        result[..., rows(count * len(parts)).numpy(), :] = part
    return result


def _tensor_scales(place: Place, parts: list[Blob], scales: list[Blob | None]) -> Tensor:
    """The NVFP4 tensor scale of each row."""
    *experts, count, _ = parts[0].shape
    values = [torch.ones(experts) if scale is None else _values(scale).float().view(experts) for scale in scales]
    columns = [value[..., None, None].expand(*experts, count, 1).contiguous().numpy() for value in values]
    return torch.from_numpy(_joined(place, columns))


def _read(path: Path, place: Place, parts: list[Blob], scales: list[Blob | None], dtype: torch.dtype) -> Tensor:
    kind = parts[0].type
    with errors_in(path), any_error_in(listing(place.parts)):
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
