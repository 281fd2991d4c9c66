"""Adding a fine-tune's update to a packed weight.

An update is usually far smaller than the step between two packed values. Nearest rounding erases it. Stochastic
rounding keeps it on average, but also moves values whose own update was tiny, which is mostly noise. Here each value
gets a priority, which is its update relative to the step. Values move in order of priority until the change, projected
on the update, equals the update. That is done for each column and each row: otherwise the few with the smallest scales
would take the whole change, and they matter most. `benchmarks/merging.py` compares these roundings.
"""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from mxquant import reference
from mxquant.formats import ELEMENTS, Element, Packed
from mxquant.tensor import MXTensor, wrap

_CHUNK = 1 << 23  # values rounded at once, which bounds the memory
_BISECTIONS = 9
# The passes go over columns, rows and columns again. Each has the dimensions to sum over, and the range of log2 of its
# thresholds. That range is narrow for rows, so that a row whose update is negligible does not move.
_PASSES = ((0, (-20, 2)), ((1, 2), (-3, 3)), (0, (-4, 4)))
_E4M3 = ELEMENTS["fp8_e4m3"]


def updated(old: MXTensor, target: Tensor) -> MXTensor:
    """A new tensor in the format of `old` that is near the float32 `target`. Blocks that agree keep their bytes.

    A row or tensor scale stays too, unless the update outgrows it. It is then doubled, which changes no other value.
    """
    update = reference.to_blocks((target - old.dequantize(torch.float32)).movedim(old.axis, -1), old.format)
    update = reference.rotate(update) if old.format.hadamard else update
    packed = _with_headroom(old.detach().clone().packed, update)
    generator = torch.Generator(old.device).manual_seed(0)
    *experts, rows, length = packed.shape
    size = math.ceil(rows / math.ceil(rows * length / _CHUNK))
    for *expert, start in itertools.product(*map(range, experts), range(0, rows, size)):
        index: Any = (*expert, slice(start, start + size))
        _add_(packed.rows(index), update[index], generator)
    return wrap(packed, old.dtype, old.axis, old.activations)


def _add_(matrix: Packed, update: Tensor, generator: torch.Generator) -> None:
    """Add `update`, which is [rows, blocks, block_size] in the stored basis, to the matrix in place."""
    element, unit = matrix.format.element, _units(matrix.scale, matrix)
    codes = _codes(matrix)
    before = reference.decode(codes, element)
    scale, recast, is_recast = _recast(before * unit + update, update, matrix)
    scaled = (update / unit).nan_to_num_().masked_fill_(is_recast, 0)
    after = torch.where(is_recast, recast, _round_with_feedback(before, scaled, unit, element, generator))
    changed = after != before
    codes[changed] = reference.encode(after[changed], element)
    matrix.qdata.copy_(reference.pack(codes, element.bits).flatten(-2))
    if not matrix.format.row_scaled:
        matrix.scale.copy_(torch.where(is_recast[..., 0], scale, matrix.scale))


def _codes(packed: Packed) -> Tensor:
    """The elements' codes as [..., blocks, block_size]."""
    return reference.unpack(packed.qdata.unflatten(-1, (-1, packed.format.block_bytes)), packed.format.element.bits)


def _units(scale: Tensor, packed: Packed) -> Tensor:
    """The value of an element of 1 under each of these scales, as [..., blocks, 1]."""
    return reference.scale_values(scale, packed.tensor_scale, packed.format)[..., None]


def _tensor_factor(packed: Packed) -> Any:
    """The tensor scale as a factor, even if it is stored as a divisor; or None if there is none."""
    scale = packed.tensor_scale
    return scale.reciprocal() if scale is not None and packed.format.reciprocal else scale


def _steps(x: Tensor, element: Element) -> Tensor:
    """The gap between the two element values on either side of each float32 x."""
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp_(min=2.0**element.emin).mul_(2.0**-element.mbits)


def _recast(target: Tensor, change: Tensor, packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The scales and elements of an ordinary cast, and the blocks whose change is large enough to survive it."""
    format, element, tensor_scale = packed.format, packed.format.element, _tensor_factor(packed)
    amax, scale = target.abs().amax(-1), packed.scale
    if tensor_scale is not None:
        nearest = dataclasses.replace(format, scale_rounding="nearest")
        scale = reference.e4m3_scales(amax, tensor_scale, nearest)
    elif not format.row_scaled:
        scale = reference.e8m0_scales(amax, dataclasses.replace(format, scale_rounding="even"))
    unit = _units(scale, packed)
    exact = target / unit
    steps = _steps(exact, element)
    elements = (exact / steps).round_().mul_(steps).clamp_(-element.max, element.max)
    error, signal = (x.square().sum(-1, keepdim=True) for x in (elements - exact, change / unit))
    return scale, elements, 2 * error < signal


def _round_with_feedback(old: Tensor, delta: Tensor, unit: Tensor, element: Element, rng: torch.Generator) -> Tensor:
    """Elements next to `old + delta`, chosen so that each column and each row gets its share of the update."""
    exact, sign = (old + delta).clamp_(-element.max, element.max), delta.sign()
    steps = _steps(exact, element)
    # Each value stops short of the exact one, or goes one step further and overshoots it.
    short = torch.where(sign == 0, old, (exact * sign / steps).floor_().mul_(steps).mul_(sign))
    rest, size = (exact - short).abs_(), (exact - old).abs_()
    # Both are projected on the update: the residual of stopping short, and the gain from the further step.
    projection = size * (unit / unit.max()).square_().nan_to_num_()
    residual, gains = rest * projection, steps * projection
    # The priority is the update as a share of the distance to the rounding boundary. The noise only breaks ties.
    priority = (size / (size - rest + steps / 2)).mul_(rest > 0)
    priority *= torch.empty_like(priority).uniform_(1, 1.1, generator=rng)
    for dims, exponents in _PASSES:
        priority /= _threshold(priority, gains, residual.sum(dims, keepdim=True), dims, exponents, rng)
    return short + sign * steps * (priority > 1)


def _threshold(
    priority: Tensor, gains: Tensor, target: Tensor, dims: Any, exponents: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """For each line along `dims`, the priority above which the gains add up to `target`."""
    moved = torch.empty_like(gains)

    def gained(exponent: Tensor) -> Tensor:
        return torch.gt(priority, exponent.exp2(), out=moved).mul_(gains).sum(dims, keepdim=True)

    low, high = (torch.full_like(target, exponent) for exponent in exponents)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_enough = gained(middle) >= target
        low, high = torch.where(is_enough, middle, low), torch.where(is_enough, high, middle)
    # The last value to move overshoots the target, so it moves only as often as is right on average.
    chance = torch.empty_like(target).uniform_(generator=generator)
    return torch.where(torch.lerp(gained(high), gained(low), chance) < target, low, high).exp2()


def _with_headroom(packed: Packed, update: Tensor) -> Packed:
    """The same values, with the row or tensor scale doubled until the update clips by at most half a step."""
    format, element, tensor_scale = packed.format, packed.format.element, packed.tensor_scale
    if format.scale_type == "e8m0":
        return packed
    amax = _elements(packed).mul_(_units(packed.scale, packed)).add_(update).abs_().flatten(-2).amax(-1, keepdim=True)
    largest = packed.scale if tensor_scale is None else _E4M3.max * _tensor_factor(packed)
    excess = amax / (largest * (element.max + 2.0 ** (element.emax - element.mbits - 1)))
    factor = (excess if format.scale_type == "row" else excess.max()).clamp(min=1).log2().ceil().exp2()
    if (factor == 1).all():
        return packed
    if tensor_scale is None:
        return _recoded(packed, packed._replace(scale=packed.scale * factor))
    return _with_tensor_scale(packed, tensor_scale / factor if format.reciprocal else tensor_scale * factor)


def _elements(packed: Packed) -> Tensor:
    return reference.decode(_codes(packed), packed.format.element)


def _recoded(old: Packed, new: Packed) -> Packed:
    """The values of `old` under the scales of `new`."""
    element = old.format.element
    elements = _elements(old).mul_((_units(old.scale, old) / _units(new.scale, new)).nan_to_num_())
    return new._replace(qdata=reference.pack(reference.encode(elements, element), element.bits).flatten(-2))


def _with_tensor_scale(packed: Packed, tensor_scale: Tensor) -> Packed:
    """NVFP4 under a tensor scale that is larger by a power of two. Only blocks whose scale underflows are rounded."""
    assert packed.tensor_scale is not None
    ratio = tensor_scale / packed.tensor_scale if packed.format.reciprocal else packed.tensor_scale / tensor_scale
    scale = reference.encode((reference.decode(packed.scale, _E4M3) * ratio).clamp_(min=2.0**_E4M3.emin), _E4M3)
    return _recoded(packed, packed._replace(scale=scale, tensor_scale=tensor_scale))


def shares_tensor_scale(first: Tensor, second: MXTensor) -> bool:
    """Whether both are NVFP4 with the same tensor scale."""
    if not isinstance(first, MXTensor) or first.tensor_scale is None or second.tensor_scale is None or first.is_meta:
        return False
    return torch.equal(first.tensor_scale, second.tensor_scale.to(first.device))


def with_tensor_scale_of(weight: MXTensor, other: MXTensor) -> MXTensor:
    """The values of `weight` under the tensor scale of `other`, which is its own or was doubled from that."""
    if other.tensor_scale is None or shares_tensor_scale(weight, other):
        return weight
    packed = _with_tensor_scale(weight.packed, other.tensor_scale.to(weight.device, copy=True))
    return wrap(packed, weight.dtype, weight.axis, weight.activations)
