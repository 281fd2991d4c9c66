"""Llama's pre-norm decoder, with the variations that a family's `Layers` record describes."""

import torch
from transformers.modeling_outputs import MoeModelOutputWithPast

from mxquant.engine import Buffer, Unfusable
from mxquant.hf.fusing.builder import ModelBuilder
from mxquant.hf.fusing.reading import Part


def program(b: ModelBuilder, model: Part) -> Buffer:
    config, layers = model.config, b.family.layers
    x = b.embedding(model.embed_tokens, config.hidden_size)
    if layers.multipliers:
        x = b.activate(x, "identity", after=model.embedding_multiplier)
    if layers.router:
        b.interface.output_class = MoeModelOutputWithPast
    angles = b.angles(model.rotary_emb, getattr(config, "head_dim", None) or x.width // config.num_attention_heads)
    for index, layer in enumerate(model.layers):
        factor = layer.residual_multiplier if layers.multipliers else 1
        mixed = attention(
            b, layer.self_attn, norm(b, layer.input_layernorm, x), angles, index, window(b, config, index)
        )
        b.add_linear(x, mixed, b.layer(layer.self_attn.o_proj), factor)
        block, normed = getattr(layer, layers.mlp), norm(b, layer.post_attention_layernorm, x)
        if layers.router and hasattr(block, layers.router):  # Qwen's mixtures may have some plain layers.
            add_mixture(b, x, block, normed, factor)
        else:
            b.add_linear(x, gated(b, block, normed), b.layer(block.down_proj), factor)
    return norm(b, model.norm, x)


def norm(b: ModelBuilder, module: Part, x: Buffer, size: int = 0) -> Buffer:
    if not b.family.layers.norms_keep_dtype:
        b.interface.dtypes &= {module.weight.dtype, torch.float32}
    return b.norm(x, module.weight, module.variance_epsilon, size)


def window(b: ModelBuilder, config: Part, index: int) -> int:
    """The sliding window of a layer, or 0."""
    windows = b.family.layers.windows
    slides = windows == "all" or (windows == "by type" and config.layer_types[index] == "sliding_attention")
    return (slides and config.sliding_window) or 0


def check_attention(b: ModelBuilder, module: Part, index: int) -> None:
    b.refuse_noise(module, "attention_dropout")
    if module.layer_idx != index or not module.is_causal:
        raise Unfusable(f"the attention of layer {index} is out of place or not causal")


def attention(b: ModelBuilder, module: Part, x: Buffer, angles: Buffer | None, index: int, window: int) -> Buffer:
    """The input of the output projection."""
    check_attention(b, module, index)
    size = module.head_dim
    queries, keys, values = b.linear(x, b.layer(module.q_proj), b.layer(module.k_proj), b.layer(module.v_proj))
    if b.family.layers.head_norms:
        queries, keys = norm(b, module.q_norm, queries, size), norm(b, module.k_norm, keys, size)
    if angles is not None:
        b.rope(queries, angles, size)
        b.rope(keys, angles, size)
    sinks = module.sinks if b.family.layers.sinks else None
    return b.attention(queries, keys, values, index, size, module.scaling, window=window, sinks=sinks)


def gated(b: ModelBuilder, mlp: Part, x: Buffer) -> Buffer:
    """The input of an MLP's down projection."""
    return b.gated(x, b.layer(mlp.gate_proj), b.layer(mlp.up_proj), b.activation(mlp.act_fn))


def add_mixture(b: ModelBuilder, residual: Buffer, block: Part, x: Buffer, factor: float = 1) -> None:
    layers, b.interface.has_experts = b.family.layers, True
    b.refuse_noise(block, "jitter_noise")
    if layers.shared_expert:
        (shared,) = b.linear(gated(b, block.shared_expert, x), b.layer(block.shared_expert.down_proj))
        (gate,) = b.linear(x, b.layer(block.shared_expert_gate))
        b.add(residual, b.multiply(gate, shared, "sigmoid"), factor)
    router, experts, clamped = getattr(block, str(layers.router)), block.experts, layers.clamped_experts
    if not clamped:
        b.expect(experts.act_fn, "SiLU", "SiLUActivation")
    scores = b.matrix(router.weight, router.bias if clamped else None)
    gate_up, down = (
        b.matrix(
            getattr(experts, name),
            getattr(experts, f"{name}_bias") if clamped else None,
            scores.shape[0],
            experts.is_transposed,
        )
        for name in ("gate_up_proj", "down_proj")
    )
    renormalize = router.norm_topk_prob if layers.optional_renormalization else True
    clamp = (experts.alpha, experts.limit) if clamped else None
    b.add_experts(residual, x, scores, gate_up, down, router.top_k, renormalize, factor, clamp)
