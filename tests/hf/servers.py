"""How vLLM 0.36 and SGLang 0.5.23 load a decoder in compressed-tensors, restated from their sources without mxquant.

A server builds its layers from config.json alone, fused and under its own names, and then hands out the tensors.
`load` returns the float32 weights that it would compute with, under the checkpoint's names for the layers.
"""

import json
import re
from collections import defaultdict

import torch
from safetensors.torch import load_file

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ALWAYS_DENSE = (
    "pos_embed",
    "embed_tokens",
    "gate",
    "shared_expert_gate",
    "router",
    "router.layer",
    "pooler.dense",
    "classifier",
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E2M3 = torch.tensor(
    [s * (m / 8 if e == 0 else (1 + m / 8) * 2 ** (e - 1)) for s in (1, -1) for e in range(4) for m in range(8)]
)
PARTS = {
    None: {"weight"},
    "mxfp4": {"weight_packed", "weight_scale"},
    "mxfp6": {"weight_packed", "weight_scale"},
    "nvfp4": {"weight_packed", "weight_scale", "weight_global_scale"},
    "mxfp8": {"weight", "weight_scale"},
    "fp8": {"weight", "weight_scale"},
}


class RefusedError(Exception):
    """The server stops with an error."""


def first_match(name, entries):
    return next((e for e in entries if (re.match(e[3:], name) if e.startswith("re:") else e == name)), None)


def kind(group):
    weights = group["weights"]
    known = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8", (8, None): "fp8", (6, 32): "mxfp6"}
    return known[weights["num_bits"], weights["group_size"]]


class Server:
    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        groups = config["quantization_config"]["config_groups"].values()
        self.targets = {target: group for group in groups for target in group["targets"]}
        self.format, self.dtype = config["quantization_config"]["format"], config["dtype"]
        self.ignore = config["quantization_config"]["ignore"]
        self.expert_names = ("w1", "w3", "w2") if config["model_type"] == "mixtral" else PROJECTIONS
        self.layers = defaultdict(dict)
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file).items():
                layer, _, leaf = name.rpartition(".")
                if tensor.dim() in (2, 3) or leaf.startswith("weight_"):
                    self.layers[layer][leaf] = tensor

    def load(self):
        matrices = defaultdict(list)
        for layer in sorted(self.layers):
            parent, _, name = layer.rpartition(".")
            fused = "gate_up_proj" if name in ("w1", "w3") else next((k for k in FUSED if name in FUSED[k]), name)
            matrices[f"{parent}.{fused}".lstrip(".")].append(layer)
        weights = {}
        for matrix, layers in matrices.items():
            weights |= self.read(matrix, layers, self.scheme(matrix))
        return weights

    def scheme(self, matrix):
        if matrix.endswith(tuple(f".{name}" for name in ALWAYS_DENSE)):
            return None
        experts = re.fullmatch(r"(.*)\.(experts\.\d+\.\w+|input_linear|output_linear)", matrix)
        if experts:  # One method serves a block's experts, and the first one's projections choose it.
            group, *others = (self.group(f"{experts[1]}.experts.0.{name}") for name in self.expert_names)
            if any(other != group for other in others):
                raise RefusedError("all MoE projections need the same scheme")
        else:
            group = self.group(matrix)
        if group and kind(group) not in self.KINDS:
            raise RefusedError(f"no scheme for {kind(group)}")
        if group and experts and kind(group) == "fp8" and not group["input_activations"]:
            raise RefusedError("no scheme for weight-only FP8 experts")
        if group and kind(group) == "mxfp6" and (group["input_activations"] or {"num_bits": 8})["num_bits"] != 8:
            raise RefusedError("no scheme for MXFP6 with these activations")
        if group and kind(group) in ("mxfp4", "mxfp8") and self.dtype == "float16":
            raise AssertionError("it loads, and then Marlin has no kernel")
        return group and kind(group)

    def read(self, matrix, layers, scheme):
        weights = {}
        divisors = [self.layers[layer].get("weight_global_scale", torch.ones(1)) for layer in layers]
        for layer in layers:
            parts = self.layers[layer]
            if parts.keys() != PARTS[scheme]:
                weights[layer] = self.unknown_tensor(layer)
            elif scheme is None:
                weights[layer] = parts["weight"].float()
            else:
                weights[layer] = decode(parts, scheme) / self.shared_divisor(divisors, ".experts." in matrix)
        return weights


def decode(parts, scheme):
    if scheme == "mxfp6":  # Four codes in each little-endian word of three bytes.
        words = (parts["weight_packed"].long().unflatten(1, (-1, 3)) << torch.tensor([0, 8, 16])).sum(-1, keepdim=True)
        values = E2M3[words >> torch.tensor([0, 6, 12, 18]) & 63].flatten(1)
    elif "weight_packed" in parts:
        codes = parts["weight_packed"].long()
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1)]
    else:
        values = parts["weight"].float()
    scales = 2.0 ** (parts["weight_scale"].float() - 127) if scheme.startswith("mx") else parts["weight_scale"].float()
    if scheme != "fp8":
        scales = scales.repeat_interleave(16 if scheme == "nvfp4" else 32, 1)
        if scales.shape != values.shape:
            raise RefusedError("a scale has the wrong shape")
    return values * scales


class VLLM(Server):
    KINDS = ("mxfp4", "nvfp4", "mxfp6", "mxfp8", "fp8")

    def group(self, name):
        parent, _, leaf = name.rpartition(".")
        shards = [f"{parent}.{shard}" for shard in FUSED.get(leaf, ())]
        ignored = [bool(first_match(shard, self.ignore)) for shard in shards]
        if first_match(name, self.ignore) or (shards and all(ignored)):
            return None
        if any(ignored):
            raise RefusedError(f"different schemes for the shards of {name}")
        by_shard = [first_match(shard, self.targets) for shard in shards]
        target = first_match(name, self.targets) or (shards and all(by_shard) and by_shard[0])
        return self.targets.get(target or ("Linear" if leaf != "lm_head" else None))  # The head is a ParallelLMHead.

    def unknown_tensor(self, layer):
        raise RefusedError(f"no such parameter in {layer}")

    def shared_divisor(self, divisors, of_experts):
        return divisors[0] if of_experts else max(divisors)


class SGLang(Server):
    """Its Llama, Qwen2, Mixtral and Granite have no table of fused layers for the config to be searched with."""

    KINDS = ("nvfp4", "fp8")

    def load(self):
        self.expert_names = PROJECTIONS
        return super().load()

    def scheme(self, matrix):
        by_class = self.targets.get("Linear")
        if ".experts." in matrix and ("mxfp4" in self.format or (by_class and kind(by_class) == "mxfp4")):
            return None  # It takes them for gpt-oss's experts, whose tensors have other names.
        return super().scheme(matrix)

    def group(self, name):
        if first_match(name, self.ignore) or any(name.endswith(f".{entry}") for entry in self.ignore):
            return None
        target = first_match(name, self.targets)
        if target is None and name != "lm_head":
            target = "Linear"
            if target not in self.targets:
                raise RefusedError(f"no target matches {name}")
        return self.targets.get(target)

    def unknown_tensor(self, layer):
        return torch.tensor(torch.nan)  # It skips the tensor, and serves the parameter uninitialized.

    def shared_divisor(self, divisors, of_experts):
        if len(set(map(float, divisors))) > 1:
            raise RefusedError("fused projections must share one weight_global_scale")
        return divisors[0]
