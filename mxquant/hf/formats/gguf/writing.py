"""From a model to the contents of its GGUF file. Every refusal comes before a byte is converted."""

import collections
import copy
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxquant._messages import listing
from mxquant.checkpoint.records import errors_in
from mxquant.formats import Packed
from mxquant.hf.families import Family
from mxquant.hf.folder.source import source_of
from mxquant.hf.formats.gguf import architectures, blocks, container, reading, sampling, settings, vocabulary
from mxquant.hf.formats.gguf.architectures import EMBEDDING, HEAD, LAYER_EMBEDDING, Place
from mxquant.hf.formats.gguf.container import Blob, Metadata
from mxquant.hf.formats.gguf.language_model import LanguageModel
from mxquant.hf.formats.types import Export
from mxquant.tensor import MXTensor

_FILE_TYPES = {
    Type.MXFP4: gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
    Type.NVFP4: gguf.LlamaFileType.MOSTLY_NVFP4,
    Type.Q5_0: gguf.LlamaFileType.MOSTLY_Q5_0,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
_EMBED_TOKENS, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CHUNK_VALUES = 1 << 22
_FP4_TYPES = Type.MXFP4, Type.NVFP4
# These keys describe how one file stores its tensors, so they are not carried to another.
_STORAGE_KEYS = ("split.", "general.alignment", "general.tensor_extra.", "mxquant.")


def stored_bytes(weight: Tensor, name: str | None, model: Any) -> int:
    if name is None:
        place = Place([""], is_weight=weight.dim() > 1, transposed=getattr(weight, "axis", -1) == weight.dim() - 2 >= 0)
        return sum(blob.nbytes for _, blob in _blobs(weight, place))
    text = LanguageModel.of(model)
    if (name := text.own_name(name)) is None:
        return 0
    names = [name]
    if name in (_EMBED_TOKENS, _LM_HEAD) and text.config.tie_word_embeddings:
        names = [_EMBED_TOKENS, _LM_HEAD] if text.family.gguf.needs_head else [_EMBED_TOKENS]
    blobs = _all_blobs(dict.fromkeys(names, weight), text.config, text.family)
    listed = sum(8 + len(name) + 1 for name in _fp4_names(blobs))  # a string and a bool in general.tensor_extra
    return listed + sum(len(container.table_row(name, blob)) + blob.nbytes for name, blob in blobs.items())


def export(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    family, config, _ = text = LanguageModel.of(model)
    other_parts = dict.fromkeys(".".join(name.split(".")[:2]) for name in state if text.own_name(name) is None)
    state = {own: tensor for name, tensor in state.items() if (own := text.own_name(name))}
    keys, rope_factors = settings.to_keys(config, family)
    if config.tie_word_embeddings and _LM_HEAD in state and state[_LM_HEAD].is_meta:  # Meta tensors show no tie.
        state = {name: tensor for name, tensor in state.items() if name != _LM_HEAD}
    _check_state(text, state)
    blobs = _all_blobs({_LM_HEAD: state[_EMBED_TOKENS], **state} if family.gguf.needs_head else state, config, family)
    blobs |= {name: _float32_blob(factors) for name, factors in rope_factors.items()}

    source = source_of(model)
    extras = (source and source.extras) or reading.Extras({}, {})
    blobs |= {name: b for name, b in extras.blobs.items() if architectures.layer_of(name) < config.num_hidden_layers}
    metadata = _metadata(model, config, tokenizer, keys | _storage_keys(model, text, blobs), extras.metadata)
    notes = _notes(
        parts=list(other_parts),
        tensors=[*(source.unused if source else ()), *(name for name in extras.blobs if name not in blobs)],
        keys=[key for key in extras.metadata if key.startswith("tokenizer.") and key not in metadata],
        generation=sampling.without_keys(model.generation_config.to_diff_dict()),
    )
    if keys[key := f"{family.gguf.name}.context_length"] < (length := config.max_position_embeddings):
        notes += (
            f"the file declares a context of {keys[key]} tokens, since llama.cpp uses LongRoPE's long factors for "
            f"every prompt in a larger one; for long prompts, run it with -c {length} --override-kv {key}=int:{length}",
        )

    def write_file(path: Path) -> None:
        if absent := [name for name, tensor in state.items() if tensor.is_meta]:
            raise ValueError(f"the values of {listing(absent)} are offloaded or were never loaded")
        container.write(metadata, blobs, path)

    nbytes = len(container.header(metadata, blobs)) + sum(blob.nbytes for blob in blobs.values())
    return Export({}, {}, None, notes=notes, write_file=write_file, nbytes=nbytes)


def _check_state(text: LanguageModel, state: dict[str, Tensor]) -> None:
    """llama.cpp builds the model from the config, so the tensors must be those that the config describes."""
    with torch.device("meta"):
        wanted = {name: t.shape for name, t in text.model_class(copy.deepcopy(text.config)).state_dict().items()}
    if _LM_HEAD not in state:  # It is tied.
        del wanted[_LM_HEAD]
    if different := wanted.items() ^ {(name, tensor.shape) for name, tensor in state.items()}:
        raise ValueError(f"the model differs from its config in {listing(sorted({name for name, _ in different}))}")


def _all_blobs(state: dict[str, Tensor], config: Any, family: Family) -> dict[str, Blob]:
    places = architectures.places(family, config.per_layer_config[0])
    blobs: dict[str, Blob] = {}
    for name, tensor in state.items():
        with errors_in(name):
            if name not in places:
                raise ValueError(f"llama.cpp's {family.gguf.name} has no such tensor")
            blobs.update(_blobs(tensor, place := places[name]))
            if blobs[place.names[0]].type == Type.NVFP4:
                _check_nvfp4(place, config, family)
    return blobs


def _check_nvfp4(place: Place, config: Any, family: Family) -> None:
    """Older builds, such as 9222, load such a file without an error. No key can make a build check its version."""
    has_bias = getattr(config, "mlp_bias", False) and ".ffn_" in place.names[0]
    if has_bias or any(part in name for name in place.names for part in family.gguf.no_nvfp4):
        raise ValueError(
            "some builds of llama.cpp skip the NVFP4 tensor scale of this weight, or apply it after the bias; use "
            "MXFP4 or MXINT8 there"
        )


def _blobs(tensor: Tensor, place: Place) -> Iterator[tuple[str, Blob]]:
    """The file's tensors for one parameter."""
    if place.is_weight and isinstance(tensor, MXTensor):
        kind, packed = _checked_type(tensor, place), tensor.packed
        is_embedding = place.names[0] in (EMBEDDING, LAYER_EMBEDDING, HEAD)
        if kind == Type.Q8_0 and not blocks.fits_q8_0(packed, is_embedding):
            yield from _blobs(tensor.dequantize(torch.bfloat16), place)  # It holds every MXINT8 and MXFP6 value.
            return

        def encode(rows: Tensor) -> np.ndarray:
            return place.with_inputs_ordered(blocks.encode(packed.rows((..., rows, slice(None))), kind))

        for name, rows in zip(place.names, place.rows(packed.shape[-2]), strict=True):
            yield name, _blob_of_rows(kind, (*packed.shape[:-2], len(rows), packed.length), encode, rows)
            if kind == Type.NVFP4:
                yield architectures.scale_name(name), _float32_blob(_tensor_scales(packed, rows))
        return

    # Routers are small, and llama.cpp's own tools keep them in float32, which holds any packed values.
    dense = tensor.dequantize() if isinstance(tensor, MXTensor) else tensor
    if type(dense) not in (Tensor, torch.nn.Parameter):
        raise ValueError(f"it is a {type(dense).__name__}, which mxquant did not quantize")
    dense = dense.mT if place.transposed else dense if place.unit_dim is None else dense.squeeze(place.unit_dim)
    kind = next((kind for kind, dtype in blocks.DENSE.items() if place.is_weight and dtype == dense.dtype), Type.F32)
    dim = dense.dim() + place.row_dim

    def encode_dense(rows: Tensor) -> np.ndarray:
        x = dense.detach().index_select(dim, rows.to(dense.device)).to("cpu", blocks.DENSE[kind])
        return blocks.encode_dense(place.with_inputs_ordered(place.conversion.to_file(x)), kind)

    for name, rows in zip(place.names, place.rows(dense.shape[dim]), strict=True):
        shape = (*dense.shape[:dim], len(rows), *dense.shape[dim + 1 :])
        whole = Blob(kind, shape, functools.partial(encode_dense, rows))
        yield name, _blob_of_rows(kind, shape, encode_dense, rows) if place.is_weight else whole


def _blob_of_rows(kind: Type, shape: tuple[int, ...], encode: Callable[[Tensor], np.ndarray], rows: Tensor) -> Blob:
    """A weight that is encoded a few rows at a time, since that makes several copies and a table can have gigabytes."""

    def read() -> np.ndarray:
        result, step = (
            np.empty(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8),
            max(1, _CHUNK_VALUES * len(rows) // math.prod(shape)),
        )
        for start in range(0, len(rows), step):
            result[..., start : start + step, :] = encode(rows[start : start + step])
        return result

    return Blob(kind, shape, read)


def _checked_type(weight: MXTensor, place: Place) -> Type:
    kind = blocks.checked_type(weight.packed)
    if weight.axis != weight.dim() - 1 - place.transposed:
        raise ValueError("its blocks do not run along its inputs")
    if weight.activations is not None and weight.activations.elem_dtype != "int8":
        raise ValueError(f"it rounds its inputs to {weight.activations.elem_dtype}, and llama.cpp to int8")
    blocks.check_input_order(kind, weight.packed.length, place.input_order)
    if kind == Type.NVFP4 and place.names[0] in (EMBEDDING, LAYER_EMBEDDING):
        raise ValueError("llama.cpp does not apply an embedding's NVFP4 tensor scale; use MXINT8 or MXFP4 there")
    return kind


def _tensor_scales(packed: Packed, rows: Tensor) -> Tensor:
    """The factor of each expert's matrix, or of the only one."""
    scales = packed.row_tensor_scales().view(-1, packed.shape[-2])[:, rows]
    if not scales.is_meta and (scales != scales[:, :1]).any():
        raise ValueError("its rows have several tensor scales, and llama.cpp has one for each matrix")
    return scales[:, 0].reciprocal() if packed.format.reciprocal else scales[:, 0]


def _float32_blob(x: Tensor) -> Blob:
    return Blob(Type.F32, tuple(x.shape), lambda: blocks.encode_dense(x, Type.F32))


def _fp4_names(blobs: dict[str, Blob]) -> list[str]:
    return [name for name, blob in blobs.items() if blob.type in _FP4_TYPES]


def _storage_keys(model: Any, text: LanguageModel, blobs: dict[str, Blob]) -> Metadata:
    """The keys that follow from the tensors, and our own records."""
    values: collections.Counter[Type] = collections.Counter()
    for blob in blobs.values():
        values[blob.type] += math.prod(blob.shape)
    config = json.loads(text.config.to_json_string())
    for key in "quantization_config", "auto_map", "_name_or_path":
        config.pop(key, None)
    config |= {"architectures": [text.model_class.__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    keys = {
        "general.type": "model",
        "general.file_type": int(_FILE_TYPES[max(_FILE_TYPES, key=values.__getitem__)]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        settings.CONFIG: json.dumps(config | {"tie_word_embeddings": HEAD not in blobs}, sort_keys=True),
        settings.ROPE_CHECKSUM: settings.rope_checksum(blobs),
        settings.GENERATION_CONFIG: model.generation_config.to_json_string(),
    }
    if names := _fp4_names(blobs):  # On some GPUs, llama.cpp would otherwise round these weights' inputs to FP4.
        keys |= {"general.tensor_extra.name": names, "general.tensor_extra.prec_a4": [False] * len(names)}
    return keys


def _metadata(model: Any, config: Any, tokenizer: Any, keys: Metadata, source: Metadata) -> Metadata:
    """`keys`, those of the tokenizer and of sampling, and all others of the GGUF file that the model came from."""
    generation, length = model.generation_config.to_diff_dict(), config.max_position_embeddings
    ends = generation.get("eos_token_id", [])
    ends = [ends] if isinstance(ends, int) else ends
    metadata = keys | vocabulary.to_keys(tokenizer, config.vocab_size, ends, source or None)
    name = source.get("general.name") if source else PurePath(model.name_or_path or "").name or config.model_type
    if name := vocabulary.fitting_name(name, metadata.get("general.name")):
        metadata["general.name"] = name
    for key, value in source.items():
        if not key.startswith((*_STORAGE_KEYS, "tokenizer.")) and not settings.is_rewritten(key, source):
            metadata.setdefault(key, value)
    before = sampling.to_keys(sampling.from_keys(source), length)
    metadata = container.updated(metadata, before, sampling.to_keys(generation, length))
    return metadata | {settings.FINGERPRINT: settings.fingerprint(metadata)}


def _notes(parts: list[str], tensors: list[str], keys: list[str], generation: list[str]) -> tuple[str, ...]:
    """A sentence for each kind of thing that the file cannot carry."""
    losses = {
        "the file holds the language model alone, so the vision tower and any other encoder are left out": parts,
        "GGUF has no place for these tensors of the checkpoint, so they are left out": tensors,
        "the tokenizer is not that of the source file, so these keys are left out": keys,
        "GGUF has no keys for these generation settings, so llama.cpp will not apply them": generation,
    }
    return tuple(f"{what}: {listing(names)}" for what, names in losses.items() if names)
