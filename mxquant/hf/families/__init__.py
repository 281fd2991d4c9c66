"""The table of model families, by transformers' `model_type`. `record` explains the fields."""

from mxquant.hf.families.record import ExpertStacks, Family, Gguf, Layers

__all__ = ["FAMILIES", "ExpertStacks", "Family", "Gguf", "family_of"]

_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERT_KEYS = _EXPERT_KEYS | {
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ONLY_EXPERT_LAYERS = {"mlp_only_layers": [], "decoder_sparse_step": 1}
_MLX_ONLY = (
    *("cohere", "cohere2", "ernie4_5", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe", "helium"),
    *("hunyuan_v1_dense", "ministral3", "olmo2", "olmoe", "phi", "phi3", "seed_oss", "smollm3", "stablelm"),
    "starcoder2",
)
_STACKS_ONLY = ("gemma4_text", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "qwen3_vl_moe_text")


def _supported(prefix: str, layers: Layers, gguf: Gguf, expert_stacks: ExpertStacks | None = None) -> Family:
    """A family that is fused, written to and read from GGUF, and read from MLX."""
    return Family(prefix, layers, fusable=True, gguf=gguf, expert_stacks=expert_stacks, mlx_keeps_weights=True)


FAMILIES = {
    "llama": _supported("Llama", Layers(), Gguf("llama", llama_rope=True)),
    "mistral": _supported("Mistral", Layers("all"), Gguf("llama", llama_rope=True)),
    "mixtral": _supported("Mixtral", Layers("all", router="gate"), Gguf("llama", keys=_EXPERT_KEYS, llama_rope=True)),
    "qwen2": _supported("Qwen2", Layers("by type"), Gguf("qwen2", square_attention=True)),
    "qwen2_moe": _supported(
        "Qwen2Moe",
        Layers("by type", router="gate", optional_renormalization=True, shared_expert=True),
        Gguf(
            "qwen2moe",
            fixed=_ONLY_EXPERT_LAYERS | {"norm_topk_prob": False},
            keys=_QWEN_EXPERT_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
            square_attention=True,
            needs_head=True,
        ),
    ),
    "qwen3": _supported("Qwen3", Layers("by type", head_norms=True), Gguf("qwen3", fixed={"attention_bias": False})),
    "qwen3_moe": _supported(
        "Qwen3Moe",
        Layers("all", head_norms=True, router="gate", optional_renormalization=True),
        Gguf(
            "qwen3moe",
            fixed=_ONLY_EXPERT_LAYERS | {"norm_topk_prob": True, "attention_bias": False},
            keys=_QWEN_EXPERT_KEYS,
        ),
    ),
    "granite": _supported("Granite", Layers(multipliers=True), Gguf("granite", keys=_GRANITE_KEYS, llama_rope=True)),
    "granitemoe": _supported(
        "GraniteMoe",
        Layers(multipliers=True, mlp="block_sparse_moe", router="router"),
        Gguf("granitemoe", keys=_GRANITE_KEYS | _EXPERT_KEYS, llama_rope=True),
        ExpertStacks(),
    ),
    "gpt_oss": _supported(
        "GptOss",
        Layers("by type", router="router", sinks=True, clamped_experts=True, norms_keep_dtype=True),
        Gguf(
            "gpt-oss",
            fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
            keys=_EXPERT_KEYS
            | {"expert_feed_forward_length": "intermediate_size", "attention.sliding_window": "sliding_window"},
            yarn_truncates=False,
            needs_head=True,
            mlp_norm_name="post_attention_norm",
        ),
    ),
    "llama4_text": Family(expert_stacks=ExpertStacks(transposed=True, in_transformers=True)),
    **dict.fromkeys(_STACKS_ONLY, Family(expert_stacks=ExpertStacks())),
    **dict.fromkeys(_MLX_ONLY, Family(mlx_keeps_weights=True)),
}


def family_of(model_type: object) -> Family:
    """The record for a `model_type`, or one that supports nothing."""
    return FAMILIES.get(str(model_type), Family())
