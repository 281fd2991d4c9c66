"""llama.cpp's names for the tensors of each family that has a `gguf` record."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mxquant.hf.families import FAMILIES, Family, Gguf


class Architecture(NamedTuple):
    """A family that GGUF holds."""

    family: Family
    gguf: Gguf

    @property
    def model_class(self) -> str:
        return f"{self.family.prefix}ForCausalLM"


ARCHITECTURES = {kind: Architecture(family, family.gguf) for kind, family in FAMILIES.items() if family.gguf}

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

# Given how many rows a parameter has, the indices of those that make up one tensor of the file, in order.
Rows = Callable[[int], Tensor]


class Place(NamedTuple):
    """Where a parameter is in the file. A bias's rows are its values."""

    parts: dict[str, Rows | None]  # None stands for all rows
    is_weight: bool = False  # whether llama.cpp multiplies by it in any type; other tensors are float32
    transposed: bool = False  # transformers has [experts, inputs, outputs], and the file [experts, outputs, inputs]
    single_row: bool = False  # transformers has [1, inputs], and the file [inputs]


def places(architecture: Architecture, layers: int, head_size: int) -> dict[str, Place]:
    """Every parameter that a model of this architecture may have."""
    result = {
        "model.embed_tokens.weight": Place({EMBEDDING: None}, is_weight=True),
        "model.norm.weight": Place({"output_norm.weight": None}),
        "lm_head.weight": Place({HEAD: None}, is_weight=True),
    }
    for name, place in _layer(architecture, head_size):
        for index in range(layers):
            parts = {f"blk.{index}.{part}": rows for part, rows in place.parts.items()}
            result[f"model.layers.{index}.{name}"] = place._replace(parts=parts)
    return result


def _layer(architecture: Architecture, head_size: int) -> Iterator[tuple[str, Place]]:
    family = architecture.family.layers

    def linear(name: str, stored: str, rows: Rows | None = None, is_weight: bool = True) -> Iterator[tuple[str, Place]]:
        yield f"{name}.weight", Place({f"{stored}.weight": rows}, is_weight)
        yield f"{name}.bias", Place({f"{stored}.bias": rows})

    def pairs(count: int) -> Tensor:
        return torch.arange(count).view(-1, 2, head_size // 2).mT.flatten()

    yield "input_layernorm.weight", Place({"attn_norm.weight": None})
    yield "post_attention_layernorm.weight", Place({f"{architecture.gguf.mlp_norm_name}.weight": None})
    for kind in "qk":
        yield from linear(f"self_attn.{kind}_proj", f"attn_{kind}", pairs if architecture.gguf.llama_rope else None)
        if family.head_norms:
            yield f"self_attn.{kind}_norm.weight", Place({f"attn_{kind}_norm.weight": None})
    yield from linear("self_attn.v_proj", "attn_v")
    yield from linear("self_attn.o_proj", "attn_output")
    if family.sinks:
        yield "self_attn.sinks", Place({"attn_sinks.weight": None})
    for kind in "gate", "up", "down":
        if not family.router:
            yield from linear(f"mlp.{kind}_proj", f"ffn_{kind}")
        elif family.shared_expert:
            yield f"mlp.shared_expert.{kind}_proj.weight", Place({f"ffn_{kind}_shexp.weight": None}, is_weight=True)
    if family.shared_expert:
        yield "mlp.shared_expert_gate.weight", Place({"ffn_gate_inp_shexp.weight": None}, single_row=True)
    if family.router:
        yield from linear(f"{family.mlp}.{family.router}", "ffn_gate_inp", is_weight=False)
        yield from _experts(f"{family.mlp}.experts", family.clamped_experts)


def _experts(module: str, interleaved: bool) -> Iterator[tuple[str, Place]]:
    def half(which: int) -> Rows:
        """The rows of gate and up either alternate, or come as all of gate and then all of up."""
        return lambda count: torch.arange(which, count, 2) if interleaved else torch.arange(count).chunk(2)[which]

    projections: dict[str, dict[str, Rows | None]] = {
        "gate_up_proj": {"ffn_gate_exps": half(0), "ffn_up_exps": half(1)},
        "down_proj": {"ffn_down_exps": None},
    }
    for name, parts in projections.items():
        yield f"{module}.{name}", Place({f"{part}.weight": rows for part, rows in parts.items()}, True, interleaved)
        if interleaved:
            yield f"{module}.{name}_bias", Place({f"{part}.bias": rows for part, rows in parts.items()})


def scale_name(weight: str) -> str:
    """The name of an NVFP4 weight's tensor scale, which has one value for each expert."""
    return f"{weight.removesuffix('.weight')}.scale"
