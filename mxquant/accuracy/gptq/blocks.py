"""Round one block of inputs for every output: GPTQ under each candidate scale, of which the best is kept.

Scales are chosen here, and not beforehand, because a scale suits only the values that it was tried on. The errors of
earlier blocks move those values.
"""

import torch
from torch import Tensor

from mxquant import backends, reference
from mxquant.formats import Element, Format, Packed

_SCALE_STEPS = {"e8m0": (0, 1, -1), "e4m3": (0, 1, -1, 2, -2, 3, 4, 5, 6, 7)}  # in scale bytes from the usual one
_LARGEST = 1e12  # A value over its scale is clipped to this, so that its square stays finite.


def round_to(x: Tensor, element: Element) -> Tensor:
    """The element values nearest to float32 x, which is overwritten. Several times faster than encode and decode."""
    x = x.clamp_(-element.max, element.max)
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**element.emin)
    # Adding a number whose last bit is worth one step makes the hardware round to a whole step.
    shift = binade.mul_(1.5 * 2.0 ** (23 - element.mbits))
    return x.add_(shift).sub_(shift)


def candidate_scales(target: Tensor, out: Packed, order: Tensor) -> tuple[Tensor | None, Tensor]:
    """The scale bytes to try for an [inputs, outputs] target, and their values, as [blocks, candidates, outputs].

    `out` gives the format and the tensor scale, and `order` the place in it of each of the target's blocks. Row scales
    have no bytes, and stay as they are.
    """
    format = out.format
    blocks = target.unflatten(0, (-1, format.block_size))
    if format.row_scaled:
        return None, out.scale.flatten(1).T.repeat_interleave(format.blocks(out.length), 0)[order].unsqueeze(1)
    amax = blocks.abs().amax(1)
    if out.tensor_scale is None:
        usual = reference.e8m0_scales(amax, Format(format.elem_dtype, format.block_size))
    else:
        factor = out.tensor_scale.reciprocal() if format.reciprocal else out.tensor_scale
        usual = reference.e4m3_scales(amax, factor.flatten(), format)
    steps = torch.tensor(_SCALE_STEPS[format.scale_type], dtype=torch.int16, device=target.device)
    codes = (usual.unsqueeze(1) + steps.unsqueeze(1)).clamp_(*reference.scale_limits(format)).to(torch.uint8)
    if format.rowwise:  # `scale_values` then takes the outputs in the last dimension but one.
        return codes, reference.scale_values(codes.mT, out.tensor_scale, format).mT
    return codes, reference.scale_values(codes, out.tensor_scale, format)


def round_block(
    format: Format, target: Tensor, feedback: Tensor, costs: Tensor, scales: Tensor, values: Tensor, choices: Tensor
) -> None:
    """Overwrite `values` and `choices` for each output where a candidate scale gives a smaller loss than they do.

    All tensors are contiguous and float32. With e = target - values, an output's loss is costs . (feedback @ e)^2.

    Args:
        format: gives the element type.
        target: [block size, outputs].
        feedback: [block size, block size], lower triangular with ones on its diagonal.
        costs: [block size].
        scales: [candidates, outputs].
        values: the rounded values so far, times their scales.
        choices: [outputs], the index of each scale so far; or -1 if `values` is to be replaced whatever its loss.
    """
    backend = backends.select(target)
    if isinstance(backend, backends.CpuKernels):
        return backend.round_block(format, target, feedback, costs, scales, values, choices)
    scaled = (target.unsqueeze(1) / scales).clamp_(-_LARGEST, _LARGEST).flatten(1)
    errors = torch.empty_like(scaled)
    for i, row in enumerate(scaled):
        torch.sub(row, round_to(torch.addmv(row, errors[:i].T, feedback[i, :i]), format.element), out=errors[i])
    # Losses are in units of the first candidate, so that they neither overflow nor vanish.
    losses = (costs @ (feedback @ errors).square_()).view(scales.shape) * (scales / scales[0]).square_()
    least, best = losses.min(0)
    better = (least < costs @ (feedback @ ((target - values) / scales[0])).square_()) | (choices < 0)
    trials = round_to(scaled.sub_(errors), format.element).unflatten(1, scales.shape).mul_(scales)
    torch.where(better, trials.take_along_dim(best.view(1, 1, -1), 1).squeeze(1), values, out=values)
    torch.where(better, best.float(), choices, out=choices)
