"""Hadamard weights as compressed-tensors' transforms.

The checkpoint stores the rotated blocks as an ordinary weight, and its `transform_config` tells the reader to rotate
each block of the layer's input in the same way. Only vLLM does that as it loads a model.
"""

import re
from collections.abc import Mapping
from typing import Any

from mxquant.checkpoint.records import field
from mxquant.tensor import MXTensor

# SGLang ignores `transform_config`, and would multiply rotated weights by plain inputs. Only SGLang reads this entry
# of the quantization_config, and it raises an error that quotes the value.
_SGLANG_REFUSAL = {"linear_fp8_config": {"activation_scheme": "none: SGLang cannot apply this model's transforms"}}
# vLLM does not translate a transform's targets to its own names, and skips one that matches no layer. It calls these
# layers of a text model as transformers does, and multiplies by them only through their own forward.
_KEEPS_ITS_NAME = re.compile(r"model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")
_LOCATIONS = {"input": False, "weight_input": True}  # with whether each applies the inverse


def rotated_layers(model: Any, packed: Mapping[str, MXTensor], stored: Mapping[str, Any]) -> dict[str, int]:
    """The block size of each rotated layer. Raises ValueError if vLLM would not apply such a layer's transform."""
    sizes = {layer: weight.block_size for layer, weight in packed.items() if weight.format.hadamard}
    is_text_model = model.can_generate() and model.config.get_text_config() is model.config
    for layer in sizes:
        if not (is_text_model and _KEEPS_ITS_NAME.fullmatch(layer)):
            raise ValueError(
                f"vLLM applies a Hadamard rotation only to the attention and MLP projections of a text model, and "
                f"{layer} is not one; leave out hadamard="
            )
        if f"{layer}.bias" in stored:
            raise ValueError(f"vLLM cannot apply a Hadamard rotation to {layer}, which has a bias; leave out hadamard=")
    # Some of Gemma 4's layers use their keys as values. vLLM builds a v_proj there too, and looks for its transform.
    values = {layer.replace(".k_proj", ".v_proj"): size for layer, size in sizes.items()}
    return sizes | {layer: size for layer, size in values.items() if f"{layer}.weight" not in stored}


def describe(targets: Mapping[int, list[str]]) -> dict[str, Any]:
    """The entries of the quantization_config, given the layers that are rotated in blocks of each size."""
    groups = {
        f"hadamard_{size}": {
            "type": "hadamard",
            "head_dim": size,
            "apply": [{"targets": names, "location": key, "inverse": value} for key, value in _LOCATIONS.items()],
        }
        for size, names in targets.items()
    }
    return {"transform_config": {"config_groups": groups}, **_SGLANG_REFUSAL} if groups else {}


def read(config: dict[str, Any]) -> dict[str, int]:
    """The inverse of `describe`: each named layer's block size. Raises ValueError for any other kind of transform."""
    sizes: dict[str, int] = {}
    for name, group in field(field(config, "transform_config", dict, {}), "config_groups", dict, {}).items():
        steps = field(group, "apply", list, [])
        targets = [field(step, "targets", list) for step in steps]
        is_plain = group.get("type") == "hadamard" and not group.get("randomize") and not group.get("requires_grad")
        is_pair = sorted(str(step.get("location")) for step in steps) == [*_LOCATIONS] and targets[0] == targets[1]
        by_name = is_pair and all(_is_layer_name(target) and target not in sizes for target in targets[0])
        if not (is_plain and by_name) or any(step.get("ignore") for step in steps):
            raise ValueError(
                f"mxquant cannot read weights that compressed-tensors has rotated by {name!r}; it reads a "
                "deterministic Hadamard transform of the inputs of layers that are listed by name"
            )
        sizes |= dict.fromkeys(targets[0], field(group, "head_dim", int))
    return sizes


def _is_layer_name(target: Any) -> bool:
    return isinstance(target, str) and "." in target and not target.startswith("re:")
