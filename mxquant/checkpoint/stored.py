"""Opening safetensors files without reading their tensors yet, and writing them. Every error names the file."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mxquant.formats import Format

MANIFEST_KEY = "mxquant"  # in the metadata
MANIFEST_TENSOR = "mxquant.manifest"  # the same text as a tensor, where every shard would repeat the metadata

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class Stored:
    """A tensor that is still on disk. If it has a `format`, `read` gives an MXTensor.

    It also has the methods of a safetensors slice that transformers uses, so it can be a value of a `state_dict=`.
    """

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    format: Format | None = None

    def __getitem__(self, index: Any) -> Tensor:
        return self.read() if index is ... else self.read()[index]

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


def _unreadable(file: Path, error: Exception) -> ValueError:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return ValueError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
    size = file.stat().st_size
    return ValueError(f"{file} ({size} bytes) is truncated, damaged or not a safetensors file: {error}")


def open_safetensors(
    files: Iterable[str | os.PathLike[str]], index: Mapping[str, Path | None] = {}
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and metadata of a file, or of a checkpoint's shards. `index` picks the file for a repeated name."""

    def read(file: Path, handle: Any, name: str) -> Tensor:
        try:
            return handle.get_tensor(name)
        except SafetensorError as error:
            raise _unreadable(file, error) from None

    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for file in map(Path, files):
        file.open("rb").close()  # Python's errors name the file; safetensors' do not.
        try:
            # With mmap, each page that was read would stay resident, and the model would depend on the file.
            handle = safe_open(file, "pt", backend="pread")
        except SafetensorError as error:
            raise _unreadable(file, error) from None
        for key, value in (handle.metadata() or {}).items():
            if metadata.setdefault(key, value) != value and key.startswith("mxquant"):
                raise ValueError(f"{file} and the shards before it come from different checkpoints")
        for name in handle.keys():  # noqa: SIM118
            if name in tensors and name not in index:
                raise ValueError(f"{file}: {name} is in {tensors[name].file.name} too")
            if name in tensors and index[name] != file:
                continue
            header = handle.get_slice(name)
            if header.get_dtype() not in DTYPES:
                raise ValueError(f"{file}: {name} has dtype {header.get_dtype()}, which is not supported")
            reader = functools.partial(read, file, handle, name)
            tensors[name] = Stored(file, tuple(header.get_shape()), DTYPES[header.get_dtype()], reader)
    if (stored := tensors.pop(MANIFEST_TENSOR, None)) is not None:
        metadata[MANIFEST_KEY] = stored.read().flatten().view(torch.uint8).numpy().tobytes().decode(errors="replace")
    return tensors, metadata


def take(tensors: dict[str, Stored], name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Stored:
    """Remove and return a part of a packed tensor, which must have one of `dtypes` and one of `shapes`."""
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    part = tensors.pop(name)
    if part.dtype not in dtypes or part.shape not in map(tuple, shapes):
        raise ValueError(f"{name} is {part.dtype} {list(part.shape)}, but should be {dtypes[0]} {list(shapes[0])}")
    return part


def shard_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """What each shard gets in place of a checkpoint's metadata, so that shards of two checkpoints are told apart."""
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()
    return {"mxquant.digest": digest[:16]}


def write_safetensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str], destination: object) -> None:
    """Write a staged file. An error names its `destination`, which is the path that the user knows."""
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {destination}: {error}") from None
    # safetensors writes metadata in a random order. Sorted, the same model gives the same file.
    with file.open("rb+") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= size:
            stream.seek(8)
            stream.write(text.ljust(size))
