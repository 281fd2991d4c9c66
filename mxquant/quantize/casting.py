"""Casting the chosen weights. NVFP4 layers that servers fuse are cast together, so that they share a tensor scale."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mxquant.config import quantize_weight
from mxquant.quantize.choosing import Target
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor


def cast_groups(targets: Iterable[Target]) -> list[list[Target]]:
    """The targets, which are of one model, in the groups that `cast_group` takes."""
    by_name = {target.fqn: target for target in targets}
    scaled = {fqn: target for fqn, target in by_name.items() if _has_shareable_scale(target)}
    keys: dict[str, Hashable] = {}
    for siblings in sibling_groups(scaled, next((target.model for target in scaled.values()), None)):
        for fqn in siblings:
            format = replace(scaled[fqn].config.weight_format, scale_rounding="nearest")
            keys[fqn] = siblings[0], format, scaled[fqn].weight.shape[1]
    groups = defaultdict(list)
    for fqn, target in by_name.items():
        groups[keys.get(fqn, fqn)].append(target)
    return list(groups.values())


def _has_shareable_scale(target: Target) -> bool:
    return target.config.weight_format.scale_type == "e4m3" and target.weight.dim() == 2 and target.axis == 1


def cast_group(group: Sequence[Target], weights: Sequence[Tensor] | None = None) -> list[MXTensor]:
    """The packed form of each target's weight, or of `weights` in their place."""
    weights = [target.weight for target in group] if weights is None else weights
    if len(group) == 1:
        return [quantize_weight(weights[0], group[0].config, group[0].axis)]
    joined = torch.cat([weight.detach().to(weights[0].device) for weight in weights])
    # The tensor scale comes from the largest value alone, so configs that round differently still agree on it.
    configs, rows = dict.fromkeys(target.config for target in group), [len(weight) for weight in weights]
    parts = {config: quantize_weight(joined, config).split(rows) for config in configs}
    return [
        parts[target.config][index].to(weight.device, weight.dtype).clone()
        for index, (target, weight) in enumerate(zip(group, weights, strict=True))
    ]
