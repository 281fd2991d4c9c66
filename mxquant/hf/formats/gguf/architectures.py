"""llama.cpp's names for the tensors of each family that has a `gguf` record, and the order of their rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mxquant.hf.families import FAMILIES, Family

SUPPORTED = {model_type: family for model_type, family in FAMILIES.items() if family.gguf.name}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


class Place(NamedTuple):
    """How a parameter is stored in the file. Its rows are put in order, and then divided evenly among the tensors."""

    names: list[str]  # of the file's tensors
    is_weight: bool = False  # llama.cpp takes it in any type; other tensors are float32, and each value counts as a row
    reorder: Callable[[Tensor], Tensor] | None = None  # permutes the indices of the rows
    transposed: bool = False  # transformers has [experts, inputs, outputs], and the file [experts, outputs, inputs]
    single_row: bool = False  # transformers has [1, inputs], and the file [inputs]

    def rows(self, count: int) -> tuple[Tensor, ...]:
        """For each of the file's tensors, the indices of its rows among the parameter's `count`."""
        indices = torch.arange(count, device="cpu")
        return (self.reorder(indices) if self.reorder else indices).chunk(len(self.names))


def places(family: Family, layers: int, head_size: int) -> dict[str, Place]:
    """Every parameter that a model of this family may have."""
    result = {
        "model.embed_tokens.weight": Place([EMBEDDING], is_weight=True),
        "model.norm.weight": Place(["output_norm.weight"]),
        "lm_head.weight": Place([HEAD], is_weight=True),
    }
    for name, place in _layer(family, head_size):
        for index in range(layers):
            result[f"model.layers.{index}.{name}"] = place._replace(names=[f"blk.{index}.{n}" for n in place.names])
    return result


def _layer(family: Family, head_size: int) -> Iterator[tuple[str, Place]]:
    layers = family.layers
    pair_up = (lambda rows: rows.view(-1, 2, head_size // 2).mT.flatten()) if family.gguf.llama_rope else None
    yield "input_layernorm.weight", Place(["attn_norm.weight"])
    yield "post_attention_layernorm.weight", Place([f"{family.gguf.mlp_norm_name}.weight"])
    for kind in "qk":
        yield from _linear(f"self_attn.{kind}_proj", f"attn_{kind}", pair_up)
        if layers.head_norms:
            yield f"self_attn.{kind}_norm.weight", Place([f"attn_{kind}_norm.weight"])
    yield from _linear("self_attn.v_proj", "attn_v")
    yield from _linear("self_attn.o_proj", "attn_output")
    if layers.sinks:
        yield "self_attn.sinks", Place(["attn_sinks.weight"])
    for kind in "gate", "up", "down":
        if not layers.router:
            yield from _linear(f"mlp.{kind}_proj", f"ffn_{kind}")
        elif layers.shared_expert:
            yield f"mlp.shared_expert.{kind}_proj.weight", Place([f"ffn_{kind}_shexp.weight"], is_weight=True)
    if layers.shared_expert:
        yield "mlp.shared_expert_gate.weight", Place(["ffn_gate_inp_shexp.weight"], single_row=True)
    if layers.router:
        yield f"{layers.mlp}.{layers.router}.weight", Place(["ffn_gate_inp.weight"])
        yield f"{layers.mlp}.{layers.router}.bias", Place(["ffn_gate_inp.bias"])
        yield from _experts(f"{layers.mlp}.experts", layers.clamped_experts)


def _linear(module: str, name: str, reorder: Callable[[Tensor], Tensor] | None = None) -> Iterator[tuple[str, Place]]:
    yield f"{module}.weight", Place([f"{name}.weight"], True, reorder)
    yield f"{module}.bias", Place([f"{name}.bias"], False, reorder)


def _experts(module: str, clamped: bool) -> Iterator[tuple[str, Place]]:
    even_then_odd = (lambda rows: rows.view(-1, 2).mT.flatten()) if clamped else None
    for name, kinds, reorder in ("gate_up_proj", ["gate", "up"], even_then_odd), ("down_proj", ["down"], None):
        yield f"{module}.{name}", Place([f"ffn_{kind}_exps.weight" for kind in kinds], True, reorder, clamped)
        if clamped:
            yield f"{module}.{name}_bias", Place([f"ffn_{kind}_exps.bias" for kind in kinds], False, reorder)


def scale_name(weight: str) -> str:
    """The name of an NVFP4 weight's tensor scale, which has one value for each expert."""
    return f"{weight.removesuffix('.weight')}.scale"
