"""What stock transformers needs of a compressed-tensors checkpoint to read it correctly."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import meta_device_safe_creation_ops

from mxquant.formats import same_encoding
from mxquant.tensor import MXTensor

# transformers leaves weights that it cannot find random, and only logs that. This value of `transformers_weights` in
# config.json, which is no file's name, makes it raise an error that quotes the value. Servers do not read that key.
REFUSAL = "none, as transformers would misread this model. Load it with vLLM, SGLang or mxquant.hf.load"


def check_experts(stacks: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Raise ValueError unless transformers can decode the experts' matrices that it joins into these stacks."""
    first = next(iter(stacks.values()), None)
    for name, stack in stacks.items():
        if not isinstance(stack, MXTensor):
            raise ValueError(f"transformers takes all experts for packed, and {name} is dense")
        format = stack.format
        if stack.activations or not (format.row_scaled or (format.element.bits, format.scale_type) == (4, "e8m0")):
            raise ValueError(f"transformers decodes weight-only MXFP4 and FP8 experts only, unlike {name}")
        assert isinstance(first, MXTensor)
        if dtype != torch.bfloat16 or not same_encoding(first.format, format):
            raise ValueError("transformers decodes experts correctly only in a bfloat16 model, and in one format")


def must_dequantize(model: Any, state: dict[str, Tensor], groups: list[dict[str, Any]]) -> bool:
    """Whether the config must ask for weights to be expanded as they load. Raises ValueError if that cannot help.

    By default the reader expands blocks at the first forward, always to bfloat16, and until then layers lack `weight`.
    """
    packed = {name.removesuffix(".weight"): tensor for name, tensor in state.items() if isinstance(tensor, MXTensor)}
    dtypes = {weight.dtype for weight in packed.values() if not weight.format.row_scaled}
    narrow = {name for name, weight in packed.items() if weight.format.element.bits < 8}
    if dtypes <= {torch.bfloat16} and (not narrow or _initializes_without(model, narrow)):
        return False
    if len(groups) > 1 or groups[0]["input_activations"]:
        raise ValueError(
            f"transformers runs a {type(model).__name__} in {model.dtype} only with one weight-only scheme"
        )
    return True


def _initializes_without(model: Any, layers: set[str]) -> bool:
    """Whether this architecture gets through loading once compressed-tensors has removed these layers' `weight`."""
    with torch.device("meta"), meta_device_safe_creation_ops():
        empty = type(model)(copy.deepcopy(model.config))
        for name, module in empty.named_modules():
            vars(module).pop("_is_hf_initialized", None)
            if name in layers and isinstance(module, nn.Linear):
                del module.weight
        try:
            empty.initialize_weights()
        except AttributeError:
            return False
    return True
