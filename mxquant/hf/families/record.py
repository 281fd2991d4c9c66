"""The fields of a family's record. Each default is what Llama has."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Layers(NamedTuple):
    """The structure of a decoder layer. `hf.fuse_` and the GGUF format both read it."""

    # Which layers have a sliding window: all of them, or those that `config.layer_types` names.
    windows: Literal["none", "all", "by type"] = "none"
    norms: Literal["before", "after", "both"] = "before"  # where attention and the MLP have their RMSNorms
    norms_add_one: bool = False  # an RMSNorm multiplies by 1 + weight; the delta rule's gated norm does not
    head_norms: bool = False  # each query and key head has an RMSNorm
    projection_norms: bool = False  # queries and keys have an RMSNorm over all their heads together
    joined_projections: bool = False  # `qkv_proj` and `gate_up_proj` each stand for several linear layers
    gelu: bool = False  # the activation is GELU's tanh approximation, not SiLU
    rope_by_type: bool = False  # `config.rope_parameters` has an entry for each type of layer
    partial_rope: bool = False  # RoPE rotates only the first `partial_rotary_factor` of a head
    skips_rope: bool = False  # layers with a 0 in `config.no_rope_layers` have no RoPE
    query_temperature: bool = False  # queries grow with the logarithm of their position, by `llama_4_scaling_beta`
    query_scalar: bool = False  # attention scores are divided by the root of `query_pre_attn_scalar`, not of `head_dim`
    soft_cap: bool = False  # logits may be capped by tanh at `final_logit_softcapping`
    # Head sizes differ by the type of layer, the last layers may reuse earlier keys and values, and values may be keys.
    shared_keys: bool = False
    per_layer_inputs: bool = False  # a second embedding table may give each layer an input of its own
    parallel_experts: bool = False  # a mixture of experts may run beside the MLP, with its own norms
    delta_rule: bool = False  # "linear_attention" layers are gated delta-rule layers, and attention has an output gate
    # The layers in which an image's tokens all see each other.
    image_attention: Literal["none", "sliding", "all"] = "none"
    multipliers: bool = False  # the config has factors for the embeddings and for each update of the residual stream
    mlp: str = "mlp"  # the layer's attribute for its MLP or its mixture of experts
    router: str | None = None  # the mixture's attribute for its router
    optional_renormalization: bool = False  # the router's `norm_topk_prob` decides; other routers always renormalize
    shared_expert: bool = False
    sinks: bool = False  # attention has a learned sink logit for each head
    clamped_experts: bool = False  # experts have a clamped SwiGLU and biases, and interleave their gate and up rows
    norms_keep_dtype: bool = False  # other norms promote their input's dtype with their weight's


class Gguf(NamedTuple):
    """How llama.cpp stores and computes the family."""

    name: str = ""  # `general.architecture`; a family without one is neither written nor read
    keys: Mapping[str, str] = {}  # GGUF keys beyond those that `Layers` implies, with the config's names for them
    fixed: Mapping[str, Any] = {}  # config settings for which llama.cpp has no key, with the values that it assumes
    ignored_keys: tuple[str, ...] = ()  # other tools write these, and llama.cpp does not apply them
    paired_rope: bool = False  # RoPE rotates adjacent pairs, not a head's halves
    # What llama.cpp takes tensors of factors for: any scaling of each frequency, LongRoPE, or frequencies of zero.
    rope_factors: Literal["none", "any", "long and short", "proportional"] = "none"
    sliding_rope_base: bool = False  # layers with a window have a RoPE base of their own, and the others' amplitude
    # By default, all but every nth layer has a window. With 0 none has, and with "listed" a key says which.
    window_period: int | Literal["listed"] = 0
    soft_cap: float = 0  # of the logits, if the file names none
    yarn_truncates: bool = True  # the family's published configs round the ends of YaRN's ramp
    derives_head_dim: bool = False  # llama.cpp takes head_dim to be hidden_size / num_attention_heads
    needs_head: bool = False  # the output head is stored even if it is tied
    no_nvfp4: tuple[str, ...] = ()  # some builds skip the tensor scale of weights with these parts in their names
    mlp_norm_name: str = "ffn_norm"


class ExpertStacks(NamedTuple):
    """For a family that is published with its experts in 3-D stacks, which compressed-tensors stores one by one."""

    transposed: bool = False  # a stack is [experts, inputs, outputs]
    in_transformers: bool = False  # transformers loads compressed-tensors into a linear layer for each matrix


class Wrapper(NamedTuple):
    """The multimodal model that holds the family's decoder as `model.language_model`, beside its own `lm_head`."""

    prefix: str  # of its class name, which ends in ForConditionalGeneration
    overrides: Mapping[str, Any] = {}  # settings of the text config that it ignores, with the values that it acts on


class Family(NamedTuple):
    """What mxquant knows about one `model_type`. Quantizing, saving and loading need no record."""

    prefix: str = ""  # of transformers' class names, such as "Llama"; fusing and GGUF need it
    layers: Layers = Layers()
    gguf: Gguf = Gguf()
    program: str = "llama"  # the module in hf/fusing/programs that builds the engine's program, or ""
    wrapper: Wrapper | None = None
    # mlx-lm rewrites some families' weights under the same names: it transposes GPT-2's, and adds 1 to Qwen3-Next's
    # norms. True means that it keeps the values, which tests/hf/published/mlx_architectures.py checks.
    mlx_keeps_weights: bool = False
    expert_stacks: ExpertStacks | None = None
