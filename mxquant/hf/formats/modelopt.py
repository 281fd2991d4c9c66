"""NVIDIA ModelOpt's NVFP4: `weight`, `weight_scale`, and the tensor scale `weight_scale_2`."""

from collections.abc import Mapping
from typing import Any

import torch

from mxquant.checkpoint.records import field
from mxquant.checkpoint.stored import Stored
from mxquant.formats import Format
from mxquant.hf.formats import layers
from mxquant.hf.formats.types import Join

METHOD = "modelopt"

_NVFP4, _FP8 = Format("fp4_e2m1", 16, "e4m3", "nearest"), Format("fp8_e4m3", 32, "tensor", "nearest")
_WEIGHT_ONLY = "W4A16_NVFP4"
_ALGORITHMS = {"NVFP4", _WEIGHT_ONLY}


def reader(config: dict[str, Any]) -> Join:
    """Check config.json's quantization_config, or hf_quant_config.json, which nests the same settings."""
    config = field(config, "quantization", dict, config)
    has_kv_cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    algorithm = field(config, "quant_algo", str, None if has_kv_cache else ...)
    algorithms = {algorithm.upper()} if algorithm else set()
    if algorithms == {"MIXED_PRECISION"}:
        algorithms = {field(layer, "quant_algo", str) for layer in field(config, "quantized_layers", dict).values()}
    if unknown := algorithms - _ALGORITHMS - ({"FP8"} if algorithms & _ALGORITHMS else set()):
        raise ValueError(
            f"the weights are ModelOpt's {' and '.join(sorted(unknown))}; of its formats mxquant reads NVFP4 and "
            f"{_WEIGHT_ONLY}, alone or mixed with FP8"
        )
    if (size := config.get("group_size")) not in (None, _NVFP4.block_size):
        raise ValueError(f"ModelOpt's group_size is {size!r:.20}, but NVFP4 has blocks of {_NVFP4.block_size}")
    if algorithms - {_WEIGHT_ONLY}:
        layers.warn_of_activations()
    if has_kv_cache:
        layers.warn_of_kv_cache()
    return _join


def _join(tensors: dict[str, Stored], metadata: Mapping[str, str]) -> None:
    """The tensors say which layers are packed, so `exclude_modules` and its wildcards are not needed."""
    layers.drop_static_scales(tensors)
    modules = set()
    for scale in [name for name in tensors if name.endswith((".weight_scale", "_weight_scale"))]:
        is_layer = scale.endswith(".weight_scale")
        name = scale.removesuffix("_scale" if is_layer else "_weight_scale")
        if is_layer:
            modules.add(name.removesuffix(".weight"))
        if is_layer and name in tensors and tensors[name].dtype == torch.float8_e4m3fn:
            tensors[name] = layers.take_packed(tensors, name, scale, _FP8)
            continue
        # Llama 4 and gpt-oss keep their experts as [experts, inputs, outputs], so blocks run down the columns.
        by_column = [
            part for part in (name, scale) if not is_layer and part in tensors and len(tensors[part].shape) > 1
        ]
        tensors.update({part: layers.transposed(tensors[part]) for part in by_column})
        weight = layers.take_packed(tensors, name, scale, _NVFP4, tensor_scale_name=f"{scale}_2")
        tensors[name] = layers.transposed(weight) if by_column else weight
    layers.refuse_unknown_parts(tensors, modules)
