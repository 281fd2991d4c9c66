"""Adding a fine-tune's update to a packed weight.

An update is usually far smaller than the step between two packed values. Nearest rounding erases it. Stochastic
rounding keeps it on average, but also moves values whose own update was tiny, which is mostly noise. Here the values
that the update pushes hardest move first, and just enough of them move that the change, projected on the update,
equals the update. That is balanced for each column and each row: otherwise the few with the smallest scales would take
the whole change, and they matter most.
`benchmarks/merging.py` compares these roundings.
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
# Columns, rows and columns again, each with the powers of two between which its thresholds lie. A row whose update is
# negligible must not be made to move, so the range for rows is narrow.
_PASSES = ((0, (-20, 2)), ((1, 2), (-3, 3)), (0, (-4, 4)))
_E4M3 = ELEMENTS["fp8_e4m3"]


def updated(old: MXTensor, wanted: Tensor) -> MXTensor:
    """A new tensor in the format of `old` that is near the float32 `wanted`. Blocks that agree keep their bytes.

    A row or tensor scale stays too, unless the update outgrows it. It is then doubled, which changes no other value.
    """
    update = reference.to_blocks((wanted - old.dequantize(torch.float32)).movedim(old.axis, -1), old.format)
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
    scale, fresh, is_fresh = _cast_afresh(before * unit + update, update, matrix)
    push = (update / unit).nan_to_num_().masked_fill_(is_fresh, 0)
    after = torch.where(is_fresh, fresh, _nudged(before, push, unit, element, generator))
    changed = after != before
    codes[changed] = reference.encode(after[changed], element)
    matrix.qdata.copy_(reference.pack(codes, element.bits).flatten(-2))
    if not matrix.format.row_scaled:
        matrix.scale.copy_(torch.where(is_fresh[..., 0], scale, matrix.scale))


def _codes(packed: Packed) -> Tensor:
    """The elements' codes as [..., blocks, block_size]."""
    return reference.unpack(packed.qdata.unflatten(-1, (-1, packed.format.block_bytes)), packed.format.element.bits)


def _units(scale: Tensor, packed: Packed) -> Tensor:
    """What an element of 1 is worth under each of these scales, as [..., blocks, 1]."""
    return reference.scale_values(scale, packed.tensor_scale, packed.format)[..., None]


def _steps(x: Tensor, element: Element) -> Tensor:
    """The gap between the two element values round each float32 x."""
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    return binade.clamp_(min=2.0**element.emin).mul_(2.0**-element.mbits)


def _cast_afresh(wanted: Tensor, change: Tensor, packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    """The scales and elements of an ordinary cast, and the blocks whose change is large enough to survive it."""
    format, element, top = packed.format, packed.format.element, packed.tensor_scale
    amax, scale = wanted.abs().amax(-1), packed.scale
    if top is not None:
        nearest = dataclasses.replace(format, scale_rounding="nearest")
        scale = reference.e4m3_scales(amax, top.reciprocal() if format.reciprocal else top, nearest)
    elif not format.row_scaled:
        scale = reference.e8m0_scales(amax, dataclasses.replace(format, scale_rounding="even"))
    unit = _units(scale, packed)
    exact = wanted / unit
    steps = _steps(exact, element)
    elements = (exact / steps).round_().mul_(steps).clamp_(-element.max, element.max)
    error, signal = (x.square().sum(-1, keepdim=True) for x in (elements - exact, change / unit))
    return scale, elements, 2 * error < signal


def _nudged(old: Tensor, push: Tensor, unit: Tensor, element: Element, generator: torch.Generator) -> Tensor:
    """Elements next to `old + push`, chosen so that each column and each row gets its share of the update."""
    exact, sign = (old + push).clamp_(-element.max, element.max), push.sign()
    steps = _steps(exact, element)
    # Each value stops short of the exact one, or goes one step further and overshoots it.
    short = torch.where(sign == 0, old, (exact * sign / steps).floor_().mul_(steps).mul_(sign))
    rest, size = (exact - short).abs_(), (exact - old).abs_()
    # Projected on the update, stopping short leaves a debt, and the further step is a gain.
    worth = size * (unit / unit.max()).square_().nan_to_num_()
    debts, gains = rest * worth, steps * worth
    # The push as a share of the way to the midpoint. The noise only breaks ties.
    urge = (size / (size - rest + steps / 2)).mul_(rest > 0)
    urge *= torch.empty_like(urge).uniform_(1, 1.1, generator=generator)
    for dims, exponents in _PASSES:
        urge /= _threshold(urge, gains, debts.sum(dims, keepdim=True), dims, exponents, generator)
    return short + sign * steps * (urge > 1)


def _threshold(
    urge: Tensor, gains: Tensor, owed: Tensor, dims: Any, exponents: tuple[int, int], generator: torch.Generator
) -> Tensor:
    """For each line along `dims`, the urge above which the gains add up to what is owed."""
    moved = torch.empty_like(gains)

    def gained(exponent: Tensor) -> Tensor:
        return torch.gt(urge, exponent.exp2(), out=moved).mul_(gains).sum(dims, keepdim=True)

    low, high = (torch.full_like(owed, exponent) for exponent in exponents)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_enough = gained(middle) >= owed
        low, high = torch.where(is_enough, middle, low), torch.where(is_enough, high, middle)
    # The last value to move overshoots what is owed, so it moves only as often as is right on average.
    chance = torch.empty_like(owed).uniform_(generator=generator)
    return torch.where(torch.lerp(gained(high), gained(low), chance) < owed, low, high).exp2()


def _with_headroom(packed: Packed, update: Tensor) -> Packed:
    """The same values, with the row or tensor scale doubled until the update clips by at most half a step."""
    format, element, top = packed.format, packed.format.element, packed.tensor_scale
    if format.scale_type == "e8m0":
        return packed
    amax = _elements(packed).mul_(_units(packed.scale, packed)).add_(update).abs_().flatten(-2).amax(-1, keepdim=True)
    largest = packed.scale if top is None else _E4M3.max * (top.reciprocal() if format.reciprocal else top)
    excess = amax / (largest * (element.max + 2.0 ** (element.emax - element.mbits - 1)))
    factor = (excess if format.scale_type == "row" else excess.max()).clamp(min=1).log2().ceil().exp2()
    if (factor == 1).all():
        return packed
    if top is None:
        return _recoded(packed, packed._replace(scale=packed.scale * factor))
    return _under(packed, top / factor if format.reciprocal else top * factor)


def _elements(packed: Packed) -> Tensor:
    return reference.decode(_codes(packed), packed.format.element)


def _recoded(old: Packed, new: Packed) -> Packed:
    """The values of `old` under the scales of `new`."""
    element = old.format.element
    elements = _elements(old).mul_((_units(old.scale, old) / _units(new.scale, new)).nan_to_num_())
    return new._replace(qdata=reference.pack(reference.encode(elements, element), element.bits).flatten(-2))


def _under(packed: Packed, tensor_scale: Tensor) -> Packed:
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


def under_scale_of(weight: MXTensor, other: MXTensor) -> MXTensor:
    """The values of `weight` under the tensor scale of `other`, which is its own or was doubled from that."""
    if other.tensor_scale is None or shares_tensor_scale(weight, other):
        return weight
    packed = _under(weight.packed, other.tensor_scale.to(weight.device, copy=True))
    return wrap(packed, weight.dtype, weight.axis, weight.activations)
