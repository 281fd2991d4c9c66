"""A tiny random model of each family, with the features of its published models switched on.

`FAMILIES` is keyed by the prefix of transformers' class names. Every window is 7 tokens, and rows are multiples of 64.
"""

import copy

import torch

BASE = dict(
    vocab_size=640,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    initializer_range=0.1,
    rms_norm_eps=1e-3,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=None,
)
_MOE = dict(num_local_experts=4, num_experts_per_tok=2)
_QWEN_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
_GRANITE = dict(embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.4, logits_scaling=2.0)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "original_max_position_embeddings": 16}
_PLAIN = {"rope_type": "default", "rope_theta": 100.0}
_GEMMA = dict(head_dim=32, sliding_window=7, final_logit_softcapping=3.0)
_GEMMA4 = dict(
    _GEMMA,
    num_hidden_layers=4,
    layer_types=[_SLIDING, _FULL] * 2,
    global_head_dim=64,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    rope_parameters={
        _SLIDING: _PLAIN,
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
    },
)
_QWEN3_5 = dict(
    layer_types=["linear_attention", _FULL],
    head_dim=64,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    rope_parameters=_PLAIN | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
)
FAMILIES = {
    "Llama": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "Mistral": dict(head_dim=32),
    "Mixtral": _MOE,
    "Qwen2": {},
    "Qwen2Moe": dict(_QWEN_MOE, shared_expert_intermediate_size=192, tie_word_embeddings=True),
    "Qwen3": dict(head_dim=32),
    "Qwen3Moe": dict(_QWEN_MOE, norm_topk_prob=True),
    "Granite": _GRANITE,
    "GraniteMoe": dict(_GRANITE, **_MOE, tie_word_embeddings=True),
    "GptOss": dict(_MOE, head_dim=16, sliding_window=7, rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    "SmolLM3": dict(num_hidden_layers=4),  # Every fourth layer has no RoPE.
    "Olmo2": {},
    "Olmo3": dict(sliding_window=7, layer_types=[_SLIDING, _FULL], rope_parameters={_SLIDING: _PLAIN, _FULL: _YARN}),
    "Phi3": dict(
        original_max_position_embeddings=16,  # Longer sequences use the long factors.
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "factor": 32.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.0, 1.25, 1.25, 1.5, 2.0],
            "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    ),
    "Ministral3": dict(
        head_dim=32,
        tie_word_embeddings=True,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    ),
    "Gemma3": dict(
        _GEMMA,
        query_pre_attn_scalar=32,
        layer_types=[_SLIDING, _FULL],
        rope_parameters={_SLIDING: _PLAIN, _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1000.0}},
    ),
    "Gemma4": dict(
        _GEMMA4,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=640,
        hidden_size_per_layer_input=64,
        pad_token_id=2,  # It gives the per-layer inputs of an image.
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=64,
    ),
    "Gemma4Unified": dict(_GEMMA4, num_hidden_layers=2, layer_types=[_SLIDING, _FULL]),
    "Qwen3_5": dict(_QWEN3_5, tie_word_embeddings=True),
    "Qwen3_5Moe": dict(_QWEN3_5, **_QWEN_MOE, shared_expert_intermediate_size=192),
}

IMAGE = 639  # the token that stands for a part of an image
_TOWER = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
_QWEN_TOWER = dict(hidden_size=64, intermediate_size=128, depth=1, num_heads=2, patch_size=4, out_hidden_size=64)
_QWEN_TOKENS = dict(video_token_id=638, vision_start_token_id=637, vision_end_token_id=636)
# For each family with a multimodal wrapper: the wrapper's prefix, its vision config and its other settings.
WRAPPERS = {
    "Ministral3": ("Mistral3", dict(_TOWER, model_type="pixtral", image_size=16), {}),
    "Gemma3": ("Gemma3", dict(_TOWER, image_size=16, vision_use_head=False), dict(mm_tokens_per_image=4)),
    "Gemma4": (
        "Gemma4",
        dict(_TOWER, num_key_value_heads=2, head_dim=32, pooling_kernel_size=2, position_embedding_size=8),
        {},
    ),
    "Qwen3_5": ("Qwen3_5", dict(_QWEN_TOWER, num_position_embeddings=16), _QWEN_TOKENS),
    "Qwen3_5Moe": ("Qwen3_5Moe", dict(_QWEN_TOWER, num_position_embeddings=16), _QWEN_TOKENS),
}


def dense_model(family, dtype=torch.float32, multimodal=False, **changes):
    """The causal language model, or its multimodal wrapper. `changes` apply to the language model's config."""
    import transformers

    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(**copy.deepcopy(BASE | FAMILIES[family] | changes))
    if multimodal:
        prefix, vision, others = copy.deepcopy(WRAPPERS[family])
        model_class = getattr(transformers, f"{prefix}ForConditionalGeneration")
        others |= {"image_token_id": IMAGE, "tie_word_embeddings": config.tie_word_embeddings}
        config = model_class.config_class(text_config=config, vision_config=vision, **others)
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=dtype).eval()
    # Norms and scalars start as ones and biases as zeros, which would hide mistakes.
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for tensor in *model.parameters(), *scalars:
        if not tensor.is_meta and (tensor.dim() == 1 or not tensor.any()):
            tensor.data += 0.2 * torch.randn_like(tensor)
    for name, tensor in model.named_parameters():
        if name.endswith("A_log"):  # The state would otherwise forget everything within a token or two.
            tensor.data -= 4
        elif name.endswith("q_norm.weight") and "Gemma4" in family:  # Its scores are not divided by the head size.
            tensor.data /= 4
        elif name.endswith("model.norm.weight") and "Gemma" in family:  # A tied head would repeat the last token.
            tensor.data = torch.randn_like(tensor) - int(family == "Gemma3")
    return model


@torch.no_grad()
def long_logits(model):
    """For a sequence that is longer than every window and every original context."""
    return model(torch.arange(3, 43)[None]).logits


def image_prompt(family):
    """The arguments of a wrapper's `forward` or `generate` for text around an image of four tokens."""
    ids = torch.tensor([[5, 6, 7, *[IMAGE] * 4, *range(10, 20)]])
    is_image, pixels = (ids == IMAGE).long(), torch.linspace(-30, 30, 768).sin()
    if family == "Ministral3":
        image = dict(pixel_values=pixels.view(1, 3, 16, 16), image_sizes=torch.tensor([[16, 16]]))
    elif family == "Gemma3":
        image = dict(pixel_values=pixels.view(1, 3, 16, 16), token_type_ids=is_image)
    elif family == "Gemma4":
        positions = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        image = dict(pixel_values=pixels.view(1, 16, 48), image_position_ids=positions, mm_token_type_ids=is_image)
    else:
        grid = torch.tensor([[1, 4, 4]])
        image = dict(pixel_values=pixels.view(16, 48).repeat(1, 2), image_grid_thw=grid, mm_token_type_ids=is_image)
    return {"input_ids": ids, **image}
