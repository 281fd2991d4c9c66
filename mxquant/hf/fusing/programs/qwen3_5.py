"""Qwen3.5: most layers are gated delta-rule layers, and the others have attention with an output gate."""

from transformers.modeling_outputs import MoeModelOutputWithPast

from mxquant.engine import Buffer, Unfusable
from mxquant.hf.fusing.builder import ModelBuilder
from mxquant.hf.fusing.programs.blocks import add_feed_forward, check_attention, norm
from mxquant.hf.fusing.reading import Tracked


def program(b: ModelBuilder, model: Tracked) -> Buffer:
    config = model.config
    if b.family.layers.router:
        b.interface.output_class = MoeModelOutputWithPast
    x = b.embedding(model.embed_tokens, config.hidden_size)
    angles = b.angles(model.rotary_emb, int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)))
    for index, layer in enumerate(model.layers):
        normed = norm(b, layer.input_layernorm, x)
        if layer.block_type == "linear_attention":
            b.add_linear(x, _delta_rule(b, layer.linear_attn, normed, index), b.layer(layer.linear_attn.out_proj))
        else:
            b.add_linear(x, _attention(b, layer.self_attn, normed, angles, index), b.layer(layer.self_attn.o_proj))
        add_feed_forward(b, x, layer.mlp, norm(b, layer.post_attention_layernorm, x))
    return norm(b, model.norm, x)


def _delta_rule(b: ModelBuilder, module: Tracked, x: Buffer, index: int) -> Buffer:
    convolution, output_norm = b.expect(module.conv1d, "Conv1d"), module.norm
    if module.layer_idx != index or convolution.bias is not None:
        raise Unfusable(f"the recurrent layer {index} is out of place, or its convolution has a bias")
    if {module.activation, output_norm.activation} != {"silu"}:
        raise Unfusable(f"the recurrent layer {index} has another activation than SiLU")
    b.zero_padding(x)
    projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b
    qkv, gate, time_step, beta = b.linear(x, *map(b.layer, projections))
    conv_state = b.recurrent_state(index, "conv", (qkv.width, convolution.weight.shape[-1]))
    qkv = b.short_convolution(qkv, convolution.weight, conv_state)
    shape = module.num_v_heads, module.head_k_dim, module.head_v_dim
    state = b.recurrent_state(index, "recurrent", shape)
    mixed = b.delta_rule(qkv, time_step, beta, module.A_log, module.dt_bias, state, shape)
    return b.multiply(gate, b.norm(mixed, output_norm.weight, output_norm.variance_epsilon, shape[2]), "silu")


def _attention(b: ModelBuilder, module: Tracked, x: Buffer, angles: Buffer, index: int) -> Buffer:
    check_attention(b, module, index)
    size = module.head_dim
    both, keys, values = b.linear(x, *map(b.layer, (module.q_proj, module.k_proj, module.v_proj)))
    # Each head's query is followed by its gate.
    b.rope(queries := norm(b, module.q_norm, b.columns(both, 0, size, 2 * size), size), angles, size)
    b.rope(keys := norm(b, module.k_norm, keys, size), angles, size)
    mixed = b.attention(queries, keys, values, index, size, module.scaling)
    return b.multiply(b.columns(both, size, size, 2 * size), mixed, "sigmoid")
