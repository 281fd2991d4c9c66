"""Stacked experts as one matrix each, `experts.N.gate_proj.weight` and so on, which is how servers read packed ones.

transformers converts between the two for most mixtures of experts. This covers those that are published as stacks.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxquant.checkpoint.stored import Stored, take
from mxquant.formats import DENSE_DTYPES
from mxquant.hf.families import ExpertStacks
from mxquant.hf.folder.names import destinations
from mxquant.hf.formats.layers import transposed
from mxquant.tensor import MXTensor

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# A part of one expert, or with no number, of all of them.
_PART = re.compile(r"(.+\.experts)\.(?:(\d+)\.)?(gate_proj|up_proj|gate_up_proj|down_proj)\.(weight|bias)")


def split(state: dict[str, Tensor], stacks: ExpertStacks) -> dict[str, Tensor]:
    """The state with views of each expert's matrices in place of the stacks that readers need taken apart."""
    result = {}
    for name, tensor in state.items():
        module, _, leaf = name.rpartition(".")
        is_stack = module.endswith(".experts") and leaf in _PROJECTIONS
        if not is_stack or not (isinstance(tensor, MXTensor) or stacks.in_transformers):
            result[name] = tensor
            continue
        for index, expert in enumerate(tensor.mT if stacks.transposed else tensor):
            for projection, matrix in zip(_PROJECTIONS[leaf], expert.chunk(len(_PROJECTIONS[leaf])), strict=True):
                result[f"{module}.{index}.{projection}.weight"] = matrix
    return result


def _stacked(entries: Sequence[Stored], dim: int, merged: int | None = None) -> Stored:
    """The entries along a new dimension `dim`. With `merged`, that dimension and the next are then made one."""
    shape = list(entries[0].shape)
    shape.insert(dim, len(entries))
    if merged is not None:
        shape[merged : merged + 2] = [shape[merged] * shape[merged + 1]]

    def read() -> Tensor:
        return torch.stack([entry.read() for entry in entries], dim).view(shape)

    return dataclasses.replace(entries[0], shape=tuple(shape), read=read)


def _take_stack(tensors: dict[str, Stored], parts: list[re.Match[str]], module: Any) -> Stored:
    """Remove the parts of one of `module`'s parameters, and return the entry that reads it."""
    experts, number, _, leaf = parts[0].groups()
    numbers = [""] if number is None else [f"{index}." for index in range(len({part[2] for part in parts}))]
    shape, rank = tensors[parts[0][0]].shape, 1 + (leaf == "weight") + (number is None)
    if len(shape) != rank:
        raise ValueError(f"{parts[0][0]} has shape {list(shape)}, but should have {rank} dimensions")
    stacks = []
    for projection in sorted({part[3] for part in parts}):
        names = [f"{experts}.{each}{projection}.{leaf}" for each in numbers]
        entries = [take(tensors, name, DENSE_DTYPES, shape) for name in names]
        stacks.append(entries[0] if number is None else _stacked(entries, 0))
    # Gates come before ups, except in gpt-oss, where they alternate.
    dim = 1 if getattr(module, "is_concatenated", True) else 2
    whole = stacks[0] if len(stacks) == 1 else _stacked(stacks, dim, merged=1)
    inputs_first = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
    return transposed(whole) if inputs_first and leaf == "weight" else whole


def stack(tensors: dict[str, Stored], model: Any, conversions: list[Any]) -> None:
    """The inverse of `split`: replace the experts that `conversions` would not stack by the model's own parameters."""
    state = model.state_dict(keep_vars=True)
    parts = {name: part for name in tensors if (part := _PART.fullmatch(name))}
    gated = {part[1] for part in parts.values() if part[3] == "gate_proj"}
    groups = defaultdict(list)
    for name, (target, _) in destinations(parts, model, conversions).items():
        experts, _, projection, leaf = parts[name].groups()
        if target not in state:
            joined = "gate_up_proj" if experts in gated and projection != "down_proj" else projection
            groups[f"{experts}.{joined}{'_bias' if leaf == 'bias' else ''}"].append(parts[name])

    for name, (target, converter) in destinations(groups, model, conversions).items():
        # A conversion that looks at the shape first leaves alone a tensor that fits the model.
        if target in state and all(getattr(op, "check_dims", False) for op in getattr(converter, "operations", ())):
            tensors[name] = _take_stack(tensors, groups[name], model.get_submodule(target.rpartition(".")[0]))
