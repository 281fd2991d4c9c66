"""The table of model families, by transformers' `model_type`. `record` explains the fields."""

from mxquant.hf.families.record import ExpertStacks, Family, Gguf, Layers, Wrapper

__all__ = ["FAMILIES", "ExpertStacks", "Family", "Gguf", "family_of"]

_QWEN_EXPERT_KEYS = {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_ONLY_EXPERT_LAYERS = {"mlp_only_layers": [], "decoder_sparse_step": 1}
_MLX_ONLY = (
    *("cohere", "cohere2", "ernie4_5", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe", "helium"),
    *("hunyuan_v1_dense", "ministral3", "olmo2", "olmoe", "phi", "phi3", "seed_oss", "smollm3", "stablelm"),
    "starcoder2",
)
_STACKS_ONLY = ("gemma4_text", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "qwen3_vl_moe_text")
_OLMO = Layers(norms="after", projection_norms=True, norms_keep_dtype=True)
_GEMMA = Layers(
    "by type", norms="both", head_norms=True, gelu=True, rope_by_type=True, soft_cap=True, norms_keep_dtype=True
)
_QWEN3_5 = Layers(norms_add_one=True, head_norms=True, partial_rope=True, delta_rule=True, norms_keep_dtype=True)

FAMILIES = {
    "llama": Family("Llama", Layers(), Gguf("llama", llama_rope=True), mlx_keeps_weights=True),
    "mistral": Family(
        "Mistral",
        Layers("all"),
        Gguf("llama", llama_rope=True),
        wrapper=Wrapper("Mistral3"),
        mlx_keeps_weights=True,
    ),
    "mixtral": Family(
        "Mixtral",
        Layers("all", router="gate"),
        Gguf("llama", llama_rope=True),
        mlx_keeps_weights=True,
    ),
    "qwen2": Family(
        "Qwen2",
        Layers("by type"),
        Gguf("qwen2", derives_head_dim=True, mlp_takes_nvfp4=False),
        mlx_keeps_weights=True,
    ),
    "qwen2_moe": Family(
        "Qwen2Moe",
        Layers("by type", router="gate", optional_renormalization=True, shared_expert=True),
        Gguf(
            "qwen2moe",
            fixed=_ONLY_EXPERT_LAYERS | {"norm_topk_prob": False},
            keys=_QWEN_EXPERT_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
            derives_head_dim=True,
            needs_head=True,
            mlp_takes_nvfp4=False,
        ),
        mlx_keeps_weights=True,
    ),
    "qwen3": Family(
        "Qwen3",
        Layers("by type", head_norms=True),
        Gguf("qwen3", fixed={"attention_bias": False}),
        mlx_keeps_weights=True,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        Layers("all", head_norms=True, router="gate", optional_renormalization=True),
        Gguf("qwen3moe", _QWEN_EXPERT_KEYS, _ONLY_EXPERT_LAYERS | {"norm_topk_prob": True, "attention_bias": False}),
        mlx_keeps_weights=True,
    ),
    "granite": Family(
        "Granite",
        Layers(multipliers=True),
        Gguf("granite", llama_rope=True, mlp_takes_nvfp4=False),
        mlx_keeps_weights=True,
    ),
    "granitemoe": Family(
        "GraniteMoe",
        Layers(multipliers=True, mlp="block_sparse_moe", router="router"),
        Gguf("granitemoe", llama_rope=True, mlp_takes_nvfp4=False),
        mlx_keeps_weights=True,
        expert_stacks=ExpertStacks(),
    ),
    "gpt_oss": Family(
        "GptOss",
        Layers("by type", router="router", sinks=True, clamped_experts=True, norms_keep_dtype=True),
        Gguf(
            "gpt-oss",
            keys={"expert_feed_forward_length": "intermediate_size", "attention.sliding_window": "sliding_window"},
            fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
            yarn_truncates=False,
            needs_head=True,
            mlp_takes_nvfp4=False,
            mlp_norm_name="post_attention_norm",
        ),
        mlx_keeps_weights=True,
    ),
    "smollm3": Family("SmolLM3", Layers("by type", skips_rope=True)),
    "olmo2": Family("Olmo2", _OLMO),
    "olmo3": Family("Olmo3", _OLMO._replace(windows="by type", rope_by_type=True)),
    "phi3": Family("Phi3", Layers("all", joined_projections=True, partial_rope=True)),
    "ministral3": Family("Ministral3", Layers("all", query_temperature=True), wrapper=Wrapper("Mistral3")),
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA._replace(norms_add_one=True, query_scalar=True, image_attention="all"),
        wrapper=Wrapper("Gemma3", overrides={"final_logit_softcapping": None}),
    ),
    "gemma4_text": Family(
        "Gemma4",
        _GEMMA._replace(shared_keys=True, image_attention="sliding", per_layer_inputs=True, parallel_experts=True),
        program="gemma4:program",
        wrapper=Wrapper("Gemma4"),
    ),
    "gemma4_unified_text": Family(
        "Gemma4Unified",
        _GEMMA._replace(shared_keys=True, image_attention="sliding"),
        program="gemma4:program",
        wrapper=Wrapper("Gemma4Unified"),
    ),
    "qwen3_5_text": Family("Qwen3_5", _QWEN3_5, program="qwen3_5:program", wrapper=Wrapper("Qwen3_5")),
    "qwen3_5_moe_text": Family(
        "Qwen3_5Moe",
        _QWEN3_5._replace(router="gate", shared_expert=True),
        program="qwen3_5:program",
        wrapper=Wrapper("Qwen3_5Moe"),
    ),
    "llama4_text": Family(expert_stacks=ExpertStacks(transposed=True, in_transformers=True)),
}
# A family in one of these lists that is later given a record of its own keeps the list's setting.
FAMILIES |= {kind: FAMILIES.get(kind, Family())._replace(expert_stacks=ExpertStacks()) for kind in _STACKS_ONLY}
FAMILIES |= {kind: FAMILIES.get(kind, Family())._replace(mlx_keeps_weights=True) for kind in _MLX_ONLY}


def family_of(model_type: object) -> Family:
    """The record for a `model_type`, or one that supports nothing."""
    return FAMILIES.get(str(model_type), Family())
