"""What vLLM and SGLang make of a decoder in compressed-tensors, without mxquant.

`VLLM` runs vLLM's own loader in another process. SGLang's loader needs a GPU, so `SGLang` restates its rules from the
source of 0.5.23. For both, `load` returns the float32 matrices that the server would compute with.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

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
    "nvfp4": {"weight_packed", "weight_scale", "weight_global_scale"},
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


def decode(codes, scales, scheme):
    """A matrix's values, apart from NVFP4's tensor scale."""
    if scheme == "mxfp6":  # Four codes in each little-endian word of three bytes.
        words = (codes.long().unflatten(1, (-1, 3)) << torch.tensor([0, 8, 16])).sum(-1, keepdim=True)
        values = E2M3[words >> torch.tensor([0, 6, 12, 18]) & 63].flatten(1)
    elif scheme.endswith("fp4"):
        values = E2M1[torch.stack([codes.long() & 15, codes.long() >> 4], -1).flatten(1)]
    else:
        values = codes.float()
    scales = 2.0 ** (scales.float() - 127) if scheme.startswith("mx") else scales.float()
    return values * (scales if scheme == "fp8" else scales.repeat_interleave(16 if scheme == "nvfp4" else 32, 1))


class VLLM:
    """A process that runs vllm_reader.py, with the packages in the folder `packages`."""

    def __init__(self, packages):
        command = [sys.executable, Path(__file__).with_name("vllm_reader.py")]
        environment = {**os.environ, "PYTHONPATH": os.fspath(packages)}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )

    def read(self, folder, ids=None):
        """The folder's `matrices` and `input_scales`; and given one sequence of ids, its `logits`."""
        with tempfile.NamedTemporaryFile() as file:
            request = {"folder": os.fspath(folder), "ids": ids, "result": file.name}
            print(json.dumps(request), file=self.process.stdin, flush=True)
            assert self.process.stdout.readline(), "vllm_reader.py has stopped"
            result = torch.load(file.name)
        if "error" in result:
            raise (RefusedError if result["in_vllm"] else RuntimeError)(result["error"])
        return result

    def load(self, folder):
        return self.read(folder)["matrices"]

    def close(self):
        self.process.communicate(timeout=60)


class SGLang:
    """Its Llama, Qwen2, Mixtral and Granite have no table of fused layers for the config to be searched with."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        if (scheme := config.get("linear_fp8_config", {}).get("activation_scheme", "static")) != "static":
            raise RefusedError(f"Unsupported activation scheme {scheme}")
        self.targets = {target: group for group in config["config_groups"].values() for target in group["targets"]}
        self.format, self.ignore = config["format"], config["ignore"]
        self.layers = defaultdict(dict)
        for file in folder.glob("*.safetensors"):
            for name, tensor in load_file(file).items():
                layer, _, leaf = name.rpartition(".")
                if tensor.dim() in (2, 3) or leaf.startswith("weight_"):
                    self.layers[layer][leaf] = tensor

    @classmethod
    def load(cls, folder):
        server, matrices, weights = cls(folder), defaultdict(list), {}
        for layer in sorted(server.layers):
            parent, _, name = layer.rpartition(".")
            fused = "gate_up_proj" if name in ("w1", "w3") else next((k for k in FUSED if name in FUSED[k]), name)
            matrices[f"{parent}.{fused}".lstrip(".")].append(layer)
        for matrix, layers in matrices.items():
            weights |= server.read(layers, server.scheme(matrix))
        return weights

    def scheme(self, matrix):
        if matrix.endswith(tuple(f".{name}" for name in ALWAYS_DENSE)):
            return None
        by_class = self.targets.get("Linear")
        if ".experts." in matrix and ("mxfp4" in self.format or (by_class and kind(by_class) == "mxfp4")):
            return None  # It takes them for gpt-oss's experts, whose tensors have other names.
        experts = re.fullmatch(r"(.*)\.(experts\.\d+\.\w+|input_linear|output_linear)", matrix)
        if experts:  # One method serves a block's experts, and the first one's projections choose it.
            group, *others = (self.group(f"{experts[1]}.experts.0.{name}") for name in PROJECTIONS)
            if any(other != group for other in others):
                raise RefusedError("all MoE projections need the same scheme")
        else:
            group = self.group(matrix)
        if group and kind(group) not in PARTS:
            raise RefusedError(f"no scheme for {kind(group)}")
        if group and experts and kind(group) == "fp8" and not group["input_activations"]:
            raise RefusedError("no scheme for weight-only FP8 experts")
        return group and kind(group)

    def group(self, name):
        if first_match(name, self.ignore) or any(name.endswith(f".{entry}") for entry in self.ignore):
            return None
        target = first_match(name, self.targets)
        if target is None and name != "lm_head":
            target = "Linear"
            if target not in self.targets:
                raise RefusedError(f"no target matches {name}")
        return self.targets.get(target)

    def read(self, layers, scheme):
        weights = {}
        for layer in layers:
            parts = self.layers[layer]
            if parts.keys() != PARTS[scheme]:
                weights[layer] = torch.tensor(torch.nan)  # It skips the tensor, and serves the parameter uninitialized.
            elif scheme is None:
                weights[layer] = parts["weight"].float()
            else:
                divisors = {float(self.layers[each].get("weight_global_scale", 1)) for each in layers}
                if len(divisors) > 1:
                    raise RefusedError("fused projections must share one weight_global_scale")
                codes = parts.get("weight_packed", parts.get("weight"))
                weights[layer] = decode(codes, parts["weight_scale"], scheme) / divisors.pop()
        return weights
