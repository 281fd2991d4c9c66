"""GPTQ: choose each weight's rounding from the inputs that it meets.

`trace` finds the order of the weights, `replay` collects their inputs group by group, `statistics` sums them,
and `solver` rounds the weights. `calibration` runs the four.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from mxquant._messages import lines_by_reason, listing
from mxquant._pickling import picklable
from mxquant.accuracy.batches import as_batches, evaluating
from mxquant.accuracy.gptq.calibration import LOOKED_UP, Calibration
from mxquant.accuracy.input_scales import fix_input_scales
from mxquant.accuracy.paging import note_use
from mxquant.quantize.casting import cast_group, cast_groups
from mxquant.quantize.choosing import ALREADY_QUANTIZED, FilterFn, Target, plan
from mxquant.quantize.recipes import ConfigOrRecipe, Rules
from mxquant.quantize.summary import Summary, model_bytes, summarize
from mxquant.quantize.swapping import install, weights_changed
from mxquant.tensor import MXTensor

__all__ = ["gptq_"]

_ONLY_ROUNDED = "Not calibrated, only rounded:"


@picklable
@dataclass(frozen=True, repr=False)
class GPTQSummary(Summary):
    """What `gptq_` did. Keys are parameters' names, followed by `[n]` for one expert or convolution group."""

    uncalibrated: dict[str, str]  # why each of these was rounded as `quantize_` would round it
    dead_inputs: dict[str, int]  # how many inputs were always zero; their weights are rounded to nearest
    singular: tuple[str, ...]  # calibrated on inputs that did not span the whole space; damping covers the rest

    def __repr__(self) -> str:
        lines = [super().__repr__(), *lines_by_reason(_ONLY_ROUNDED, self.uncalibrated)]
        if self.dead_inputs:
            lines.append(f"Dead inputs ({sum(self.dead_inputs.values())} in all): {listing(self.dead_inputs)}")
        if self.singular:
            lines.append(f"Singular Hessians, which were damped: {listing(self.singular)}")
        return "\n".join(lines)


def gptq_(
    model: nn.Module, config: ConfigOrRecipe, batches: Iterable[Any], filter_fn: FilterFn | None = None
) -> GPTQSummary:
    """Quantize the model in place as `quantize_` does, but round so that its outputs on `batches` change least.

    The result has the same format, size and speed. Block scales are searched for, so `config.scale_rounding` applies
    only to activations and to weights that no batch reaches. The model is not changed until every weight is ready.

    Args:
        model: any module. The work is done on the device of each weight, in eval mode.
        config: an `MXConfig`, a `Float8Config` or a recipe of them, as for `quantize_`. A convolution that is picked
            counts as one matrix for each of its groups, whose inputs are patches.
        batches: the model's inputs: each a tensor, a tuple of arguments or a dict of keyword arguments, which
            is copied to the model's device. Tokens where an `attention_mask` is 0 are left out, except in experts; a
            decoder goes by `decoder_attention_mask` or `labels`. The iterable is read once. Every run of a batch draws
            the same random numbers, and torch's generator is left as it was.
        filter_fn: as for `quantize_`.

    Returns:
        `quantize_`'s summary, with the weights whose calibration was incomplete.

    Raises:
        TypeError: `config` or a batch has the wrong type, or a batch has more items than `forward` takes.
        ValueError: `batches` is empty, `config` casts stochastically, a weight is on the meta device, or a weight or
            a layer's input holds a NaN or an Inf.

    Warns:
        UserWarning: some weights could not be calibrated, and were rounded as `quantize_` rounds them; or
            finished blocks cannot be skipped, so the model is run from its start for each weight, which is slow. That
            happens if the model calls a block twice, reads an earlier block's output or side effect (other than a write
            to a dict that it is given), has kernels that are not deterministic, or has over 12 weights and no
            `ModuleList` or `Sequential` in which each block takes the last one's output.
    """
    if any(getattr(each, "stochastic_casting", False) for each in Rules(config).used):
        raise ValueError("gptq_ chooses each rounding itself; leave out stochastic_casting, or use quantize_")
    chosen, bytes_before = plan(model, filter_fn, config), model_bytes(model)
    calibration = Calibration(chosen.targets, as_batches(batches, model))
    if chosen.targets:
        with evaluating(model):
            results = calibration.run(model, lambda: _plain_roundings(chosen.targets))
        pairs = list(zip(chosen.targets, results, strict=True))
        fix_input_scales(model, pairs, calibration.batches)
        for target, weight in pairs:
            install([target, *target.tied], weight)
        weights_changed(model)
    summary = GPTQSummary(
        **vars(summarize(model, chosen, bytes_before)),
        uncalibrated=calibration.uncalibrated,
        dead_inputs=calibration.dead_inputs,
        singular=tuple(calibration.singular),
    )
    if not chosen.targets and ALREADY_QUANTIZED not in chosen.skipped.values():
        warnings.warn(f"gptq_ found nothing to quantize.\n{summary}", stacklevel=2)
    elif missed := {name: reason for name, reason in summary.uncalibrated.items() if reason != LOOKED_UP}:
        warnings.warn("\n".join(lines_by_reason(_ONLY_ROUNDED, missed)), stacklevel=2)
    return summary


def _plain_roundings(targets: list[Target]) -> list[MXTensor]:
    rounded: dict[str, MXTensor] = {}
    for group in cast_groups(targets):
        for target in group:
            note_use(target.weight)
        rounded.update(zip((target.fqn for target in group), cast_group(group), strict=True))
    return [rounded[target.fqn] for target in targets]
