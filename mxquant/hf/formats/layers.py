"""What the readers of other tools' layouts share: a layer is codes and scales, stored as tensors of their own."""

import dataclasses
import warnings
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant.checkpoint.stored import Stored, take
from mxquant.formats import DENSE_DTYPES, Format, Packed
from mxquant.tensor import wrap

MXFP4 = Format("fp4_e2m1", 32, "e8m0", "even")  # with the scale rounding that other tools use

_BLOCK_SCALES = {"e8m0": (torch.uint8, torch.float8_e8m0fnu), "e4m3": (torch.float8_e4m3fn, torch.uint8)}
_ONE = (), (1,), (1, 1)

# Calibrated scales and offsets of activations and of the KV cache.
_STATIC_SCALES = (
    *("input_scale", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "k_proj.k_bias", "v_proj.v_bias", "prob_scale", "prob_output_scale"),
    *("gate_up_proj_input_scale", "down_proj_input_scale"),
)


def warn_of_activations() -> None:
    warnings.warn(
        "this checkpoint quantizes activations with calibrated scales or in a scheme that mxquant lacks; its "
        "weights load exactly, and those activations stay unquantized",
        stacklevel=3,
    )


def warn_of_kv_cache() -> None:
    warnings.warn("this checkpoint asks for a quantized KV cache; it stays unquantized here", stacklevel=3)


def static_scales(tensors: dict[str, Stored]) -> dict[str, Stored]:
    suffixes = tuple(f".{leaf}" for leaf in _STATIC_SCALES)
    return {name: stored for name, stored in tensors.items() if name.endswith(suffixes)}


def drop_static_scales(tensors: dict[str, Stored]) -> None:
    """mxquant does not apply them. The checkpoint keeps them as its `calibration`, which is saved with the model."""
    for name in static_scales(tensors):
        del tensors[name]


def take_packed(
    tensors: dict[str, Stored],
    name: str,
    scale_name: str,
    format: Format,
    *,
    tensor_scale_name: str | None = None,
    activations: Format | None = None,
    word: torch.dtype = torch.uint8,
) -> Stored:
    """Remove the parts of a matrix, or of a stack of them, and return the entry that reads them as one weight.

    Blocks run along the rows. Codes of fewer than 8 bits are stored in little-endian integers of the dtype `word`.
    """
    if name not in tensors or len(tensors[name].shape) not in (2, 3):
        module, _, leaf = name.rpartition(".")
        raise ValueError(f"{module} has scales but no matrix {leaf}")
    *rows, width = tensors[name].shape
    qdata = take(tensors, name, [torch.float8_e4m3fn if format.element.bits == 8 else word], (*rows, width))
    size = width * qdata.dtype.itemsize
    length = size * 8 // format.element.bits
    if format.row_scaled:
        shapes = _ONE if format.scale_type == "tensor" else [(*rows, 1), rows]
        scale = take(tensors, scale_name, DENSE_DTYPES, *shapes)
    elif size % format.block_bytes:
        raise ValueError(f"{name} has {size} bytes a row, which is not a whole number of blocks")
    else:
        scale = take(tensors, scale_name, _BLOCK_SCALES[format.scale_type], (*rows, format.blocks(length)))
    tensor_scale = None
    if tensor_scale_name is not None:
        for_each_matrix = [rows[:1], (rows[0], 1, 1)] if len(rows) == 2 else []
        tensor_scale = take(tensors, tensor_scale_name, DENSE_DTYPES, *_ONE, *for_each_matrix)

    def read() -> Tensor:
        data, scales = qdata.read().view(torch.uint8), scale.read()
        if format.row_scaled:
            data = F.pad(data, (0, -length % format.block_size)) if length % format.block_size else data
            scales = scales.float().reshape(*(rows if format.scale_type == "row" else ()), 1).expand(*rows, 1)
        packed = Packed(data, scales.contiguous().view(format.scale_storage), None, format, length)
        if tensor_scale is not None and (values := tensor_scale.read().float()).numel() == 1:
            packed = packed._replace(tensor_scale=values.reshape(()))
        elif tensor_scale is not None:
            packed = packed._replace(tensor_scale=values.reshape(-1, 1, 1)).as_rowwise().as_tensorwise()
        return wrap(packed, torch.bfloat16, -1, activations)

    return Stored(qdata.file, (*rows, length), torch.bfloat16, read, format)


def transposed(stored: Stored) -> Stored:
    """The entry with its last two dimensions swapped."""
    *stack, rows, columns = stored.shape
    return dataclasses.replace(stored, shape=(*stack, columns, rows), read=lambda: stored.read().mT.contiguous())


def refuse_unknown_parts(tensors: dict[str, Stored], modules: Collection[str]) -> None:
    """Raise if one of these layers has more than a weight and a bias, since the rest would change its output."""
    for name in tensors:
        module, _, leaf = name.rpartition(".")
        if module in modules and leaf != "weight" and not leaf.endswith("bias"):
            raise ValueError(f"{module} needs its {leaf}, which mxquant cannot apply")
