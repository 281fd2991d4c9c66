"""The table of model families, by transformers' `model_type`. `record` explains the fields."""

from mxquant.hf.families.record import ExpertStacks, Family, Gguf, Layers, Wrapper

__all__ = ["FAMILIES", "ExpertStacks", "Family", "Gguf", "family_of"]

_QWEN_EXPERT_KEYS = {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_SHARED_EXPERT_KEYS = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}
_MLP, _NO_BIAS = ("ffn_",), {"attention_bias": False}
_ONLY_EXPERT_LAYERS = {"mlp_only_layers": [], "decoder_sparse_step": 1}
_OLMO = Layers(norms="after", projection_norms=True, norms_keep_dtype=True)
_GEMMA = Layers(
    "by type", norms="both", head_norms=True, gelu=True, rope_by_type=True, soft_cap=True, norms_keep_dtype=True
)
_QWEN3_5 = Layers(norms_add_one=True, head_norms=True, partial_rope=True, delta_rule=True, norms_keep_dtype=True)

_LLAMA_FILE = Gguf("llama", paired_rope=True, rope_factors="any")
_OLMO_FILE = Gguf(
    "olmo2", fixed=_NO_BIAS, derives_head_dim=True, needs_head=True, no_nvfp4=(*_MLP, "attn_q", "attn_k", "attn_v")
)
_GEMMA4_FILE = Gguf(
    "gemma4",
    _WINDOW_KEYS,
    _NO_BIAS,
    rope_factors="proportional",
    sliding_rope_base=True,
    window_period="listed",
    soft_cap=30.0,
    no_nvfp4=("inp_gate", "proj", "ffn_down_exps"),
)
_QWEN3_5_FILE = Gguf("qwen35", fixed=_NO_BIAS, mlp_norm_name="post_attention_norm")

FAMILIES = {
    "llama": Family("Llama", Layers(), _LLAMA_FILE),
    "mistral": Family("Mistral", Layers("all"), _LLAMA_FILE, wrapper=Wrapper("Mistral3")),
    "mixtral": Family("Mixtral", Layers("all", router="gate"), _LLAMA_FILE),
    "qwen2": Family("Qwen2", Layers("by type"), Gguf("qwen2", derives_head_dim=True, no_nvfp4=_MLP)),
    "qwen2_moe": Family(
        "Qwen2Moe",
        Layers("by type", router="gate", optional_renormalization=True, shared_expert=True),
        Gguf(
            "qwen2moe",
            fixed=_ONLY_EXPERT_LAYERS | {"norm_topk_prob": False},
            keys=_QWEN_EXPERT_KEYS | _SHARED_EXPERT_KEYS,
            derives_head_dim=True,
            needs_head=True,
            no_nvfp4=_MLP,
        ),
    ),
    "qwen3": Family("Qwen3", Layers("by type", head_norms=True), Gguf("qwen3", fixed=_NO_BIAS)),
    "qwen3_moe": Family(
        "Qwen3Moe",
        Layers("all", head_norms=True, router="gate", optional_renormalization=True),
        Gguf("qwen3moe", _QWEN_EXPERT_KEYS, _ONLY_EXPERT_LAYERS | {"norm_topk_prob": True, "attention_bias": False}),
    ),
    "granite": Family("Granite", Layers(multipliers=True), _LLAMA_FILE._replace(name="granite", no_nvfp4=_MLP)),
    "granitemoe": Family(
        "GraniteMoe",
        Layers(multipliers=True, mlp="block_sparse_moe", router="router"),
        _LLAMA_FILE._replace(name="granitemoe", no_nvfp4=_MLP),
    ),
    "gpt_oss": Family(
        "GptOss",
        Layers("by type", router="router", sinks=True, clamped_experts=True, norms_keep_dtype=True),
        Gguf(
            "gpt-oss",
            keys=_WINDOW_KEYS | {"expert_feed_forward_length": "intermediate_size"},
            fixed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
            window_period=2,
            yarn_truncates=False,
            needs_head=True,
            no_nvfp4=_MLP,
            mlp_norm_name="post_attention_norm",
        ),
    ),
    "smollm3": Family(
        "SmolLM3",
        Layers("by type", skips_rope=True),
        Gguf("smollm3", fixed=_NO_BIAS | {"mlp_bias": False}, paired_rope=True, no_nvfp4=_MLP),
    ),
    "olmo2": Family("Olmo2", _OLMO, _OLMO_FILE),
    "olmo3": Family(
        "Olmo3", _OLMO._replace(windows="by type", rope_by_type=True), _OLMO_FILE._replace(window_period=4)
    ),
    "phi3": Family(
        "Phi3",
        Layers("all", joined_projections=True, partial_rope=True),
        Gguf(
            "phi3", ignored_keys=(*_WINDOW_KEYS,), rope_factors="long and short", derives_head_dim=True, no_nvfp4=_MLP
        ),
    ),
    "ministral3": Family(
        "Ministral3",
        Layers("all", query_temperature=True),
        _LLAMA_FILE._replace(name="mistral3", no_nvfp4=_MLP),
        wrapper=Wrapper("Mistral3"),
    ),
    "gemma3_text": Family(
        "Gemma3",
        _GEMMA._replace(norms_add_one=True, query_scalar=True, image_attention="all"),
        Gguf("gemma3", fixed=_NO_BIAS, sliding_rope_base=True, window_period=6, no_nvfp4=_MLP),
        wrapper=Wrapper("Gemma3", overrides={"final_logit_softcapping": None}),
    ),
    "gemma4_text": Family(
        "Gemma4",
        _GEMMA._replace(shared_keys=True, image_attention="sliding", per_layer_inputs=True, parallel_experts=True),
        _GEMMA4_FILE,
        program="gemma4",
        wrapper=Wrapper("Gemma4"),
    ),
    "gemma4_unified_text": Family(
        "Gemma4Unified",
        _GEMMA._replace(shared_keys=True, image_attention="sliding"),
        _GEMMA4_FILE,
        program="gemma4",
        wrapper=Wrapper("Gemma4Unified"),
    ),
    "qwen3_5_text": Family("Qwen3_5", _QWEN3_5, _QWEN3_5_FILE, program="qwen3_5", wrapper=Wrapper("Qwen3_5")),
    "qwen3_5_moe_text": Family(
        "Qwen3_5Moe",
        _QWEN3_5._replace(router="gate", shared_expert=True),
        _QWEN3_5_FILE._replace(
            name="qwen35moe", keys=_QWEN_EXPERT_KEYS | _SHARED_EXPERT_KEYS, ignored_keys=("feed_forward_length",)
        ),
        program="qwen3_5",
        wrapper=Wrapper("Qwen3_5Moe"),
    ),
    "llama4_text": Family(expert_stacks=ExpertStacks(transposed=True, in_transformers=True)),
}
# These two fields are set by lists, since many of the families that have them need no other field.
_STACKED = ("gemma4_text", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared", "qwen3_vl_moe_text")
FAMILIES |= {kind: FAMILIES.get(kind, Family())._replace(expert_stacks=ExpertStacks()) for kind in _STACKED}
_KEPT_BY_MLX = (
    *("cohere", "cohere2", "ernie4_5", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe", "gpt_oss", "granite"),
    *("granitemoe", "helium", "hunyuan_v1_dense", "llama", "ministral3", "mistral", "mixtral", "olmo2", "olmoe"),
    *("phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
FAMILIES |= {kind: FAMILIES.get(kind, Family())._replace(mlx_keeps_weights=True) for kind in _KEPT_BY_MLX}


def family_of(model_type: object) -> Family:
    """The record for a `model_type`, or one that supports nothing."""
    return FAMILIES.get(str(model_type), Family())
