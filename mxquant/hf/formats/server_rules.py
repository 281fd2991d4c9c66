"""What vLLM and SGLang need of a compressed-tensors checkpoint, from reading vLLM 0.36 and SGLang 0.5.

They build their own layers before they see a tensor, and look each one up in the config under their own name for it.
A layer that they build one way and find stored another way is an error in vLLM, but SGLang may skip its tensors.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mxquant.formats import format_title
from mxquant.hf.formats.compressed_tensors import schemes_of
from mxquant.quantize.siblings import fused_names, sibling_groups
from mxquant.tensor import MXTensor
from mxquant.tensor.copies import same_values

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
_STACK = re.compile(r"(.*)\.(input_linear\.weight|experts\.(gate_up_proj|up_proj|fc1\.weight|w13_weight))")
# In some models, servers build these encoders dense whatever the config says.
_TOWER = re.compile(r"(?:^|\.)(visual|(vision|audio)_(tower|model))\.")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def groups_with_one_format(fqns: Collection[str], model: nn.Module) -> list[list[str]]:
    """Parameters' names, in the groups that servers give one format: a fused layer, or all the experts of a block."""
    groups: dict[str, list[str]] = defaultdict(list)
    for siblings in sibling_groups(fqns, model):
        groups[siblings[0].partition(".experts.")[0]] += siblings
    return list(groups.values())


class ServerLayers:
    """A checkpoint's linear layers, grouped as servers build them: fused matrices, and all the experts of a block."""

    def __init__(self, published: Mapping[str, Tensor], embeddings: Collection[str]) -> None:
        self.weights: dict[str, Tensor] = {}  # by the name of the layer
        for name, tensor in published.items():
            if tensor.dim() == 2 and name.endswith(".weight") and name not in embeddings:
                self.weights[name.removesuffix(".weight")] = tensor
            elif tensor.dim() == 3 and (match := _STACK.fullmatch(name)):  # Servers ask about its first expert.
                self.weights[f"{match[1]}.experts.0.gate_proj"] = tensor
        self.packed = {layer: weight for layer, weight in self.weights.items() if isinstance(weight, MXTensor)}
        self.schemes = {
            name.removesuffix(".weight"): schemes_of(name, tensor)
            for name, tensor in sorted(published.items())
            if isinstance(tensor, MXTensor)
        }
        self._groups: dict[tuple[str, ...], list[str]] = defaultdict(list)  # by the config's names for the whole group
        for layer in self.weights:
            if match := _EXPERT.fullmatch(layer):
                # SGLang asks for these projections, whatever they are called. transformers looks for the pattern.
                names = (rf"re:{re.escape(match[1])}\.\d+\.", *(f"{match[1]}.0.{name}" for name in _PROJECTIONS))
                self._groups[names].append(layer)
            else:
                self._groups[fused_names(layer)].append(layer)

    def selectors(self, layers: Collection[str]) -> set[str]:
        """The entries of `targets` or `ignore` by which every reader finds these layers, and no others."""
        entries = set(layers)
        for names, members in self._groups.items():
            if not all(member in layers for member in members):
                continue
            if match := _EXPERT.fullmatch(members[0]):
                entries.difference_update(member for member in members if not member.startswith(f"{match[1]}.0."))
            if match or len(members) > 1:
                entries.update(names)
        return entries

    def only_mxfp4_experts(self) -> bool:
        """SGLang stops at any other MXFP4 layer. These it may take for gpt-oss's, and then it leaves them zero."""
        layers = [layer for layer in self.schemes if not _TOWER.search(layer)]
        return bool(layers) and all("expert" in k and "mxfp4" in self.schemes[k][0].layout for k in layers)

    def why_misread(self, model: Any, siblings: Iterable[list[str]], tensors: Mapping[str, Tensor]) -> str | None:
        """Why a server would load the checkpoint and then compute something else, if it would.

        `siblings` are groups of weights that it may fuse, and `tensors` what is stored.
        """
        for names in siblings:
            layers = [name.removesuffix(".weight") for name in names]
            for first, other in itertools.pairwise(layer for layer in layers if layer in self.packed):
                if reason := self._why_unfusable(first, other, tensors):
                    return reason
        towers = {layer: match[1] for layer in self.packed if (match := _TOWER.search(layer))}
        # vLLM stops at a packed layer that it builds dense, and SGLang at any MX layer that it builds packed.
        stops = any(self.packed[layer].format.scale_type == "e8m0" for layer in self.packed.keys() - towers.keys())
        if towers and not stops and model.can_generate():
            layer, tower = next(iter(towers.items()))
            return f"SGLang may build {layer} dense and skip its packed weight; pass skip={tower!r} to leave it dense"
        return None

    def _why_unfusable(self, first: str, other: str, tensors: Mapping[str, Tensor]) -> str | None:
        (weights, activations), (other_weights, _) = self.schemes[first], self.schemes[other]
        one, another = self.packed[first], self.packed[other]
        if weights != other_weights or one.shape[1] != another.shape[1]:
            return None  # Their tensors do not fit together, so the server stops.
        if (one.activations, one.format.hadamard) != (another.activations, another.format.hadamard):
            return f"{first} and {other} quantize their input differently, and servers would fuse them"
        if activations and weights.strategy == "tensor":
            return f"servers would round {first} and {other} again to one FP8 scale; use granularity='row'"
        scales = [tensors.get(f"{layer}.weight_global_scale") for layer in (first, other)]
        if scales[0] is not None and scales[1] is not None and not same_values(scales[0], scales[1]):
            return (
                f"{first} and {other} have different NVFP4 tensor scales, and vLLM would apply one of them to both "
                "(they get one scale if the dense model is quantized in one call)"
            )
        return None

    def why_mixed(self) -> str | None:
        """Which layers a server builds as one, although they are stored in different ways, if any."""
        for first, *others in self._groups.values():
            for other in others:
                if self.schemes.get(first) != self.schemes.get(other):
                    return f"they fuse {first} with {other}, so both must be dense or have one format"
        return None

    def why_unloadable(self) -> str | None:
        """Why both servers stop with an error as they load the model, if they do."""
        for layer, weight in self.packed.items():
            mixer = layer.rpartition(".")[0]
            if f"{mixer}.x_proj" in self.weights and weight.format.scale_type == "e8m0":
                return f"neither runs Mamba's layers, such as {layer}, in an MX format"
            if weight.activations and weight.activations.element.bits != 8 and weight.format.element.bits == 6:
                return f"they run MXFP6 weights, such as {layer}, only with dense or MXFP8 activations"
            supported = weight.format.scale_type == "row" and weight.activations
            if weight.format.row_scaled and not supported and _EXPERT.fullmatch(layer):
                return f"they need row scales and quantized activations for FP8 experts, such as {layer}"
        return self.why_mixed()

    def why_no_kernel(self, dtype: torch.dtype) -> str | None:
        """Why vLLM would accept the model and then fail to run it on GPUs before Blackwell, if it would."""
        for weight in self.packed.values():
            if dtype == torch.float16 and weight.format.scale_type == "e8m0" and weight.format.element.bits != 6:
                return f"vLLM cannot run {format_title(weight.format)} in float16 on most GPUs; pass dtype='bfloat16'"
        return None
