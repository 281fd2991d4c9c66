"""The names that weights have in a model and in its checkpoints, which transformers converts between."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mxquant.checkpoint import manifest
from mxquant.checkpoint.modules import with_offloaded


def destinations(names: Iterable[str], model: Any, conversions: list[Any]) -> dict[str, tuple[str, Any]]:
    """For each stored name, the model's name for it, and the WeightConverter that it passes through, if any."""
    state = model.state_dict(keep_vars=True)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    result = {}
    for name in sorted(names):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        result[name] = target, by_pattern.get(pattern)
    return result


def conversions_for_own_format(names: Collection[str], model: Any, conversions: list[Any]) -> list[Any]:
    """The conversions for a folder in our format: none, unless transformers has renamed weights since it was saved."""
    state = model.state_dict(keep_vars=True)

    def count_matches(conversions: list[Any]) -> int:
        return sum(target in state for target, _ in destinations(names, model, conversions).values())

    return max([], conversions, key=count_matches)


def set_tensor(model: Any, name: str, tensor: Tensor) -> None:
    parent, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(parent), leaf, tensor)


def own_state(model: Any) -> dict[str, Tensor]:
    """The state dict to save: without the names that transformers ties again, and with a copy for any other tie."""
    ignored = model._keys_to_ignore_on_save or ()
    held = {name: tensor for name, tensor in model.state_dict().items() if name not in ignored}
    state, declared = with_offloaded(model, held), model.get_expanded_tied_weights_keys(all_submodels=True)
    for name, source in declared.items():  # Each read from the disk gives a new tensor, which hides the tie.
        if {name, source} <= held.keys() and held[name].is_meta and state[name].is_cpu:
            state[name] = state[source] if torch.equal(state[name], state[source]) else state[name]
    state, ties = manifest.without_ties(state)
    for name, source in ties.items():
        if declared.get(name, name) != declared.get(source, source):
            state[name] = state[source].clone()
    return state
