"""The GGUF file: a header with metadata and a table of tensors, and then the tensors' bytes."""

import math
import os
import re
import struct
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from mxquant.checkpoint.records import errors_in
from mxquant.hf.formats.gguf import MAGIC

# Values of the usual types are Python's: uint32, float32, bool, strings, and lists of int32, float32, bool or strings.
# Any other value is a numpy scalar or array, so that it is written again with the type that it had.
Metadata = dict[str, Any]

ARCHITECTURE = "general.architecture"
_LONGEST_ARRAY = 1 << 24  # Vocabularies have up to a million entries.
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
_DTYPES = {kind: np.dtype(scalar) for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_USUAL = {int: np.uint32, float: np.float32, bool: np.bool_}
_USUAL_IN_LISTS = _USUAL | {int: np.int32}


class Blob(NamedTuple):
    """A tensor of a GGUF file, whose bytes are not yet read or computed."""

    type: Type
    shape: tuple[int, ...]  # in torch's order
    read: Callable[..., np.ndarray]  # gives uint8 of `byte_shape`; from a file, `first_row=True` gives only that

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)

    @property
    def nbytes(self) -> int:
        """The size of its data, with the padding after it."""
        return gguf.GGUFWriter.ggml_pad(math.prod(self.byte_shape), _ALIGNMENT)


def updated(metadata: Metadata, before: Metadata, after: Metadata) -> Metadata:
    """A file's metadata, with one group of settings replaced only if it has changed since the file was read.

    `before` and `after` are the keys that we would write for the group as it was read and as it is now. The file's own
    keys may express the same settings in another way, or more of them.
    """
    return metadata if before == after else {key: value for key, value in metadata.items() if key not in before} | after


def write(metadata: Metadata, blobs: dict[str, Blob], path: Path) -> None:
    """Write the file, with one tensor's bytes in memory at a time."""
    with path.open("wb") as stream:
        stream.write(header(metadata, blobs))
        for blob in blobs.values():
            stream.write(bytes(-stream.write(np.ascontiguousarray(blob.read()).data) % _ALIGNMENT))


def header(metadata: Metadata, blobs: dict[str, Blob]) -> bytes:
    """The bytes before the first tensor. gguf.GGUFWriter can neither give their size nor write an empty array."""
    parts, offset = [MAGIC, struct.pack("<IQQ", gguf.GGUF_VERSION, len(blobs), len(metadata))], 0
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    for name, blob in blobs.items():
        parts.append(table_row(name, blob, offset))
        offset += blob.nbytes
    data = b"".join(parts)
    return data + bytes(-len(data) % _ALIGNMENT)


def table_row(name: str, blob: Blob, offset: int = 0) -> bytes:
    rank = len(blob.shape)
    return _string(name) + struct.pack(f"<I{rank}QIQ", rank, *reversed(blob.shape), blob.type, offset)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    """A value's type, and then the value."""
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        start = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value))
        return start + b"".join(map(_string, value))
    dtype = _USUAL_IN_LISTS[type(value[0])] if isinstance(value, list) else _USUAL.get(type(value))
    array = np.asarray(value, dtype)
    if array.ndim:
        return struct.pack("<IIQ", GGUFValueType.ARRAY, _KINDS[array.dtype], len(array)) + array.tobytes()
    return struct.pack("<I", _KINDS[array.dtype]) + array.tobytes()


def read(path: Path) -> tuple[Metadata, dict[str, Blob]]:
    """The metadata and tensors of a file, or of the files that llama-gguf-split has cut it into."""
    metadata, blobs = _File(path).parse()
    if not isinstance(count := metadata.get("split.count"), int | np.integer) or count <= 1:
        return metadata, blobs
    if not (match := re.fullmatch(rf"(.*)-\d{{5}}(-of-{count:05}\.gguf)", path.name)):
        raise ValueError(f"{path} is one of {count} parts, but is not named like NAME-00001-of-{count:05}.gguf")
    parts = [_File(path.with_name(f"{match[1]}-{index + 1:05}{match[2]}")).parse() for index in range(count)]
    return parts[0][0], {name: blob for _, part in parts for name, blob in part.items()}


class _File:
    """An open file. gguf.GGUFReader takes seconds over a vocabulary, and loops without end on a damaged count."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, path.open("rb")
        weakref.finalize(self, self.stream.close)
        self.size = os.fstat(self.stream.fileno()).st_size

    def parse(self) -> tuple[Metadata, dict[str, Blob]]:
        with errors_in(self.path):
            start = self.stream.read(len(MAGIC))
            if start + self.stream.peek(19)[:19] == b"version https://git-lfs":
                raise ValueError("it is a Git LFS pointer, not the model; run `git lfs pull`")
            if start != MAGIC:
                raise ValueError("it is not a GGUF file")
            version, tensors, keys = self._unpack("IQQ")
            if version not in (2, 3):
                raise ValueError(f"it is {'big-endian' if version >> 24 else f'version {version}'}, which is not read")
            metadata = _by_name((self._string(), self._value(*self._unpack("I"))) for _ in range(keys))
            table = _by_name((self._string(), self._table_row()) for _ in range(tensors))
            alignment = metadata.get("general.alignment", _ALIGNMENT)
            if type(alignment) is not int or alignment < 1:
                raise ValueError(f"general.alignment cannot be {alignment!r:.60}")
            return metadata, self._blobs(table, gguf.GGUFWriter.ggml_pad(self.stream.tell(), alignment))

    def _check_end(self, end: int) -> None:
        if end > self.size:
            raise ValueError(f"it is truncated or damaged: it has {self.size} bytes, and its header needs {end}")

    def _bytes(self, count: int) -> bytes:
        if count > 1 << 16:  # Smaller counts are checked after the read, which is faster.
            self._check_end(self.stream.tell() + count)
        if len(data := self.stream.read(count)) < count:
            raise ValueError(f"it is truncated or damaged: its {self.size} bytes end inside its header")
        return data

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="surrogateescape")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.ARRAY:
            values = self._values(*self._unpack("IQ"))
            is_usual = isinstance(values, np.ndarray) and values.size and values.dtype in _USUAL_IN_LISTS.values()
            return values.tolist() if is_usual else values
        (value,) = self._values(kind, 1)
        return value.item() if type(value) in _USUAL.values() else value

    def _values(self, kind: Any, count: int) -> Any:
        if count > _LONGEST_ARRAY:
            raise ValueError(f"it is damaged: its header has an array of {count} values")
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _DTYPES:
            raise ValueError(f"it is damaged: its header has a value of type {kind}")
        return np.frombuffer(self._bytes(count * _DTYPES[kind].itemsize), _DTYPES[kind])

    def _table_row(self) -> tuple[int, int, tuple[int, ...]]:
        """A tensor's offset, type and shape."""
        (rank,) = self._unpack("I")
        if not 1 <= rank <= 4:
            raise ValueError(f"it is damaged: it has a tensor of {rank} dimensions")
        *sizes, kind, offset = self._unpack(f"{rank}QIQ")
        return offset, kind, tuple(reversed(sizes))

    def _blobs(self, table: dict[str, tuple[int, int, tuple[int, ...]]], start: int) -> dict[str, Blob]:
        blobs, end = {}, 0
        for name, (offset, kind, shape) in sorted(table.items(), key=lambda item: item[1]):
            if kind not in gguf.GGML_QUANT_SIZES:
                raise ValueError(f"{name} has type {kind}, which the installed gguf package does not know")
            if offset < end or 0 in shape:
                raise ValueError(f"it is damaged: {name} is empty or overlaps another tensor")
            with errors_in(name):
                byte_shape = gguf.quant_shape_to_byte_shape(shape, Type(kind))
            blobs[name] = Blob(Type(kind), shape, self._reader(start + offset, byte_shape))
            end = offset + math.prod(byte_shape)
            self._check_end(start + end)
        return blobs

    def _reader(self, offset: int, shape: tuple[int, ...]) -> Callable[..., np.ndarray]:
        # A mapping would keep every page that was ever read in the process.
        def read(first_row: bool = False) -> np.ndarray:
            data = np.empty(shape[-1:] if first_row else shape, np.uint8)
            self.stream.seek(offset)
            if self.stream.readinto(data.data) < data.size:
                raise ValueError(f"{self.path} was truncated while it was being read")
            return data

        return read


def _by_name(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for name, value in pairs:
        if name in result:
            raise ValueError(f"it is damaged: its header has {name!r:.80} twice")
        result[name] = value
    return result
