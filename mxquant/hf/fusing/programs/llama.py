"""Llama's decoder, and every other one that a `Layers` record describes as a variation of it."""

import functools

from torch import Tensor
from transformers.modeling_outputs import MoeModelOutputWithPast

from mxquant.engine import Buffer
from mxquant.hf.fusing.builder import ModelBuilder
from mxquant.hf.fusing.programs.blocks import add_feed_forward, add_normed, check_attention, gated, norm, window
from mxquant.hf.fusing.reading import Tracked


def program(b: ModelBuilder, model: Tracked) -> Buffer:
    config, layers = model.config, b.family.layers
    x = b.embedding(model.embed_tokens, config.hidden_size)
    if layers.multipliers:
        x = b.activate(x, "identity", after=model.embedding_multiplier)
    if layers.router:
        b.interface.output_class = MoeModelOutputWithPast
    positions = _Positions(b, model)
    for index, layer in enumerate(model.layers):
        if layers.joined_projections:
            b.refuse_in_training(b.expect(layer.resid_attn_dropout, "Dropout"), "p")
            b.refuse_in_training(b.expect(layer.resid_mlp_dropout, "Dropout"), "p")
        normed = x if layers.norms == "after" else norm(b, layer.input_layernorm, x)
        mixed, mlp = _attention(b, layer.self_attn, normed, positions, index), getattr(layer, layers.mlp)
        if layers.norms == "before":
            factor = layer.residual_multiplier if layers.multipliers else 1
            b.add_linear(x, mixed, b.layer(layer.self_attn.o_proj), factor)
            add_feed_forward(b, x, mlp, norm(b, layer.post_attention_layernorm, x), factor)
        else:
            add_normed(b, x, mixed, layer.self_attn.o_proj, layer.post_attention_layernorm)
            normed = x if layers.norms == "after" else norm(b, layer.pre_feedforward_layernorm, x)
            add_normed(b, x, gated(b, mlp, normed), mlp.down_proj, layer.post_feedforward_layernorm)
    return norm(b, model.norm, x)


class _Positions:
    """The inputs that depend on each token's position, which all layers share."""

    def __init__(self, b: ModelBuilder, model: Tracked) -> None:
        config, layers = model.config, b.family.layers
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if layers.partial_rope:
            size = int(size * config.rope_parameters.get("partial_rotary_factor", 1))
        kinds = config.layer_types if layers.rope_by_type else [None] * config.num_hidden_layers
        tables = {kind: b.angles(model.rotary_emb, size, kind) for kind in dict.fromkeys(kinds)}
        self.config, self.angles, self.temperature = config, [tables[kind] for kind in kinds], None
        if layers.query_temperature:
            settings = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
            self.temperature = b.position_input(functools.partial(_temperature, *settings), 1)


def _temperature(beta: float, period: int, positions: Tensor) -> Tensor:
    return 1 + beta * (positions / period).floor().log1p().unsqueeze(-1)


def _attention(b: ModelBuilder, module: Tracked, x: Buffer, positions: _Positions, index: int) -> Buffer:
    """The input of the output projection."""
    check_attention(b, module, index)
    layers, size = b.family.layers, module.head_dim
    if layers.joined_projections:
        joined, keys_start = b.layer(module.qkv_proj), module.config.num_attention_heads * size
        values_start = keys_start + module.num_key_value_heads * size
        matrices = list(map(joined.rows, (0, keys_start, values_start), (keys_start, values_start, joined.shape[0])))
    else:
        matrices = [b.layer(module.q_proj), b.layer(module.k_proj), b.layer(module.v_proj)]
    queries, keys, values = b.linear(x, *matrices)
    if layers.head_norms or layers.projection_norms:
        span = size if layers.head_norms else 0
        queries, keys = norm(b, module.q_norm, queries, span), norm(b, module.k_norm, keys, span)
    if not layers.skips_rope or module.use_rope:
        b.rope(queries, positions.angles[index], size)
        b.rope(keys, positions.angles[index], size)
    if positions.temperature:
        queries = b.multiply(positions.temperature, queries)
    sinks, options = module.sinks if layers.sinks else None, window(b, positions.config, index)
    return b.attention(queries, keys, values, index, size, module.scaling, sinks=sinks, **options)
