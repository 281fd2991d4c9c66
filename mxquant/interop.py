"""Lossless conversion to and from torchao's MX tensors and GGUF's MXFP4 blocks. What would lose a bit is refused."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mxquant import reference
from mxquant.formats import ELEMENTS, NAMED_FORMATS, Format, Packed, element_name
from mxquant.tensor import MXTensor, wrap

__all__ = ["from_gguf", "from_torchao", "to_gguf", "to_torchao"]

_TORCHAO_ELEMENTS = ("fp4_e2m1", "fp6_e2m3", "fp6_e3m2", "fp8_e4m3", "fp8_e5m2")
_TORCHAO_RULES = ("floor", "even", "ceil", "rceil")
_MXFP4, _NVFP4 = NAMED_FORMATS["mxfp4"], NAMED_FORMATS["nvfp4"]
_GGUF_BYTES = 17


def _exportable(t: MXTensor, tool: str) -> Packed:
    """The parts of `t`, after the checks that all other tools need."""
    if not isinstance(t, MXTensor):
        raise TypeError(f"expected an mxquant.MXTensor, not {type(t).__module__}.{type(t).__name__}")
    packed = t.packed.as_tensorwise()
    if packed.format.hadamard:
        raise ValueError(f"{tool} cannot undo the Hadamard rotation; quantize with hadamard=False")
    if packed.format.row_scaled:
        raise ValueError(f"{tool}'s block formats cannot hold a float32 scale for each row; quantize with MXConfig")
    if packed.length % packed.format.block_size:
        raise ValueError(
            f"{tool} needs whole blocks, but rows of {packed.length} are not a multiple of {packed.format.block_size}"
        )
    return packed


def _is_nvfp4(format: Format) -> bool:
    return (format.elem_dtype, format.block_size, format.scale_type) == ("fp4_e2m1", 16, "e4m3")


def _torchao_element(format: Format) -> torch.dtype | str:
    if format.elem_dtype not in _TORCHAO_ELEMENTS:
        raise ValueError(f"torchao has no {format.elem_dtype} elements; it has {', '.join(_TORCHAO_ELEMENTS)}")
    return format.element.torch_dtype or format.elem_dtype


def _swizzle(scale: Tensor, format: Format) -> Tensor:
    """Scale bytes in the tiles of 128 x 4 that Blackwell's matmul reads, in the shape that torchao gives them."""
    from torchao.prototype.mx_formats.utils import to_blocked

    if scale.dim() < 2 or (format.scale_type == "e8m0" and format.block_size != 32):
        raise ValueError("torchao swizzles the scales of matrices only, in MX blocks of 32 or in NVFP4")
    *batch, rows, columns = scale.shape
    if math.prod(batch) > 1 and rows % 128:
        raise ValueError(f"torchao swizzles a batch of matrices only if each has a multiple of 128 rows, not {rows}")
    tiles = to_blocked(scale.flatten(0, -2).contiguous())
    return tiles.view(*batch, math.ceil(rows / 128) * 32, math.ceil(columns / 4) * 16)


def _multiplier(packed: Packed) -> Tensor:
    """The tensor scale as torchao holds it."""
    assert packed.tensor_scale is not None
    tensor_scale = packed.tensor_scale
    if not packed.format.rowwise:
        tensor_scale = tensor_scale.reshape(())
    elif tensor_scale.dim() == 3 and tensor_scale.shape[1] and (tensor_scale == tensor_scale[:, :1]).all():
        tensor_scale = tensor_scale[:, :1].contiguous()
    else:
        raise ValueError("torchao has one tensor scale for each matrix, and the rows of this one have several")
    if not packed.format.reciprocal:
        return tensor_scale
    scales = reference.decode(packed.scale.unique(), ELEMENTS["fp8_e4m3"]).nan_to_num()
    if not torch.equal(scales / tensor_scale, scales * tensor_scale.reciprocal()):
        raise ValueError(
            "this tensor scale divides, as compressed-tensors stores it, and torchao's multiplies, which changes the "
            "last bit of some values; to accept that, convert MXTensor(t.qdata, t.scale, block_size=16, dtype=t.dtype, "
            "tensor_scale=1 / t.tensor_scale)"
        )
    return tensor_scale.reciprocal()


def to_torchao(t: MXTensor, *, is_swizzled_scales: bool = False) -> Tensor:
    """Convert to torchao's tensor, with the same values and activation format.

    torchao has no int8 or fp4_e3m0 elements, rotation, ragged last block or row scales. Its blocks run along the last
    axis, except in a transposed matrix, and it has e4m3 scales only for NVFP4, with one tensor scale for each matrix.
    That scale multiplies, where the one in most NVFP4 weights from compressed-tensors divides; the error for those
    shows how to accept the change in the last bit.

    Args:
        t: the tensor to convert.
        is_swizzled_scales: lay the scales out for Blackwell's native matmul, and select that kernel.

    Returns:
        torchao's MXTensor, or its NVFP4Tensor for e4m3 scales. It may share memory with `t`.

    Raises:
        TypeError: `t` is not an mxquant MXTensor.
        ValueError: torchao cannot hold this format, axis or shape exactly.
    """
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.prototype.mx_formats.config import ScaleCalculationMode

    packed = _exportable(t, "torchao")
    format, activations, nvfp4 = packed.format, t.activations, packed.format.scale_type == "e4m3"
    element = _torchao_element(format)
    if nvfp4 and not (_is_nvfp4(format) and t.dim() in (2, 3)):
        raise ValueError(
            f"torchao's NVFP4 is fp4_e2m1 in blocks of 16, in 2 or 3 dimensions; not {format.spec} in {t.dim()}"
        )
    transposed = t.axis != t.dim() - 1
    if transposed and not (t.axis == t.dim() - 2 and t.shape[-1] > 1 and (nvfp4 or t.dim() == 2)):
        raise ValueError(
            f"torchao cannot hold blocks along axis {t.axis} of shape {tuple(t.shape)}; make it the last axis"
        )
    if activations and not (_is_nvfp4(activations) if nvfp4 else activations.scale_rounding in _TORCHAO_RULES):
        raise ValueError(f"torchao cannot quantize activations to {activations.spec} for weights in {format.spec}")

    qdata = packed.qdata.contiguous()
    if format.element.bits == 6:  # torchao spends a byte on each
        qdata = reference.unpack(qdata, 6)
    elif format.element.bits == 8 and isinstance(element, torch.dtype):
        qdata = qdata.view(element)
    scale = _swizzle(packed.scale, format) if is_swizzled_scales else packed.scale.contiguous()
    scale = scale.view(torch.float8_e4m3fn if nvfp4 else torch.float8_e8m0fnu)
    if transposed:
        qdata, scale = qdata.mT, scale.mT

    if nvfp4:
        fixed = None if activations is None else activations.fixed_scale
        recipe = activations and nvfp4_tensor.QuantizeTensorToNVFP4Kwargs(
            is_swizzled_scales=is_swizzled_scales, use_dynamic_per_tensor_scale=fixed is None
        )
        input_scale = None if fixed is None else torch.tensor(fixed, dtype=torch.float32, device=t.device)
        return nvfp4_tensor.NVFP4Tensor(
            qdata, scale, 16, t.dtype, _multiplier(packed), input_scale, is_swizzled_scales, False, recipe
        )
    kernel = mx_tensor.KernelPreference["AUTO" if is_swizzled_scales else "EMULATED"]
    recipe = activations and mx_tensor.QuantizeTensorToMXKwargs(
        _torchao_element(activations),
        activations.block_size,
        ScaleCalculationMode(activations.scale_rounding),
        kernel,
        is_swizzled_scales,
    )
    return mx_tensor.MXTensor(qdata, scale, element, format.block_size, t.dtype, kernel, recipe, is_swizzled_scales)


def _fixed_input_scale(t: Any) -> float | None:
    """The tensor scale under which torchao's NVFP4Tensor rounds its inputs, unless it finds one on each call."""
    if t.act_quant_kwargs.use_dynamic_per_tensor_scale:
        return None
    scales = [1.0] if t.act_per_tensor_scale is None else t.act_per_tensor_scale.float().unique().tolist()
    if len(scales) != 1:
        raise ValueError(
            f"mxquant keeps one fixed tensor scale for a weight's activations, but this tensor has {len(scales)}; "
            "set its act_quant_kwargs to None to take the weight alone"
        )
    return scales[0]


def from_torchao(t: Tensor) -> MXTensor:
    """Convert from torchao's tensor, with the same values and activation format.

    Args:
        t: torchao's MXTensor or NVFP4Tensor, swizzled or not.

    Returns:
        An MXTensor, which may share memory with `t`.

    Raises:
        TypeError: `t` is of another class.
        ValueError: `t` has several fixed tensor scales for its activations.
    """
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.prototype.mx_formats.utils import from_blocked

    if not isinstance(t, mx_tensor.MXTensor | nvfp4_tensor.NVFP4Tensor):
        raise TypeError(f"expected torchao's MXTensor or NVFP4Tensor, not {type(t).__module__}.{type(t).__name__}")
    recipe: Any = t.act_quant_kwargs
    if isinstance(t, mx_tensor.MXTensor):
        # torchao does not record how a weight's scales were rounded. Its configs round weights as they do activations.
        rule = recipe.scaling_mode.value if recipe else "floor"
        activations = recipe and Format(element_name(recipe.elem_dtype), recipe.block_size, "e8m0", rule)
        format, tensor_scale = Format(element_name(t.elem_dtype), t.block_size, "e8m0", rule), None
    else:
        format, activations = _NVFP4, recipe and dataclasses.replace(_NVFP4, fixed_scale=_fixed_input_scale(t))
        tensor_scale = (t.qdata.new_ones(()) if t.per_tensor_scale is None else t.per_tensor_scale).float()
    qdata, scale = t.qdata.view(torch.uint8), t.scale.view(torch.uint8)
    # Only the strides say that torchao's blocks run down the columns.
    transposed = qdata.dim() > 1 and qdata.stride(-2) < qdata.stride(-1)
    if transposed:
        qdata, scale = qdata.mT, scale.mT
    *rows, length = qdata.shape
    length *= 2 if format.element.bits == 4 else 1
    if t.is_swizzled_scales:
        scale = from_blocked(scale.contiguous(), math.prod(rows), format.blocks(length))
    if format.element.bits == 6:
        qdata = reference.pack(qdata, 6)
    scale = scale.reshape(*rows, format.blocks(length)).contiguous()
    packed = Packed(qdata.contiguous(), scale, tensor_scale, format, length)
    if tensor_scale is not None and tensor_scale.dim():  # [experts, 1, 1]
        packed = packed.as_rowwise().as_tensorwise()
    return wrap(packed, t.dtype, -2 if transposed else -1, activations)


def to_gguf(t: MXTensor) -> np.ndarray:
    """Convert to GGUF's MXFP4 blocks.

    Args:
        t: an MXFP4 tensor with whole blocks of 32 along its last axis.

    Returns:
        uint8 `[..., 17 * blocks]`, as the gguf package holds them.

    Raises:
        TypeError: `t` is not an mxquant MXTensor.
        ValueError: `t` has another format or axis, a ragged last block, or a NaN block.
    """
    qdata, scale, _, format, length = _exportable(t, "GGUF")
    if (format.elem_dtype, format.block_size, format.scale_type) != ("fp4_e2m1", 32, "e8m0"):
        raise ValueError(f"GGUF's MXFP4 is fp4_e2m1 in blocks of 32 with power-of-two scales, not {format.spec}")
    if t.axis != t.dim() - 1:
        raise ValueError(f"GGUF's blocks run along the last axis, but these run along axis {t.axis}; transpose first")
    scales = scale.numpy(force=True)[..., None]
    if (scales == 255).any():
        raise ValueError("this tensor has NaN blocks, which GGUF would read as finite")
    # We keep elements 2j and 2j + 1 in byte j; GGUF keeps elements j and j + 16.
    pairs = qdata.numpy(force=True).reshape(*scale.shape, 16)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*scale.shape, 32)
    blocks = np.concatenate([scales, codes[..., :16] | codes[..., 16:] << 4], -1)
    return blocks.reshape(*scale.shape[:-1], format.blocks(length) * _GGUF_BYTES)


def from_gguf(blocks: np.ndarray) -> MXTensor:
    """Convert from GGUF's MXFP4 blocks.

    Args:
        blocks: uint8 `[..., 17 * blocks]`, such as the `data` of a GGUFReader's tensor.

    Returns:
        A weight-only float32 MXTensor with its own copy of the bytes.

    Raises:
        TypeError: `blocks` is not a numpy array of uint8.
        ValueError: its rows are not whole blocks, or a scale byte is 255.
    """
    if not isinstance(blocks, np.ndarray) or blocks.dtype != np.uint8:
        found = f"an array of {blocks.dtype}" if isinstance(blocks, np.ndarray) else type(blocks).__name__
        raise TypeError(f"blocks must be a numpy array of uint8, not {found}")
    if blocks.ndim == 0 or blocks.shape[-1] % _GGUF_BYTES:
        raise ValueError(f"rows of MXFP4 blocks have a multiple of 17 bytes, but blocks has shape {blocks.shape}")
    rows, count = blocks.shape[:-1], blocks.shape[-1] // _GGUF_BYTES
    blocks = np.asarray(blocks).reshape(*rows, count, _GGUF_BYTES)
    scale, halves = blocks[..., 0].copy(), blocks[..., 1:]
    if (scale == 255).any():
        raise ValueError("scale byte 255 means 2^128 in GGUF and NaN in MX, so these blocks cannot be converted")
    codes = np.concatenate([halves & 15, halves >> 4], -1)
    qdata = np.ascontiguousarray((codes[..., 0::2] | codes[..., 1::2] << 4).reshape(*rows, count * 16))
    return wrap(Packed(torch.from_numpy(qdata), torch.from_numpy(scale), None, _MXFP4, count * 32), torch.float32)
