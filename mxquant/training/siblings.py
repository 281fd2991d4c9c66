"""The values that `quantize_` will cast for a weight in quantization-aware training.

They are the weight plus its LoRA updates. In NVFP4 they also depend on the layer's siblings, such as k and v for q,
which will share its tensor scale.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxquant import reference
from mxquant._torch_private import parameter_tables
from mxquant.config import MXConfig
from mxquant.quantize import Target
from mxquant.quantize.casting import cast_groups
from mxquant.tensor import MXTensor

# The parameters and the adapters of each sibling. Holding the layers themselves would make reference cycles.
Siblings = tuple[tuple[dict[str, Any], list[Any]], ...]


def link(targets: list[Target], config: MXConfig) -> None:
    """Set each switched layer's `mx_siblings`."""
    for group in cast_groups(replace(target, config=config) for target in targets):
        for target in group:
            others: list[Any] = [other.module for other in group if other is not target]
            siblings = tuple(zip(parameter_tables(others), (other.mx_adapters for other in others), strict=True))
            for place in target, *target.tied:
                vars(place.module)["mx_siblings"] = siblings


def with_updates(weight: Tensor, name: str, adapters: list[Any]) -> Tensor:
    """The weight of this name, as merging these PEFT layers would leave it."""
    for adapter in adapters:
        weight = adapter.adapted(name, weight)
    return weight


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "full_tensor")


def largest_rows(siblings: Siblings, name: str, config: MXConfig, like: Tensor) -> Tensor | None:
    """A copy of the row that sets each sibling's tensor scale, or None if there is no sibling.

    The layer is cast together with these rows. It cannot keep the whole matrices for its backward pass, because an
    optimizer that steps during that pass may have changed them.
    """
    format, rows = config.weight_format, []
    for parameters, adapters in siblings:
        if (weight := parameters.get(name)) is not None and not isinstance(weight, MXTensor):
            with torch.no_grad():  # FSDP has not gathered a sibling that is in another unit.
                weight = with_updates(weight.full_tensor() if is_sharded(weight) else weight, name, adapters)
                values = reference.rotate(reference.to_blocks(weight, format)).flatten(1) if format.hadamard else weight
                rows.append(weight.index_select(0, values.abs().amax(1).argmax(0, keepdim=True)).to(like))
    return torch.cat(rows) if rows else None
