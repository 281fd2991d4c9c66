"""llama.cpp's names for the tensors of each family that has a `gguf` record, and how it lays them out."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant.hf.families import FAMILIES, Family
from mxquant.hf.formats.gguf.features import query_scalar
from mxquant.hf.formats.gguf.keys import head_size

SUPPORTED = {model_type: family for model_type, family in FAMILIES.items() if family.gguf.name}
EMBEDDING, LAYER_EMBEDDING, HEAD = "token_embd.weight", "per_layer_token_embd.weight", "output.weight"
Reorder = Callable[[Tensor], Tensor]  # permutes indices
Entries = Iterator[tuple[str, "Place"]]  # by the parameter's name within a layer


class Conversion(NamedTuple):
    """Functions between a parameter's float32 values and the file's."""

    to_file: Callable[[Tensor], Tensor] = lambda x: x
    from_file: Callable[[Tensor], Tensor] = lambda x: x


class Place(NamedTuple):
    """How a parameter is stored in the file. Its rows are put in order, and then divided evenly among the tensors."""

    names: list[str]  # of the file's tensors
    is_weight: bool = False  # llama.cpp takes it in any type; other tensors are float32
    reorder: Reorder | None = None  # of the rows
    transposed: bool = False  # transformers has [experts, inputs, outputs], and the file [experts, outputs, inputs]
    unit_dim: int | None = None  # a dimension of size 1 that the file lacks
    input_order: Tensor | None = None  # a weight's inputs are cut into equal groups, which the file has in this order
    conversion: Conversion = Conversion()  # of a float32 tensor

    @property
    def row_dim(self) -> int:
        """Where the file's tensors have their rows. A convolution's are its channels, and a bias's its values."""
        return -2 if self.is_weight or self.unit_dim == 1 else -1

    def rows(self, count: int) -> tuple[Tensor, ...]:
        """For each of the file's tensors, the indices of its rows among the parameter's `count`."""
        indices = torch.arange(count, device="cpu")
        return (self.reorder(indices) if self.reorder else indices).chunk(len(self.names))

    def with_inputs_ordered(self, rows: Any, inverse: bool = False) -> Any:
        """An array or tensor of rows, of values or of whole blocks' bytes, in the file's order or else back from it."""
        if self.input_order is None:
            return rows
        order = (self.input_order.argsort() if inverse else self.input_order).tolist()
        return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)


def places(family: Family, config: Any) -> dict[str, Place]:
    """Every parameter that a model of this family may have. `config` is that of its first layer."""
    result = {
        "model.embed_tokens.weight": Place([EMBEDDING], is_weight=True),
        "model.norm.weight": _norm("output_norm", family),
        "lm_head.weight": Place([HEAD], is_weight=True),
    }
    layer = [*_norms(family), *_attention(family, config), *_mlp(family)]
    if family.layers.delta_rule:
        layer += _delta_rule(config)
    if family.layers.shared_keys:
        layer.append(("layer_scalar", Place(["layer_output_scale.weight"])))
    if family.layers.per_layer_inputs:
        result["model.embed_tokens_per_layer.weight"] = Place([LAYER_EMBEDDING], is_weight=True)
        result["model.per_layer_model_projection.weight"] = Place(["per_layer_model_proj.weight"], is_weight=True)
        result["model.per_layer_projection_norm.weight"] = _norm("per_layer_proj_norm", family)
        layer += [*_linear("per_layer_input_gate", "inp_gate"), *_linear("per_layer_projection", "proj")]
        layer.append(("post_per_layer_input_norm.weight", _norm("post_norm", family)))
    for name, place in layer:
        for index in range(config.num_hidden_layers):
            result[f"model.layers.{index}.{name}"] = place._replace(names=[f"blk.{index}.{n}" for n in place.names])
    return result


def _norm(name: str, family: Family, factor: float = 1) -> Place:
    """llama.cpp's RMSNorm always multiplies by the stored weight."""
    if not family.layers.norms_add_one:
        return Place([f"{name}.weight"])
    return Place([f"{name}.weight"], conversion=Conversion(lambda x: (x + 1) * factor, lambda x: x / factor - 1))


def _norms(family: Family) -> Entries:
    before = {"input_layernorm": "attn_norm", "pre_feedforward_layernorm": "ffn_norm"}
    after = {"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"}
    names = {
        "before": {"input_layernorm": "attn_norm", "post_attention_layernorm": family.gguf.mlp_norm_name},
        "after": after,
        "both": before | after,
    }[family.layers.norms]
    if family.layers.parallel_experts:
        for when, index in ("post", 1), ("pre", 2), ("post", 2):
            names[f"{when}_feedforward_layernorm_{index}"] = f"{when}_ffw_norm_{index}"
    for module, name in names.items():
        yield f"{module}.weight", _norm(name, family)


def _attention(family: Family, config: Any) -> Entries:
    layers, size = family.layers, head_size(config)
    if layers.joined_projections:
        yield from _linear("self_attn.qkv_proj", "attn_qkv")
    else:
        pair_up = (lambda rows: rows.view(-1, 2, size // 2).mT.flatten()) if family.gguf.paired_rope else None
        for kind, reorder in ("q", pair_up), ("k", pair_up), ("v", None):
            yield from _linear(f"self_attn.{kind}_proj", f"attn_{kind}", reorder)
    yield from _linear("self_attn.o_proj", "attn_output")
    if layers.head_norms or layers.projection_norms:
        factor = 1.0
        if layers.query_scalar:  # No key holds it, so the queries' norm makes up for any difference.
            assumed = query_scalar(config.num_hidden_layers, config.hidden_size, config.num_attention_heads, size)
            factor = (assumed / config.query_pre_attn_scalar) ** 0.5
        yield "self_attn.q_norm.weight", _norm("attn_q_norm", family, factor)
        yield "self_attn.k_norm.weight", _norm("attn_k_norm", family)
    if layers.sinks:
        yield "self_attn.sinks", Place(["attn_sinks.weight"])


def _mlp(family: Family) -> Entries:
    layers = family.layers
    names = {"gate_up": "up"} if layers.joined_projections else {"gate": "gate", "up": "up"}
    for kind, name in (names | {"down": "down"}).items():
        if not layers.router:
            yield from _linear(f"mlp.{kind}_proj", f"ffn_{name}")
        elif layers.shared_expert:
            yield f"mlp.shared_expert.{kind}_proj.weight", Place([f"ffn_{name}_shexp.weight"], is_weight=True)
    if layers.shared_expert:
        yield "mlp.shared_expert_gate.weight", Place(["ffn_gate_inp_shexp.weight"], unit_dim=0)
    if layers.router:
        yield f"{layers.mlp}.{layers.router}.weight", Place(["ffn_gate_inp.weight"])
        yield f"{layers.mlp}.{layers.router}.bias", Place(["ffn_gate_inp.bias"])
        yield from _experts(f"{layers.mlp}.experts", layers.clamped_experts)
    if layers.parallel_experts:
        yield "router.proj.weight", Place(["ffn_gate_inp.weight"])
        yield "router.scale", Place(["ffn_gate_inp.scale"])
        # This comes before the experts, so that a reader does not take it for their NVFP4 tensor scale.
        yield "router.per_expert_scale", Place(["ffn_down_exps.scale"])
        yield from _experts("experts", clamped=False)


def _delta_rule(config: Any) -> Entries:
    """transformers groups the value heads by their key head. llama.cpp has the first of each group, then the second."""
    heads, size = config.linear_num_value_heads, config.linear_value_head_dim

    def by_head(rows_per_head: int) -> Reorder:
        def reorder(rows: Tensor) -> Tensor:
            others, values = rows.tensor_split([len(rows) - heads * rows_per_head])  # Queries and keys come first.
            return torch.cat(
                [others, values.view(config.linear_num_key_heads, -1, rows_per_head).transpose(0, 1).flatten()]
            )

        return reorder

    order = by_head(1)(torch.arange(heads, device="cpu")) if heads != config.linear_num_key_heads else None
    negative_rate = Conversion(lambda x: -x.double().exp(), lambda x: x.double().neg().log().float())
    entries = {
        "in_proj_qkv.weight": Place(["attn_qkv.weight"], True, by_head(size)),
        "in_proj_z.weight": Place(["attn_gate.weight"], True, by_head(size)),
        "in_proj_a.weight": Place(["ssm_alpha.weight"], True, by_head(1)),
        "in_proj_b.weight": Place(["ssm_beta.weight"], True, by_head(1)),
        "conv1d.weight": Place(["ssm_conv1d.weight"], reorder=by_head(size), unit_dim=1),
        "A_log": Place(["ssm_a"], reorder=by_head(1), conversion=negative_rate),
        "dt_bias": Place(["ssm_dt.bias"], reorder=by_head(1)),
        "norm.weight": Place(["ssm_norm.weight"]),
        "out_proj.weight": Place(["ssm_out.weight"], True, input_order=order),
    }
    return ((f"linear_attn.{name}", place) for name, place in entries.items())


def _linear(module: str, name: str, reorder: Reorder | None = None) -> Entries:
    yield f"{module}.weight", Place([f"{name}.weight"], True, reorder)
    yield f"{module}.bias", Place([f"{name}.bias"], False, reorder)


def _experts(module: str, clamped: bool) -> Entries:
    even_then_odd = (lambda rows: rows.view(-1, 2).mT.flatten()) if clamped else None
    for name, kinds, reorder in ("gate_up_proj", ["gate", "up"], even_then_odd), ("down_proj", ["down"], None):
        yield f"{module}.{name}", Place([f"ffn_{kind}_exps.weight" for kind in kinds], True, reorder, clamped)
        if clamped:
            yield f"{module}.{name}_bias", Place([f"ffn_{kind}_exps.bias" for kind in kinds], False, reorder)


def layer_of(name: str) -> int:
    """The index of the layer that a tensor of the file belongs to; 0 for the others."""
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else 0


def scale_name(weight: str) -> str:
    """The name of an NVFP4 weight's tensor scale, which has one value for each expert."""
    return f"{weight.removesuffix('.weight')}.scale"
