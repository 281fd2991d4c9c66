"""The layout of the published gpt-oss checkpoints: MXFP4 experts as `NAME_blocks` and `NAME_scales`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mxquant.checkpoint.stored import Stored, take
from mxquant.formats import Format, Packed
from mxquant.hf.folder.source import unloaded_tensors
from mxquant.hf.formats.layers import MXFP4
from mxquant.hf.formats.types import Export
from mxquant.tensor import MXTensor, wrap

METHOD = "mxfp4"

_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")


def _packed(tensors: dict[str, Stored], name: str) -> Stored:
    shape = tensors[f"{name}_blocks"].shape
    if len(shape) != 4:
        raise ValueError(f"{name}_blocks has shape {list(shape)}, not [experts, outputs, blocks, 16]")
    experts, outputs, count, _ = shape
    blocks = take(tensors, f"{name}_blocks", [torch.uint8], (experts, outputs, count, 16))
    scales = take(tensors, f"{name}_scales", [torch.uint8], (experts, outputs, count))

    def read() -> Tensor:
        return wrap(Packed(blocks.read().flatten(-2), scales.read(), None, MXFP4, count * 32), torch.bfloat16, 1)

    # The model multiplies by [inputs, outputs] matrices, so the stored rows are its columns.
    return Stored(blocks.file, (experts, count * 32, outputs), torch.bfloat16, read, MXFP4)


def join(tensors: dict[str, Stored], metadata: Mapping[str, str]) -> None:
    """Replace each pair of blocks and scales in `tensors` by one packed weight."""
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        tensors[name] = _packed(tensors, name)


def write(model: Any, state: dict[str, Tensor], tokenizer: Any) -> Export:
    """The model in this layout. Raises ValueError unless its experts, and nothing else, are weight-only MXFP4."""
    if model.config.model_type != "gpt_oss":
        raise ValueError(f"it is for gpt-oss models, and this is {model.config.model_type}")
    tensors = {}
    for name, tensor in (unloaded_tensors(model) | state).items():
        if isinstance(tensor, MXTensor) != name.endswith(_EXPERTS):
            raise ValueError(f"it packs all the experts and nothing else, unlike this model's {name}")
        if not isinstance(tensor, MXTensor):
            tensors[name] = tensor
            continue
        qdata, scale, _, format, length = tensor.packed
        is_mxfp4 = Format(scale_rounding=format.scale_rounding) == format
        if not is_mxfp4 or tensor.activations or length % 32 or tensor.axis != 1:
            raise ValueError(f"it holds only MXFP4 in whole blocks of 32, with dense activations, unlike {name}")
        if not scale.is_meta and (scale == 255).any():
            raise ValueError(f"it has no NaN, and {name} does")
        tensors |= {f"{name}_blocks": qdata.unflatten(-1, (length // 32, 16)), f"{name}_scales": scale}
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return Export(tensors, {}, {"quant_method": METHOD, "modules_to_not_convert": dense})
