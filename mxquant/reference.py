"""The specification, in plain torch: what every kernel is tested against, and the fallback on other devices.

It shares no code with the kernels, and computes in float32 and integers only, since some devices have no float64.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant.custom_format import CustomFormat
from mxquant.formats import ELEMENTS, SMALLEST_TENSOR_SCALE, Element, Format, Packed

NOISE_BITS = 16

AnyFormat = Format | CustomFormat

_E4M3 = ELEMENTS["fp8_e4m3"]
_FLOAT16 = Element("float16", 5, 10, 15, 0x7BFF, has_inf=True)
_MANTISSA = 1 << 23
_MASK32 = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_FLOAT32 = torch.finfo(torch.float32)
# The "search" rule's candidates, in scale bytes from the floor rule's or the nearest one. Twice a scale that does not
# clip offers only values that it offers too, so nothing beyond these is better.
_SEARCH_STEPS = {"e8m0": (0, 1, -1), "e4m3": (0, *range(1, 9), *range(-1, -5, -1))}


def _hash(counter: Tensor, key0: Tensor, key1: Tensor) -> Tensor:
    """32 random bits for each counter. int64 products wrap, which leaves their low 32 bits right."""
    x = (counter * _GOLDEN + key0) & _MASK32
    x = ((x ^ (x >> 16)) * 0x21F0AAAD + key1) & _MASK32
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK32
    return x ^ (x >> 16)


def element_noise(seed: Tensor, index: Tensor) -> Tensor:
    """NOISE_BITS random bits for each element index. Two neighbours share a hash."""
    pair = index >> 1
    bits = _hash(pair, seed, (seed >> 32) + (pair >> 32) * _GOLDEN)
    return (bits >> (NOISE_BITS * (index & 1))) & ((1 << NOISE_BITS) - 1)


def scale_noise(seed: Tensor, block: Tensor) -> Tensor:
    """32 random bits for each block index, under other keys than the elements'."""
    return _hash(block, ~(seed >> 32), seed)


def _power_of_two(exponent: Tensor) -> Tensor:
    """2^exponent, for exponents from -127 to 127."""
    return torch.where(exponent < -126, _MANTISSA // 2, (exponent + 127) * _MANTISSA).int().view(torch.float32)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """k and f in x = (1 + f / 2^23) * 2^k, for x >= 0. Below 2^-127, k is merely below -127."""
    bits = x.view(torch.int32)
    subnormal = bits < _MANTISSA
    bits = torch.where(subnormal, 2 * bits - _MANTISSA, bits)
    return (bits >> 23) - 127, bits & (_MANTISSA - 1)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """A true division: torch on CUDA multiplies by the reciprocal of a Python number."""
    return x / x.new_full((), divisor)


def _round(x: Tensor, element: Element, rounding: str, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """The int32 codes and the values of the rounded magnitudes of finite float32 values, saturating.

    `rounding` is "even" or "away" for the nearest code with those ties, "up" for the next magnitude, or "zero" to
    truncate. With `noise`, the upper neighbour is taken with a probability equal to the distance from the lower one.
    """
    magnitude = x.abs().clamp(max=element.max)
    exponent = _split(magnitude)[0].clamp(min=element.emin)
    steps = magnitude * _power_of_two(element.mbits - exponent)
    lower = steps.int() + ((exponent - element.emin) << element.mbits)
    remainder = steps - steps.floor()
    if noise is not None:
        up = (remainder * 2**NOISE_BITS).round() + noise >= 2**NOISE_BITS
    elif rounding == "even":
        up = (remainder > 0.5) | ((remainder == 0.5) & (lower % 2 == 1))
    else:
        up = remainder >= 0.5 if rounding == "away" else remainder > {"up": 0, "zero": 1}[rounding]
    return lower + up, (steps.floor() + up) * _power_of_two(exponent - element.mbits)


def round_to(x: Tensor, element: Element, rounding: str = "even", noise: Tensor | None = None) -> Tensor:
    """Finite float32 values, rounded to those of an element type of any width. Integers have no negative zero."""
    magnitude = _round(x, element, rounding, noise)[1]
    return torch.where(magnitude > 0, magnitude.copysign(x), 0.0) if element.twos_complement else magnitude.copysign(x)


def encode(x: Tensor, element: Element, rounding: str = "even", noise: Tensor | None = None) -> Tensor:
    """The uint8 codes of what `round_to` gives."""
    code = _round(x, element, rounding, noise)[0]
    negative = -code & 0xFF if element.twos_complement else code | (1 << (element.bits - 1))
    return torch.where(x.view(torch.int32) < 0, negative, code).to(torch.uint8)


def decode(codes: Tensor, element: Element) -> Tensor:
    """float32 values of uint8 codes."""
    if element.twos_complement:
        return codes.view(torch.int8).float() * element.magnitude(1)
    magnitudes = [element.magnitude(code) for code in range(1 << (element.bits - 1))]
    table = torch.tensor(magnitudes + [-m for m in magnitudes], dtype=torch.float32, device=codes.device)
    return table[codes.int()]


def _group(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes they fill."""
    codes = 8 // math.gcd(bits, 8)
    return codes, codes * bits // 8


def _regroup(fields: Tensor, count: int, bits: int, new_count: int, new_bits: int) -> Tensor:
    """Join each `count` fields of `bits` into a little-endian word, and cut that into `new_count` of `new_bits`."""
    groups = fields.unflatten(-1, (fields.shape[-1] // count, count)).int()
    word = groups[..., 0]
    for i in range(1, count):
        word = word | (groups[..., i] << (i * bits))
    parts = [(word >> (i * new_bits)) & ((1 << new_bits) - 1) for i in range(new_count)]
    return torch.stack(parts, -1).flatten(-2).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Codes along the last dimension as a little-endian stream of bits."""
    count, size = _group(bits)
    return _regroup(codes, count, bits, size, 8)


def unpack(data: Tensor, bits: int) -> Tensor:
    count, size = _group(bits)
    return _regroup(data, size, 8, count, bits)


def rotate(blocks: Tensor) -> Tensor:
    """Multiply float32 blocks by the normalised Hadamard matrix, which is its own inverse.

    Dividing by the size first keeps the sums finite, and the last step saturates, so finite blocks stay finite.
    """
    size = blocks.shape[-1]
    x = blocks * (1 / size)
    for level in range(size.bit_length() - 1):
        low, high = x.unflatten(-1, (size >> (level + 1), 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return torch.where(x.isfinite(), (x * math.sqrt(size)).clamp(_FLOAT32.min, _FLOAT32.max), torch.nan)


def to_blocks(x: Tensor, format: Format) -> Tensor:
    """x as float32 [..., blocks, block_size], zero-padded."""
    blocks = format.blocks(x.shape[-1])
    return F.pad(x.float(), (0, blocks * format.block_size - x.shape[-1])).unflatten(-1, (blocks, format.block_size))


def e8m0_scales(amax: Tensor, format: AnyFormat, noise: Tensor | None = None) -> Tensor:
    """Scale bytes for finite block maxima. The "stochastic" rule needs `noise`."""
    element = format.element
    exponent, fraction = _split(amax)
    step = _MANTISSA >> element.mbits
    if format.scale_rounding == "stochastic":
        assert noise is not None
        up = fraction + noise % step >= _MANTISSA
    else:
        first_up = {
            "floor": _MANTISSA,
            "search": _MANTISSA,  # where the search starts
            "even": _MANTISSA - step // 2,
            "ceil": 1,
            "rceil": int((element.max / 2**element.emax - 1) * _MANTISSA) + 1,
            "nearest": math.ceil((math.sqrt(2) - 1) * _MANTISSA),
        }
        up = fraction >= first_up[str(format.scale_rounding)]
    emax, cap = element.emax, 254 - element.emax
    if isinstance(format, Format) and format.fbgemm and element.mbits == 0:
        emax, cap = 3, 252
    return (127 + exponent + up - emax).clamp(0, cap).to(torch.uint8)


def tensor_scale_for(amax: Tensor, format: AnyFormat) -> Tensor:
    """The float32 scale above e4m3 block scales, from the largest finite block maximum."""
    if isinstance(format, Format) and format.fixed_scale is not None:
        return torch.full_like(amax, format.fixed_scale)
    scale = _divide(amax, format.element.max * _E4M3.max).clamp(min=SMALLEST_TENSOR_SCALE)
    if isinstance(format, Format) and format.q5_0:
        scale = q5_0_tensor_scale(scale)
    return torch.where(amax > 0, scale, 1.0)


def q5_0_tensor_scale(least: Tensor) -> Tensor:
    """The next power of two. From 2^-12 on, an eighth of any e4m3 scale times it is exact in Q5_0's float16."""
    exponent, fraction = _split(least.clamp(min=2.0**-12))
    return _power_of_two(exponent + (fraction > 0))


def e4m3_scales(amax: Tensor, tensor_scale: Tensor, format: AnyFormat) -> Tensor:
    """Scale bytes for finite block maxima."""
    wanted = (_divide(amax, format.element.max) / tensor_scale).clamp(min=2.0**_E4M3.emin)
    return encode(wanted, _E4M3, "up" if format.scale_rounding == "ceil" else "even")


def _float_scales(amax: Tensor, format: AnyFormat) -> Tensor:
    """The float16 or float32 scales that take finite block maxima to the largest element."""
    wanted = _divide(amax, format.element.max)
    if format.scale_type != "float16":
        return wanted.clamp(min=_FLOAT32.tiny)
    rounding = "up" if format.scale_rounding == "ceil" else "even"
    return round_to(wanted.clamp(min=_FLOAT16.magnitude(1)), _FLOAT16, rounding)


def row_scales(x: Tensor, format: Format) -> Tensor:
    """The float32 scales [..., 1] of a row-scaled format: 1 for zeros, and NaN for a row that is not finite."""
    if x.numel() == 0:
        return x.new_ones((*x.shape[:-1], 1), dtype=torch.float32)
    amax = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).float().abs()
    finite = amax.isfinite()
    amax = torch.where(finite, amax, 0.0)
    if format.scale_type == "tensor":
        amax = amax.max()
    if format.scale_rounding == "rceil":
        scale = _power_of_two(e8m0_scales(amax, format).int() - 127)
    else:
        scale = _float_scales(amax, format)
    return torch.where(finite, torch.where(amax > 0, scale.clamp(min=_FLOAT32.tiny), 1.0), torch.nan)


def _byte_values(scale: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """The float32 factors of e8m0 bytes, or of e4m3 bytes under a tensor scale."""
    if tensor_scale is None:
        return torch.where(scale == 255, torch.nan, _power_of_two(scale.int() - 127))
    return decode(scale, _E4M3) * tensor_scale


def scale_values(scale: Tensor, tensor_scale: Tensor | None, format: Format) -> Tensor:
    """The float32 factors that stored scales stand for."""
    if format.row_scaled:
        return scale
    if tensor_scale is not None and not format.rowwise:
        tensor_scale = tensor_scale.reshape(())
    if format.reciprocal and tensor_scale is not None:
        return decode(scale, _E4M3) / tensor_scale
    return _byte_values(scale, tensor_scale)


def _multipliers(scale: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """What a cast multiplies each block by, for finite scale bytes."""
    if tensor_scale is None:
        return _power_of_two(127 - scale.int())
    return tensor_scale.reciprocal() / decode(scale, _E4M3)


def scale_limits(format: AnyFormat) -> tuple[int, int]:
    """The lowest and highest scale byte that a cast gives a finite block."""
    return (0, 254 - format.element.emax) if format.scale_type == "e8m0" else (0x08, 0x7E)


def _searched_scales(blocks: Tensor, first: Tensor, tensor_scale: Tensor | None, format: AnyFormat) -> Tensor:
    """The scale byte near `first` under which each block has the least squared error. The earliest step wins a tie."""
    best, least = first, torch.full(first.shape, torch.inf, device=first.device)
    rounding = "zero" if isinstance(format, CustomFormat) and format.rounding == "zero" else "even"
    unit = 2.0 ** min(0, 32 - format.element.emax)  # The squares of the largest custom elements would overflow.
    for step in _SEARCH_STEPS[format.scale_type]:
        scale = (first.int() + step).clamp(*scale_limits(format)).to(torch.uint8)
        multiplier = _multipliers(scale, tensor_scale)
        scaled = blocks.abs() * multiplier.unsqueeze(-1)
        misses = (scaled - round_to(scaled, format.element, rounding)) * unit
        # The sum runs from the first element to the last, and is in units of the first scale, which cannot overflow.
        ratio = _multipliers(first, tensor_scale) / multiplier
        error = functools.reduce(torch.add, (misses * misses).unbind(-1)) * (ratio * ratio)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best


def _block_scales(blocks: Tensor, format: AnyFormat, noise: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The scale bytes of finite blocks, and the tensor scale if they are e4m3."""
    amax, tensor_scale = blocks.abs().amax(-1), None
    if format.scale_type == "e8m0":
        scale = e8m0_scales(amax, format, noise)
    else:
        tensor_scale = tensor_scale_for(F.pad(amax.flatten(), (0, 1)).max(), format)
        scale = e4m3_scales(amax, tensor_scale, format)
    if format.scale_rounding == "search":
        scale = _searched_scales(blocks, scale, tensor_scale, format)
    return scale, tensor_scale


def cast(
    x: Tensor,
    out: Packed,
    stochastic: bool = False,
    seed: Tensor | None = None,
    signs: Tensor | None = None,
    first_index: int = 0,
) -> None:
    """Quantize x along its last dimension into `out`. With a row-scaled format, `out.scale` is an input.

    `signs` multiply each block before it is rotated. Elements are numbered for the noise from `first_index`, a
    multiple of the block size, in row-major order with the padding included.
    """
    format, element = out.format, out.format.element
    blocks = to_blocks(x, format)
    if format.row_scaled:
        blocks = blocks / out.scale.unsqueeze(-1)
    if format.hadamard:
        blocks = rotate(blocks if signs is None else blocks * signs)
    finite = blocks.isfinite().all(-1)
    blocks = torch.where(finite.unsqueeze(-1), blocks, 0.0)

    noise = block_noise = None
    if seed is not None:
        index = torch.arange(first_index, first_index + blocks.numel(), device=x.device).view(blocks.shape)
        noise = element_noise(seed.reshape(()), index) if stochastic else None
        block_noise = scale_noise(seed.reshape(()), index[..., 0] // format.block_size)

    if format.row_scaled:
        scale, scaled = out.scale, blocks
    else:
        scale, tensor_scale = _block_scales(blocks, format, block_noise)
        if out.tensor_scale is not None and tensor_scale is not None:
            out.tensor_scale.copy_(tensor_scale)
        scaled = blocks * _multipliers(scale, tensor_scale).unsqueeze(-1)
        scale = torch.where(finite, scale, 255 if tensor_scale is None else 0x7F)

    if format.fbgemm and element.mbits == 0 and not stochastic:
        scaled = scaled * (scaled.abs() >= element.magnitude(1))
    data = pack(encode(scaled, element, "away" if format.fbgemm else "even", noise), element.bits)
    if format.interleaved:
        data = torch.cat([data, scale.unsqueeze(-1)], -1)
    elif not format.row_scaled:
        out.scale.copy_(scale)
    out.qdata.copy_(data.flatten(-2))


def dequantize(packed: Packed, out: Tensor) -> None:
    """Decode into `out`, saturating finite codes to its dtype's range."""
    format, element, scale = packed.format, packed.format.element, packed.scale
    data = packed.qdata.unflatten(-1, (format.blocks(packed.length), format.block_bytes))
    if format.interleaved:
        data, scale = data[..., :-1], data[..., -1]
    values = decode(unpack(data, element.bits), element)
    blocks = values * scale_values(scale, packed.tensor_scale, format).unsqueeze(-1)
    finite = values.isfinite()
    if format.hadamard:
        blocks = rotate(torch.where(finite, blocks.clamp(_FLOAT32.min, _FLOAT32.max), blocks))
    limit = torch.finfo(out.dtype).max
    out.copy_(torch.where(finite, blocks.clamp(-limit, limit), blocks).flatten(-2)[..., : packed.length])


def _to_tiles(x: Tensor, rows: int, columns: int) -> Tensor:
    """Matrices as zero-padded tiles: [..., tiles down, tiles across, rows * columns]."""
    x = F.pad(x, (0, -x.shape[-1] % columns, 0, -x.shape[-2] % rows))
    return x.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).transpose(-2, -3).flatten(-2)


def fake_quantize(x: Tensor, format: CustomFormat, axis: int, seed: Tensor | None, out: Tensor) -> None:
    """Write to `out` what a cast along `axis` and then `dequantize` would give, if the format could be packed.

    Elements are numbered for the noise as in `cast`, and blocks in row-major order, both modulo 2^32.
    """
    if x.numel() == 0:
        return
    x, out = (torch.atleast_2d(t.movedim(axis, -1)) for t in (x, out))
    height, length = x.shape[-2:]
    rows, block_size = format.tile(length)
    rows, columns = min(rows, height), min(block_size, length)
    blocks = _to_tiles(x.float(), rows, columns)
    finite = blocks.isfinite().all(-1, keepdim=True)
    blocks = torch.where(finite, blocks, 0.0)

    noise = block_noise = None
    if seed is not None:
        starts = torch.arange(x.numel() // length, device=x.device) * (length + -length % block_size)
        index = (starts.view(*x.shape[:-1], 1) + torch.arange(length, device=x.device)) & _MASK32
        noise = _to_tiles(element_noise(seed, index), rows, columns) if format.rounding == "stochastic" else None
        block_noise = scale_noise(seed, torch.arange(finite.numel(), device=x.device).view(finite.shape[:-1]))

    if format.scale_type in ("e8m0", "e4m3"):
        scale, tensor_scale = _block_scales(blocks, format, block_noise)
        scaled = blocks * _multipliers(scale, tensor_scale).unsqueeze(-1)
        scale = _byte_values(scale, tensor_scale).unsqueeze(-1)
    else:
        scale = _float_scales(blocks.abs().amax(-1, keepdim=True), format)
        scaled = blocks / scale

    limit = torch.finfo(out.dtype).max
    values = (round_to(scaled, format.element, format.rounding, noise) * scale).clamp(-limit, limit)
    tiles = torch.where(finite, values, torch.nan).unflatten(-1, (rows, columns))
    out.copy_(tiles.transpose(-2, -3).flatten(-2).flatten(-3, -2)[..., :height, :length])
