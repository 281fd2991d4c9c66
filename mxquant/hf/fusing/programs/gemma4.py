"""Gemma 4: two head sizes, layers that reuse earlier keys and values, per-layer inputs, and experts beside the MLP."""

import inspect

from mxquant.engine import Buffer
from mxquant.hf.fusing.builder import ModelBuilder
from mxquant.hf.fusing.programs.blocks import add_normed, check_attention, expert_stacks, gated, norm, window
from mxquant.hf.fusing.reading import Tracked


def program(b: ModelBuilder, model: Tracked) -> Buffer:
    config, layers = model.config, b.family.layers
    b.interface.output_class = getattr(
        inspect.getmodule(model._target.__class__), f"{b.family.prefix}TextModelOutputWithPast"
    )
    x = b.embedding(model.embed_tokens, config.hidden_size)
    extra_width = model.hidden_size_per_layer_input if layers.per_layer_inputs else 0
    extra = _per_layer_inputs(b, model, x, extra_width) if extra_width else None
    sizes = {layer.self_attn.layer_type: layer.self_attn.head_dim for layer in model.layers}
    angles = {kind: b.angles(model.rotary_emb, size, kind) for kind, size in sizes.items()}
    sources: dict[str, int] = {}
    for index, layer in enumerate(model.layers):
        attention, normed = layer.self_attn, norm(b, layer.input_layernorm, x)
        mixed = _attention(b, attention, normed, angles[attention.layer_type], index, sources)
        add_normed(b, x, mixed, attention.o_proj, layer.post_attention_layernorm)
        inner = gated(b, layer.mlp, norm(b, layer.pre_feedforward_layernorm, x))
        (update,) = b.linear(inner, b.layer(layer.mlp.down_proj))
        if layers.parallel_experts and layer.enable_moe_block:
            update = norm(b, layer.post_feedforward_layernorm_1, update)
            b.add(update, norm(b, layer.post_feedforward_layernorm_2, _experts(b, layer, x)))
        b.add(x, norm(b, layer.post_feedforward_layernorm, update))
        if extra:
            (gate,) = b.linear(x, b.layer(layer.per_layer_input_gate))
            inner = b.multiply(gate, b.columns(extra, index * extra_width, extra_width), b.activation(layer.act_fn))
            add_normed(b, x, inner, layer.per_layer_projection, layer.post_per_layer_input_norm)
        x = b.scale(x, layer.layer_scalar)
    return norm(b, model.norm, x)


def _per_layer_inputs(b: ModelBuilder, model: Tracked, x: Buffer, width: int) -> Buffer:
    """A row has `width` values for each layer."""
    (projected,) = b.linear(x, b.layer(model.per_layer_model_projection))
    projected = b.activate(projected, "identity", after=model.per_layer_model_projection_scale)
    inputs = norm(b, model.per_layer_projection_norm, projected, width)
    b.add(inputs, b.embedding(model.embed_tokens_per_layer, inputs.width, "per_layer_inputs"))
    return b.activate(inputs, "identity", after=model.per_layer_input_scale)


def _attention(
    b: ModelBuilder, module: Tracked, x: Buffer, angles: Buffer, index: int, sources: dict[str, int]
) -> Buffer:
    """`sources` has the layer whose keys and values are reused, for each type of layer."""
    check_attention(b, module, index)
    size, options = module.head_dim, window(b, module.config, index)
    # Without a projection of their own, the values start as the keys.
    projections = [module.q_proj] if module.is_kv_shared_layer else [module.q_proj, module.k_proj, module.v_proj]
    queries, *others = b.linear(x, *(b.layer(each) for each in projections if each is not None))
    b.rope(queries := norm(b, module.q_norm, queries, size), angles, size)
    if module.is_kv_shared_layer:
        return b.shared_attention(queries, sources[module.layer_type], module.scaling, **options)
    if module.store_full_length_kv:
        sources[module.layer_type] = index
    b.rope(keys := norm(b, module.k_norm, others[0], size), angles, size)
    return b.attention(queries, keys, norm(b, module.v_norm, others[-1], size), index, size, module.scaling, **options)


def _experts(b: ModelBuilder, layer: Tracked, x: Buffer) -> Buffer:
    router, scores = layer.router, b.layer(layer.router.proj)
    router_input = b.activate(b.scale(norm(b, router.norm, x), router.scale), "identity", after=router.scalar_root_size)
    normed = norm(b, layer.pre_feedforward_layernorm_2, x)
    total = b.activate(normed, "identity", after=0)
    gate_up, down = expert_stacks(b, layer.experts, scores.shape[0])
    b.add_experts(
        total,
        normed,
        scores,
        gate_up,
        down,
        router.config.top_k_experts,
        activation=b.activation(layer.experts.act_fn),
        router_input=router_input,
        scales=router.per_expert_scale,
    )
    return total
