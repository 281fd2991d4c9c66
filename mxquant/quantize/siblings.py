"""Layers that inference servers fuse into one matrix, which then has one format and one NVFP4 tensor scale."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable

from torch import nn

from mxquant.quantize.dataflow import layers_by_input

# The names of such layers within their parent module, and what vLLM and SGLang call the matrix that they become.
FUSED_LAYERS = {
    # The linear attention of OLMo Hybrid, Kimi Linear and GLM5-Next joins its gates to q, k and v.
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("key_proj", "value_proj"): ("kv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("w1", "w3"): ("w13", "gate_up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"): ("fused_wqa_wkv", "fused_wkv_wgate"),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
}
_FUSED_NAMES = {name: fused for names, fused in FUSED_LAYERS.items() for name in names}
# What PEFT, activation checkpointing and torch.compile add to the name of a layer that they wrap.
_WRAPPERS = re.compile(r"(\.(base_layer|_checkpoint_wrapped_module|_orig_mod))+$")


def fused_names(layer: str) -> tuple[str, ...]:
    """The servers' names for the matrix that this layer becomes a part of, or else the layer's own name."""
    parent, dot, name = _WRAPPERS.sub("", layer).rpartition(".")
    parent = parent.removesuffix(".forget_gate")  # Only transformers has this module around f_a_proj.
    return tuple(parent + dot + fused for fused in _FUSED_NAMES[name]) if name in _FUSED_NAMES else (layer,)


def sibling_groups(fqns: Iterable[str], model: nn.Module | None = None) -> list[list[str]]:
    """Parameters' names, grouped by the matrix that a server may make of them. Most groups have one name.

    Layers are siblings if `FUSED_LAYERS` says so, or if their parent in `model` gives them the same input.
    """
    keys: dict[str, Hashable] = {}
    for fqn in fqns:
        layer, _, leaf = fqn.rpartition(".")
        keys[fqn] = fused_names(layer), leaf
    merged: dict[Hashable, Hashable] = {}  # a union-find forest

    def root(key: Hashable) -> Hashable:
        return root(merged[key]) if key in merged else key

    for names in [] if model is None else _sharing_an_input(keys, model):
        first, *others = {root(keys[name]) for name in names}
        merged |= dict.fromkeys(others, first)
    groups = defaultdict(list)
    for fqn, key in keys.items():
        groups[root(key)].append(fqn)
    return list(groups.values())


def _sharing_an_input(fqns: Iterable[str], model: nn.Module) -> list[list[str]]:
    modules = dict(model.named_modules(remove_duplicate=False))
    children: dict[str, dict[nn.Module, str]] = defaultdict(dict)  # each parent's layers, with their weights' names
    for fqn in fqns:
        if fqn.endswith(".weight") and (layer := _WRAPPERS.sub("", fqn.removesuffix(".weight"))) in modules:
            parent = layer.rpartition(".")[0]
            while parent and isinstance(modules[parent], nn.ModuleList | nn.ModuleDict):
                parent = parent.rpartition(".")[0]
            children[parent][modules[layer]] = fqn
    return [
        [names[layer] for layer in layers]
        for parent, names in children.items()
        if len(names) > 1
        for layers in layers_by_input(modules[parent], names)
    ]
