"""Tensors as GGUF's rows of bytes, and back.

| Type  | A block                                   | Holds                                         |
|-------|-------------------------------------------|-----------------------------------------------|
| MXFP4 | an e8m0 scale, 32 codes                   | MXFP4                                         |
| NVFP4 | 4 e4m3 scales, 4 x 16 codes               | NVFP4; its tensor scale is a tensor by itself |
| Q5_0  | a float16 scale, 32 high bits, 32 nibbles | Q5_0; its block and tensor scales are merged  |
| Q8_0  | a float16 scale, 32 int8                  | MXINT8, and e2m3, whose values are eighths    |
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from mxquant import interop, reference
from mxquant.formats import ELEMENTS, Q5_0, Format, Packed
from mxquant.tensor import wrap

DENSE = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
# The file does not say how scales were rounded, so these have MXConfig's default rules.
PACKED = {
    Type.MXFP4: Format("fp4_e2m1", 32, "e8m0", "even"),
    Type.NVFP4: Format("fp4_e2m1", 16, "e4m3", "nearest"),
    Type.Q5_0: Q5_0,
    Type.Q8_0: Format("int8", 32, "e8m0", "even"),
}
_TYPES = {
    ("fp4_e2m1", "e8m0"): Type.MXFP4,
    ("fp4_e2m1", "e4m3"): Type.NVFP4,
    ("fp6_e2m3", "e8m0"): Type.Q8_0,
    ("int8", "e8m0"): Type.Q8_0,
}
_FLOAT16_MIN, _FLOAT16_MAX = -24, 15  # the exponents of the powers of two that float16 holds
# The embeddings of tokens that were never trained can be too small for a float16 scale. They may be rounded to
# multiples of 2^-24 if that is this many bits below one step of the tensor's largest block.
_NEGLIGIBLE_BITS = 8


def checked_type(packed: Packed) -> Type:
    """The type that holds these values, or on the meta device, this format. Raises ValueError if there is none."""
    format = packed.format
    kind = Type.Q5_0 if format.q5_0 else _TYPES.get((format.elem_dtype, format.scale_type))
    # A longer block is written as several with the same scale.
    if kind is None or format.hadamard or format.interleaved or format.block_size < PACKED[kind].block_size:
        raise ValueError(f"GGUF has no type for {format.spec}, only for MXFP4, NVFP4, Q5_0, MXINT8 and MXFP6 e2m3")
    if packed.length % (size := gguf.GGML_QUANT_SIZES[kind][0]):
        raise ValueError(f"its rows have {packed.length} values, and {kind.name} needs a multiple of {size}")
    if not packed.scale.is_meta and int(packed.scale.max()) >= (0x7F if format.scale_type == "e4m3" else 0xFF):
        raise ValueError("it has NaN or negative scales, which llama.cpp would read as other values")
    if kind == Type.Q5_0 and not packed.scale.is_meta:
        steps = _q5_0_steps(packed.scale, packed)
        if not torch.equal(steps.half().float(), steps):
            raise ValueError("Q5_0's float16 cannot hold its scales; use MXINT8 there")
    return kind


def _q5_0_steps(scale: Tensor, packed: Packed) -> Tensor:
    """What one integer step is worth under each of these scale bytes of `packed`. Q5_0 stores that as its scale."""
    assert packed.tensor_scale is not None
    values = reference.scale_values(scale, packed.tensor_scale.to(scale.device), packed.format)
    return values * 2.0**-packed.format.element.mbits


def check_input_order(kind: Type, length: int, order: Tensor | None) -> None:
    """Raise unless the groups of inputs that `order` permutes are whole blocks."""
    if order is not None and length // len(order) % (size := gguf.GGML_QUANT_SIZES[kind][0]):
        raise ValueError(f"llama.cpp reorders its heads, so {kind.name} needs a multiple of {size} inputs in each")


def fits_q8_0(packed: Packed, is_embedding: bool) -> bool:
    """Whether Q8_0's float16 holds the scales. On the meta device, it is assumed to.

    It does not if a block's values are all under 2^-18, or one reaches 2^22. The writer then stores BF16.
    """
    if packed.scale.is_meta or not packed.scale.any():
        return True
    scales = packed.scale[packed.scale > 0]  # A block of zeros has the scale byte 0.
    smallest, largest = (int(scale) - 127 - packed.format.element.mbits for scale in scales.aminmax())
    may_round = is_embedding and largest >= _FLOAT16_MIN + _NEGLIGIBLE_BITS
    return largest <= _FLOAT16_MAX and (smallest >= _FLOAT16_MIN or may_round)


def encode(packed: Packed, kind: Type) -> np.ndarray:
    """The rows of bytes of values that `checked_type` accepts. NVFP4's tensor scale is left out."""
    format, element = PACKED[kind], packed.format.element
    scale = packed.scale.cpu().repeat_interleave(packed.format.block_size // format.block_size, -1)
    scale = scale[..., : packed.length // format.block_size]
    qdata = packed.qdata.cpu()[..., : packed.length * element.bits // 8].contiguous()
    if kind == Type.MXFP4:
        return interop.to_gguf(wrap(Packed(qdata, scale, None, format, packed.length), torch.float32))
    if kind == Type.NVFP4:  # Byte j of each 16 values has codes j and j + 8.
        codes = torch.stack([qdata & 15, qdata >> 4], -1).view(*scale.shape, 2, 8)
        halves = (codes[..., 0, :] | codes[..., 1, :] << 4).flatten(-2)
        return torch.cat([scale.unflatten(-1, (-1, 4)), halves.unflatten(-1, (-1, 32))], -1).flatten(-2).numpy()

    # Each element is a whole number of steps of 2^-mbits.
    values = reference.decode(torch.arange(1 << element.bits).byte(), element).nan_to_num()
    table = (values * 2**element.mbits).to(torch.int8)
    integers = torch.from_numpy(table.numpy()[reference.unpack(qdata, element.bits).numpy()])
    integers = integers.unflatten(-1, (-1, 32))
    if kind == Type.Q5_0:
        steps = _q5_0_steps(scale, packed)
        # Codes are offset by 16. Bit j of the high bits belongs to code j, and byte j has the rest of j and j + 16.
        codes = (integers + 16).view(torch.uint8)
        high = torch.from_numpy(np.packbits((codes >> 4).numpy(), -1, "little"))
        low = codes[..., :16] & 15 | codes[..., 16:] << 4
        return torch.cat([steps.half().unsqueeze(-1).view(torch.uint8), high, low], -1).flatten(-2).numpy()
    exponent = scale.int() - 127 - element.mbits
    small = exponent < _FLOAT16_MIN
    integers[small] = torch.ldexp(integers[small].float(), exponent[small, None] - _FLOAT16_MIN).round().to(torch.int8)
    steps = torch.exp2(exponent.clamp(min=_FLOAT16_MIN)).half().masked_fill(scale == 0, 0)
    return torch.cat([steps.unsqueeze(-1).view(torch.uint8), integers.view(torch.uint8)], -1).flatten(-2).numpy()


def encode_dense(x: Tensor, kind: Type) -> np.ndarray:
    return x.detach().to("cpu", DENSE[kind]).unsqueeze(-1).view(torch.uint8).flatten(-2).numpy()


def decode(rows: np.ndarray, kind: Type) -> Packed | None:
    """The inverse of `encode`. None for Q5_0 and Q8_0 as other tools write them, with any float16 as a scale."""
    format, (size, width) = PACKED[kind], gguf.GGML_QUANT_SIZES[kind]
    length = rows.shape[-1] // width * size
    if kind == Type.MXFP4:
        return interop.from_gguf(rows).packed._replace(format=format)
    blocks = torch.from_numpy(rows).unflatten(-1, (-1, width))
    if kind == Type.NVFP4:
        halves, scale = blocks[..., 4:].unflatten(-1, (4, 8)), blocks[..., :4].flatten(-2).contiguous()
        if scale.max() >= 0x7F:
            raise ValueError("it has NaN or negative NVFP4 scales")
        codes = torch.cat([halves & 15, halves >> 4], -1).flatten(-3)
        return Packed(codes[..., 0::2] | codes[..., 1::2] << 4, scale, None, format, length)
    steps = blocks[..., :2].contiguous().view(torch.float16).squeeze(-1).float()
    if kind == Type.Q5_0:
        return _decode_q5_0(steps, blocks[..., 2:6], blocks[..., 6:])
    mantissa, exponent = torch.frexp(steps)
    if not ((mantissa == 0.5) | (mantissa == 0)).all():
        return None
    scale = torch.where(mantissa == 0, 0, exponent - 1 + 127 + format.element.mbits).to(torch.uint8)
    return Packed((blocks[..., 2:] * (mantissa != 0).unsqueeze(-1)).flatten(-2), scale, None, format, length)


def _decode_q5_0(steps: Tensor, high: Tensor, low: Tensor) -> Packed | None:
    e4m3, scales = ELEMENTS["fp8_e4m3"], steps * 2**Q5_0.element.mbits
    if not (scales.isfinite() & (scales >= 0)).all():
        return None
    tensor_scale = reference.q5_0_tensor_scale(scales.max() / e4m3.max)
    scale = reference.encode(scales.abs() / tensor_scale, e4m3)
    offset = torch.from_numpy(np.unpackbits(high.numpy(), -1, bitorder="little")) << 4 | torch.cat(
        [low & 15, low >> 4], -1
    )
    if not (offset.all() and torch.equal(reference.scale_values(scale, tensor_scale, Q5_0), scales)):  # 0 means -16.
        return None
    codes = torch.where(offset < 16, 48 - offset, offset - 16).flatten(-2)  # e2m3's sign bit is 32.
    return Packed(reference.pack(codes, Q5_0.element.bits), scale, tensor_scale, Q5_0, codes.shape[-1])


def decode_dense(rows: np.ndarray, kind: Type) -> Tensor:
    """The values in rows of any type."""
    return torch.from_numpy(rows).view(DENSE[kind]) if kind in DENSE else torch.from_numpy(gguf.dequantize(rows, kind))
