"""mlx-lm's mxfp4: `weight` in uint32 words, and `scales`. Its converter leaves some layers in its affine format."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mxquant._messages import listing
from mxquant.checkpoint.records import errors_in, field
from mxquant.checkpoint.stored import Stored, take
from mxquant.formats import DENSE_DTYPES, check_choice
from mxquant.hf.families import FAMILIES
from mxquant.hf.formats import layers
from mxquant.hf.formats.types import Join

METHOD = "mlx"

MODEL_TYPES = sorted(name for name, family in FAMILIES.items() if family.mlx_keeps_weights)

_CHUNK = 1 << 22  # affine values that are decoded at a time


def reader(config: dict[str, Any]) -> Join:
    """Check config.json's `quantization`, which has an object for each layer that differs, and its `model_type`."""
    by_layer = {name: layer for name, layer in config.items() if isinstance(layer, dict)}
    modes = {field(record, "mode", str, "affine") for record in (config, *by_layer.values())}
    if unknown := modes - ({"mxfp4", "affine"} if "mxfp4" in modes else set()):
        raise ValueError(f"the weights are MLX's {' and '.join(sorted(unknown))}; of its modes mxquant reads mxfp4")
    if config.get("model_type") not in MODEL_TYPES:
        raise ValueError(
            f"MLX may have rearranged the weights of a {config.get('model_type')} model; mxquant reads its mxfp4 for "
            f"{', '.join(MODEL_TYPES)}"
        )
    return functools.partial(_join, default=config, by_layer=by_layer)


def _take_affine(tensors: dict[str, Stored], module: str, settings: dict[str, Any]) -> Stored:
    """A layer whose values are `scale * code + bias`, as a dense weight."""
    name = f"{module}.weight"
    with errors_in(f"the settings of {module}"):
        bits, size = field(settings, "bits", int), field(settings, "group_size", int)
        check_choice("bits", bits, (2, 3, 4, 5, 6, 8))
        check_choice("group_size", size, (32, 64, 128))
    *rows, groups = shape = tensors[f"{module}.scales"].shape or (0,)
    scales, biases = (take(tensors, f"{module}.{leaf}", DENSE_DTYPES, shape) for leaf in ("scales", "biases"))
    words = take(tensors, name, [torch.uint32], (*rows, groups * size * bits // 32))

    def read() -> Tensor:
        out = torch.empty(*rows, groups * size, dtype=scales.dtype)
        by_group = words.read().view(torch.uint8).view(-1, size * bits // 8), scales.read(), biases.read()
        pieces = (part.view(len(by_group[0]), -1).split(_CHUNK // size) for part in (out, *by_group))
        for values, data, scale, bias in zip(*pieces, strict=True):
            stream = np.unpackbits(data.numpy(), axis=-1, bitorder="little").reshape(-1, size, bits)
            codes = torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little")).squeeze(-1)
            values.copy_(codes * scale + bias)  # rounded twice, as in MLX
        return out

    return Stored(words.file, (*rows, groups * size), scales.dtype, read)


def _join(
    tensors: dict[str, Stored], metadata: Mapping[str, str], default: dict[str, Any], by_layer: dict[str, Any]
) -> None:
    modules = {name.removesuffix(".scales") for name in tensors if name.endswith(".scales")}
    affine = sorted(module for module in modules if f"{module}.biases" in tensors)
    for module in affine:
        tensors[f"{module}.weight"] = _take_affine(tensors, module, by_layer.get(module, default))
    for module in sorted(modules.difference(affine)):
        name = f"{module}.weight"
        tensors[name] = layers.take_packed(tensors, name, f"{module}.scales", layers.MXFP4, word=torch.uint32)
    layers.refuse_unknown_parts(tensors, modules)
    for name in [name for name in tensors if ".switch_mlp." in name]:  # MLX's name for a layer's experts
        tensors[name.replace(".switch_mlp.", ".experts.")] = tensors.pop(name)
    if affine:
        warnings.warn(f"layers in MLX's affine format are decoded to dense weights: {listing(affine)}", stacklevel=2)
