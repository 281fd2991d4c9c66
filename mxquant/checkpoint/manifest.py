"""mxquant's file format, as docs/checkpoints.md specifies it: a state dict as plain tensors and one JSON manifest.

Files outlive releases. What version 1 means never changes; anything that an older reader would misread needs a new
version, and the code that reads the old ones stays.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mxquant.checkpoint.records import errors_in, field, parse_json
from mxquant.checkpoint.stored import DTYPES, MANIFEST_KEY, Stored, take
from mxquant.formats import DENSE_DTYPES, Packed, check_choice, parse_format
from mxquant.tensor import MXTensor, tie_key, wrap

KEY = MANIFEST_KEY
VERSION = 1

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DENSE_DTYPES}


def check_version(record: Any) -> None:
    """Raise ValueError unless this release reads the record's `version`."""
    version = field(record, "version", int)
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than this release reads ({VERSION}); upgrade mxquant")
    if version < 1:
        raise ValueError(f"there is no format version {version}")


def why_unsavable(tensor: Tensor) -> str | None:
    """Why a file cannot hold `tensor`, if it cannot."""
    if type(tensor) not in (Tensor, nn.Parameter, MXTensor):
        return f"it is a {type(tensor).__module__}.{type(tensor).__name__}, neither a plain tensor nor our MXTensor"
    if tensor.is_meta:
        return "it is on the meta device and has no values"
    if tensor.layout != torch.strided or tensor.dtype not in DTYPES.values():
        return f"safetensors cannot store {tensor.dtype} with layout {tensor.layout}"
    return None


def without_ties(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict with each tied tensor once, and a map from each dropped name to the name that was kept."""
    first: dict[object, str] = {}
    for name, tensor in state.items():
        if reason := why_unsavable(tensor):
            raise TypeError(f"cannot save {name}: {reason}")
    names = {name: first.setdefault(tie_key(tensor), name) for name, tensor in state.items()}
    ties = {name: source for name, source in names.items() if name != source}
    return {name: state[name] for name in first.values()}, ties


def writable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as safetensors wants them: contiguous, and each in a storage of its own."""
    result, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        whole = tensor.nbytes == tensor.untyped_storage().nbytes()
        result[name] = tensor if whole and storage not in seen else tensor.clone()
        seen.add(storage)
    return result


def flatten(state: Mapping[str, Tensor], **sections: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a file. `sections` go into the manifest as they are."""
    unique, ties = without_ties(state)
    tensors, records = {}, {}
    for name, tensor in unique.items():
        if not isinstance(tensor, MXTensor):
            tensors[name] = tensor
            continue
        qdata, scale, tensor_scale, format, length = tensor.packed
        # With one dimension more than the weight, the payload fits no dense model, so other loaders raise.
        tensors[name] = qdata.unflatten(-1, (format.blocks(length), format.block_bytes))
        parts = {f"{name}.scale": scale}
        if tensor_scale is not None:
            parts[f"{name}.tensor_scale"] = tensor_scale if format.rowwise else tensor_scale.reshape(())
        if taken := parts.keys() & state.keys():
            raise ValueError(f"cannot save {name}: the state dict already uses {taken.pop()}, the name of its scales")
        tensors.update(parts)
        records[name] = {
            "format": format.spec,
            "shape": list(tensor.shape),
            "axis": tensor.axis,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "activations": tensor.activations and tensor.activations.spec,
        }
    manifest = {"version": VERSION, "packed": records, "ties": ties, **sections}
    return writable(tensors), {KEY: json.dumps(manifest, sort_keys=True, separators=(",", ":"))}


def _join_parts(tensors: dict[str, Stored], name: str, record: Any) -> Stored:
    format = parse_format(field(record, "format", str))
    spec = field(record, "activations", str, None)
    activations = None if spec is None else parse_format(spec)
    check_choice("dtype", field(record, "dtype", str), _DTYPES)
    dtype, shape, axis = _DTYPES[record["dtype"]], field(record, "shape", list), field(record, "axis", int)
    if format.interleaved:
        raise ValueError(f"{format.spec} is a wire format, not one for weights")
    if activations and (activations.block_size, activations.hadamard) != (format.block_size, format.hadamard):
        raise ValueError(f"activations in {spec} do not line up with weights in {format.spec}")
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape) or not 0 <= axis < len(shape):
        raise ValueError(f"shape {shape!r:.80} with axis {axis} is impossible")

    rows, length = shape[:axis] + shape[axis + 1 :], shape[axis]
    qdata = take(tensors, name, [torch.uint8], (*rows, format.blocks(length), format.block_bytes))
    scale = take(tensors, f"{name}.scale", [format.scale_storage], (*rows, format.widths(length)[1]))
    tensor_scale = None
    if format.scale_type == "e4m3":
        tensor_scale = take(tensors, f"{name}.tensor_scale", [torch.float32], format.tensor_scale_shape(rows))

    def read() -> Tensor:
        factor = None if tensor_scale is None else tensor_scale.read()
        return wrap(Packed(qdata.read().flatten(-2), scale.read(), factor, format, length), dtype, axis, activations)

    return Stored(qdata.file, tuple(shape), dtype, read, format)


def unflatten(tensors: dict[str, Stored], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Join the parts of each packed tensor in `tensors`, and return the manifest with its sections checked."""
    if KEY not in metadata:
        raise ValueError(f"its metadata has no {KEY!r} entry, so mxquant did not write it")
    with errors_in("in the metadata"):
        manifest = parse_json(metadata[KEY])
        check_version(manifest)
        for section, kind in {"packed": dict, "ties": dict, "extra_state": dict, "transient": list}.items():
            manifest[section] = field(manifest, section, kind, kind())
    for name, record in manifest["packed"].items():
        with errors_in(f"packed tensor {name}"):
            tensors[name] = _join_parts(tensors, name, record)
    for name, source in manifest["ties"].items():
        if name in tensors:
            raise ValueError(f"{name} is both stored and tied")
        if not isinstance(source, str) or source not in tensors:
            raise ValueError(f"{name} is tied to {source!r:.80}, which is not stored")
    if not all(isinstance(name, str) for name in manifest["transient"]):
        raise ValueError("'transient' must be a list of names")
    return manifest
