"""The packed rows of a KV cache, in torch. A row is one token's key or value in one head.

It holds the codes, zero-padded to a multiple of 16 values, then the block scales, and then any float32 scale of the
whole row. So a cache is one uint8 tensor, which transformers can slice, join and reorder as it does a dense one.
kernels/cpu/kv_rows.h reads and writes the same bytes.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import ops, reference
from mxquant.formats import NAMED_FORMATS, Packed

MX_FORMATS = ("mxint8", "mxfp8", "nvfp4")
# As in mxq_cache_format. Only the kernels write "int16".
CACHE_FORMATS = ("float32", "bfloat16", "float16", "int16", *MX_FORMATS)


def row_widths(name: str, size: int) -> tuple[int, int, int]:
    """The bytes of a packed row's codes, of its block scales and of its row scale."""
    padded = -(-size // 16) * 16
    if name == "int16":
        return 2 * padded, 0, 4
    format = NAMED_FORMATS[name]
    return padded * format.element.bits // 8, format.blocks(size), 4 if format.scale_type == "e4m3" else 0


def encode(x: Tensor, name: str) -> Tensor:
    """The rows for [..., size] values, in one of MX_FORMATS. NVFP4 casts each row as if it were a whole tensor."""
    format = NAMED_FORMATS[name]
    if format.scale_type == "e8m0":
        packed = ops.cast(x, format)
        return torch.cat([packed.qdata[..., : row_widths(name, x.shape[-1])[0]], packed.scale], -1)
    blocks = reference.to_blocks(x.detach(), format)
    amax = blocks.abs().amax(-1)
    finite = amax.isfinite()
    row_scale = reference.tensor_scale_for(amax.where(finite, 0).amax(-1, keepdim=True), format)
    scales = reference.e4m3_scales(amax.where(finite, 0), row_scale, format)
    multipliers = row_scale.reciprocal() / reference.decode(scales, NAMED_FORMATS["mxfp8"].element)
    codes = reference.encode((blocks * multipliers.unsqueeze(-1)).where(finite.unsqueeze(-1), 0), format.element)
    data = reference.pack(codes.flatten(-2), format.element.bits)
    return torch.cat([data, scales.where(finite, 0x7F), row_scale.contiguous().view(torch.uint8)], -1)


def decode(rows: Tensor, name: str, size: int, dtype: torch.dtype) -> Tensor:
    """The [..., size] values of packed rows."""
    codes, scales, row_scale = (
        part.clone(memory_format=torch.contiguous_format) for part in rows.split(row_widths(name, size), -1)
    )
    if name == "int16":
        return (codes.view(torch.int16)[..., :size] * row_scale.view(torch.float32)).to(dtype)
    format, tensor_scale = NAMED_FORMATS[name], None
    if format.scale_type == "e4m3":
        format, tensor_scale = dataclasses.replace(format, rowwise=True), row_scale.view(torch.float32)
    if missing := format.widths(size)[0] - codes.shape[-1]:
        codes = F.pad(codes, (0, missing))
    return ops.dequantize(Packed(codes, scales, tensor_scale, format, size), dtype)
