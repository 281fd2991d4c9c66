"""The parts of a decoder layer that families share, with the variations that their `Layers` records describe."""

import torch

from mxquant.engine import Buffer, Matrix, Unfusable
from mxquant.hf.fusing.builder import ModelBuilder
from mxquant.hf.fusing.masks import MaskRule
from mxquant.hf.fusing.reading import Tracked


def norm(b: ModelBuilder, module: Tracked, x: Buffer, size: int = 0) -> Buffer:
    layers, weight = b.family.layers, module.weight if getattr(module, "with_scale", True) else None
    if weight is not None and not layers.norms_keep_dtype:
        b.interface.dtypes &= {weight.dtype, torch.float32}
    epsilon = module.eps if layers.norms_add_one else module.variance_epsilon
    return b.norm(x, weight, epsilon, size, offset=layers.norms_add_one)


def window(b: ModelBuilder, config: Tracked, index: int) -> dict[str, int]:
    """The options of a layer's attention that say which tokens it sees."""
    layers = b.family.layers
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise Unfusable("the attention is not causal")
    kind = config.layer_types[index] if layers.windows == "by type" else None
    slides = layers.windows == "all" or kind == "sliding_attention"
    bidirectional = layers.image_attention == "all" or (layers.image_attention == "sliding" and slides)
    b.interface.masks[kind] = rule = MaskRule((slides and config.sliding_window) or 0, bidirectional)
    return rule._asdict()


def check_attention(b: ModelBuilder, module: Tracked, index: int) -> None:
    b.refuse_in_training(module, "attention_dropout")
    if module.layer_idx != index or not module.is_causal:
        raise Unfusable(f"the attention of layer {index} is out of place or not causal")


def gated(b: ModelBuilder, mlp: Tracked, x: Buffer) -> Buffer:
    """The input of an MLP's down projection."""
    if not b.family.layers.joined_projections:
        return b.gated(x, b.layer(mlp.gate_proj), b.layer(mlp.up_proj), b.activation(mlp.act_fn))
    both = b.layer(mlp.gate_up_proj)
    half = both.shape[0] // 2
    return b.gated(x, both.rows(0, half), both.rows(half, both.shape[0]), b.activation(mlp.activation_fn))


def add_feed_forward(b: ModelBuilder, residual: Buffer, block: Tracked, x: Buffer, factor: float = 1) -> None:
    """residual += factor * the output of an MLP or a mixture of experts."""
    layers = b.family.layers
    if not (layers.router and hasattr(block, layers.router)):  # Qwen's mixtures may have some plain layers.
        return b.add_linear(residual, gated(b, block, x), b.layer(block.down_proj), factor)
    b.refuse_in_training(block, "jitter_noise")
    if layers.shared_expert:
        (shared,) = b.linear(gated(b, block.shared_expert, x), b.layer(block.shared_expert.down_proj))
        (gate,) = b.linear(x, b.layer(block.shared_expert_gate))
        b.add(residual, b.multiply(gate, shared, "sigmoid"), factor)
    router, experts, clamped = getattr(block, layers.router), block.experts, layers.clamped_experts
    scores = b.matrix(router.weight, router.bias if clamped else None)
    renormalize = router.norm_topk_prob if layers.optional_renormalization else True
    clamp, activation = ((experts.alpha, experts.limit), "silu") if clamped else (None, b.activation(experts.act_fn))
    gate_up, down = expert_stacks(b, experts, scores.shape[0])
    return b.add_experts(residual, x, scores, gate_up, down, router.top_k, renormalize, factor, clamp, activation)


def expert_stacks(b: ModelBuilder, experts: Tracked, count: int) -> list[Matrix]:
    """The stack of gate and up projections, and that of down projections."""
    b.interface.has_experts, has_bias = True, b.family.layers.clamped_experts
    return [
        b.matrix(
            getattr(experts, name), getattr(experts, f"{name}_bias") if has_bias else None, count, experts.is_transposed
        )
        for name in ("gate_up_proj", "down_proj")
    ]


def add_normed(b: ModelBuilder, residual: Buffer, x: Buffer, projection: Tracked, module: Tracked) -> None:
    """residual += module(projection(x)), where the module is a norm."""
    b.add(residual, norm(b, module, b.linear(x, b.layer(projection))[0]))
