"""From a model to the contents of its GGUF file. Every refusal comes before a byte is converted."""

import collections
import copy
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxquant._messages import listing
from mxquant.checkpoint.records import errors_in
from mxquant.formats import Packed
from mxquant.hf.families import Family
from mxquant.hf.folder.source import source_of
from mxquant.hf.formats.gguf import architectures, blocks, container, reading, sampling, settings, vocabulary
from mxquant.hf.formats.gguf.architectures import EMBEDDING, HEAD, SUPPORTED, Place
from mxquant.hf.formats.gguf.container import Blob, Metadata
from mxquant.hf.formats.types import Export
from mxquant.tensor import MXTensor

_FILE_TYPES = {
    Type.MXFP4: gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
    Type.NVFP4: gguf.LlamaFileType.MOSTLY_NVFP4,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
_EMBED_TOKENS, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FP4_TYPES = Type.MXFP4, Type.NVFP4
# These keys describe how one file stores its tensors, so they are not carried to another.
_STORAGE_KEYS = ("split.", "general.alignment", "general.tensor_extra.", "mxquant.")


def stored_bytes(weight: Tensor, name: str | None, model: Any) -> int:
    if name is None:
        place = Place([""], is_weight=weight.dim() > 1, transposed=getattr(weight, "axis", -1) == weight.dim() - 2 >= 0)
        return sum(blob.nbytes for _, blob in _blobs(weight, place))
    family, names = _family(model), [name]
    if name in (_EMBED_TOKENS, _LM_HEAD) and model.config.tie_word_embeddings:
        names = [_EMBED_TOKENS, _LM_HEAD] if family.gguf.needs_head else [_EMBED_TOKENS]
    blobs = _all_blobs(dict.fromkeys(names, weight), model.config, family)
    listed = sum(8 + len(name) + 1 for name in _fp4_names(blobs))  # a string and a bool in general.tensor_extra
    return listed + sum(len(container.table_row(name, blob)) + blob.nbytes for name, blob in blobs.items())


def export(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    config, family = model.config, _family(model)
    keys, rope_factors = settings.to_keys(config, family)
    if config.tie_word_embeddings and _LM_HEAD in state and state[_LM_HEAD].is_meta:  # Meta tensors show no tie.
        state = {name: tensor for name, tensor in state.items() if name != _LM_HEAD}
    _check_state(model, state)
    blobs = _all_blobs({_LM_HEAD: state[_EMBED_TOKENS], **state} if family.gguf.needs_head else state, config, family)
    if rope_factors is not None:
        blobs[settings.ROPE_FACTORS] = _float32_blob(rope_factors)

    source = source_of(model)
    extras = (source and source.extras) or reading.Extras({}, {})
    blobs |= {name: blob for name, blob in extras.blobs.items() if _layer_of(name) < config.num_hidden_layers}
    metadata = _metadata(model, tokenizer, keys | _storage_keys(model, blobs), extras.metadata)
    notes = _notes(model, [key for key in extras.metadata if key.startswith("tokenizer.") and key not in metadata])

    def write_file(path: Path) -> None:
        if absent := [name for name, tensor in state.items() if tensor.is_meta]:
            raise ValueError(f"the values of {listing(absent)} are offloaded or were never loaded")
        container.write(metadata, blobs, path)

    nbytes = len(container.header(metadata, blobs)) + sum(blob.nbytes for blob in blobs.values())
    return Export({}, {}, None, notes=notes, write_file=write_file, nbytes=nbytes)


def _layer_of(name: str) -> int:
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else 0


def _family(model: Any) -> Family:
    family = SUPPORTED.get(model.config.model_type)
    if family is None or type(model) is not getattr(transformers, f"{family.prefix}ForCausalLM"):
        families = ", ".join(family.prefix for family in SUPPORTED.values())
        raise ValueError(f"GGUF is written for causal language models of {families}, not for {type(model).__name__}")
    return family


def _check_state(model: Any, state: dict[str, Tensor]) -> None:
    """llama.cpp builds the model from the config, so the tensors must be those that the config describes."""
    with torch.device("meta"):
        wanted = {name: t.shape for name, t in type(model)(copy.deepcopy(model.config)).state_dict().items()}
    if _LM_HEAD not in state:  # It is tied.
        del wanted[_LM_HEAD]
    if different := wanted.items() ^ {(name, tensor.shape) for name, tensor in state.items()}:
        raise ValueError(f"the model differs from its config in {listing(sorted({name for name, _ in different}))}")


def _all_blobs(state: dict[str, Tensor], config: Any, family: Family) -> dict[str, Blob]:
    places = architectures.places(family, config.num_hidden_layers, settings.head_size(config))
    blobs: dict[str, Blob] = {}
    for name, tensor in state.items():
        with errors_in(name):
            if name not in places:
                raise ValueError(f"llama.cpp's {family.gguf.name} has no such tensor")
            blobs.update(_blobs(tensor, place := places[name]))
            if ".ffn_" in place.names[0] and blobs[place.names[0]].type == Type.NVFP4:
                _check_nvfp4_in_mlp(config, family)
    return blobs


def _check_nvfp4_in_mlp(config: Any, family: Family) -> None:
    """Older builds, such as 9222, load such a file without an error. No key can make a build check its version."""
    if not family.gguf.mlp_takes_nvfp4 or getattr(config, "mlp_bias", False):
        raise ValueError(
            "some builds of llama.cpp skip the NVFP4 tensor scale in this model's MLP or experts, or apply it after "
            "the bias; use MXFP4 or MXINT8 there"
        )


def _blobs(tensor: Tensor, place: Place) -> Iterator[tuple[str, Blob]]:
    """The file's tensors for one parameter."""
    if place.is_weight and isinstance(tensor, MXTensor):
        kind, packed = _checked_type(tensor, place), tensor.packed
        if kind == Type.Q8_0 and not blocks.fits_q8_0(packed, is_embedding=place.names[0] in (EMBEDDING, HEAD)):
            yield from _blobs(tensor.dequantize(torch.bfloat16), place)  # It holds every MXINT8 and MXFP6 value.
            return
        for name, rows in zip(place.names, place.rows(packed.shape[-2]), strict=True):
            shape = (*packed.shape[:-2], len(rows), packed.length)
            yield name, Blob(kind, shape, lambda rows=rows: blocks.encode(packed.rows((..., rows, slice(None))), kind))
            if kind == Type.NVFP4:
                yield architectures.scale_name(name), _float32_blob(_tensor_scales(packed, rows))
        return

    # Routers are small, and llama.cpp's own tools keep them in float32, which holds any packed values.
    dense = tensor.dequantize() if isinstance(tensor, MXTensor) else tensor
    if type(dense) not in (Tensor, torch.nn.Parameter):
        raise ValueError(f"it is a {type(dense).__name__}, which mxquant did not quantize")
    dense = dense.mT if place.transposed else dense[0] if place.single_row else dense
    kind = next((kind for kind, dtype in blocks.DENSE.items() if place.is_weight and dtype == dense.dtype), Type.F32)
    dim = dense.dim() - 1 - place.is_weight
    for name, rows in zip(place.names, place.rows(dense.shape[dim]), strict=True):
        shape = (*dense.shape[:dim], len(rows), *dense.shape[dim + 1 :])
        yield name, Blob(kind, shape, lambda rows=rows: blocks.encode_dense(dense.cpu().index_select(dim, rows), kind))


def _checked_type(weight: MXTensor, place: Place) -> Type:
    kind = blocks.checked_type(weight.packed)
    if weight.axis != weight.dim() - 1 - place.transposed:
        raise ValueError("its blocks do not run along its inputs")
    if weight.activations is not None and weight.activations.elem_dtype != "int8":
        raise ValueError(f"it rounds its inputs to {weight.activations.elem_dtype}, and llama.cpp to int8")
    if kind == Type.NVFP4 and EMBEDDING in place.names:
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


def _storage_keys(model: Any, blobs: dict[str, Blob]) -> Metadata:
    """The keys that follow from the tensors, and our own records."""
    values: collections.Counter[Type] = collections.Counter()
    for blob in blobs.values():
        values[blob.type] += math.prod(blob.shape)
    config = json.loads(model.config.to_json_string())
    for key in "quantization_config", "auto_map", "_name_or_path":
        config.pop(key, None)
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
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


def _metadata(model: Any, tokenizer: Any, keys: Metadata, source: Metadata) -> Metadata:
    """`keys`, those of the tokenizer and of sampling, and all others of the GGUF file that the model came from."""
    generation, length = model.generation_config.to_diff_dict(), model.config.max_position_embeddings
    ends = generation.get("eos_token_id", [])
    ends = [ends] if isinstance(ends, int) else ends
    metadata = keys | vocabulary.to_keys(tokenizer, model.config.vocab_size, ends, source or None)
    if not source:
        metadata["general.name"] = _name(model)
    for key, value in source.items():
        if not key.startswith((*_STORAGE_KEYS, "tokenizer.")) and not settings.is_rewritten(key, source):
            metadata.setdefault(key, value)
    before = sampling.to_keys(sampling.from_keys(source), length)
    metadata = container.updated(metadata, before, sampling.to_keys(generation, length))
    return metadata | {settings.FINGERPRINT: settings.fingerprint(metadata)}


def _name(model: Any) -> str:
    """llama.cpp changes how it tokenizes if the name resembles that of a model with a peculiar tokenizer."""
    name = PurePath(model.name_or_path or "").name
    return name if name and not re.search("phi-?3|modern-bert", name.lower()) else model.config.model_type


def _notes(model: Any, dropped_keys: list[str]) -> tuple[str, ...]:
    """A sentence for each kind of thing that the file cannot carry."""
    source = source_of(model)
    losses = {
        "GGUF has no place for these tensors of the checkpoint, so they are left out": (source and source.unused),
        "the tokenizer is not that of the source file, so these keys are left out": dropped_keys,
        "GGUF has no keys for these generation settings, so llama.cpp will not apply them": sampling.without_keys(
            model.generation_config.to_diff_dict()
        ),
    }
    return tuple(f"{what}: {listing(names)}" for what, names in losses.items() if names)
