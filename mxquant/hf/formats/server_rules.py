"""What vLLM and SGLang need of a compressed-tensors checkpoint, from reading vLLM 0.33 and SGLang 0.5.

They build their own layers before they see a tensor, and look each one up in the config under their own name for it.
A layer that they build one way and find stored another way is an error in vLLM, but SGLang may skip its tensors.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import Tensor

from mxquant.hf.formats.compressed_tensors import schemes_of
from mxquant.quantize.siblings import fused_names
from mxquant.tensor import MXTensor
from mxquant.tensor.copies import same_values

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
_STACK = re.compile(r"(.*)\.(input_linear\.weight|experts\.(gate_up_proj|up_proj|fc1\.weight|w13_weight))")
_TOWER = re.compile(r"(^|\.)(visual|(vision|audio)_(tower|model))\.")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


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

    def why_mixed(self) -> str | None:
        """Which layers a server builds as one, although they are stored in different ways, if any."""
        for first, *others in self._groups.values():
            for other in others:
                if self.schemes.get(first) != self.schemes.get(other):
                    return f"they fuse {first} with {other}, so both must be dense or have one format"
        return None

    def why_unloadable(self) -> str | None:
        """Why neither server can load the model in any scheme, if that is so."""
        if mixer := next((layer for layer in self.packed if layer.endswith((".x_proj", ".dt_proj"))), None):
            return f"they build Mamba's layers dense, and {mixer} is packed"
        return self.why_mixed()

    def why_no_scheme(self) -> str | None:
        """Which layer vLLM has no kernel for, if any. SGLang has only some of vLLM's."""
        for layer, weight in self.packed.items():
            format = weight.format
            if format.element.bits == 6:
                return f"they have no MXFP6, the format of {layer}"
            supported = format.scale_type == "row" and weight.activations
            if format.row_scaled and not supported and _EXPERT.fullmatch(layer):
                return f"they need row scales and quantized activations for FP8 experts, such as {layer}"
        return None

    def packed_tower(self) -> str | None:
        """A packed layer of a vision or audio encoder. Servers build some of those dense, depending on the model."""
        return next(filter(_TOWER.search, self.packed), None)


def why_misread(tensors: Mapping[str, Tensor]) -> str | None:
    """Which NVFP4 layers of one fused matrix differ in their stored tensor scales, if any. vLLM only logs that."""
    scales = {name.rpartition(".")[0]: t for name, t in tensors.items() if name.endswith(".weight_global_scale")}
    first: dict[tuple[str, ...], str] = {}
    for layer, scale in scales.items():
        if not same_values(scales[other := first.setdefault(fused_names(layer), layer)], scale):
            return (
                f"{other} and {layer} have different NVFP4 tensor scales, and vLLM would apply one of them to both "
                "(they get one scale if the dense model is quantized in one call)"
            )
    return None
