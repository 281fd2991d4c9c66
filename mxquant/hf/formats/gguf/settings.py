"""A transformers config as GGUF's keys, and back."""

import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from mxquant._messages import listing
from mxquant.hf.families import Family
from mxquant.hf.formats.gguf import features, rope, sampling
from mxquant.hf.formats.gguf.architectures import HEAD, SUPPORTED
from mxquant.hf.formats.gguf.container import ARCHITECTURE, Blob, Metadata
from mxquant.hf.formats.gguf.keys import Keys, head_size, is_float

# Our own keys. They keep what llama.cpp's cannot say, such as the dtype and the defaults of `generate`.
CONFIG, GENERATION_CONFIG, FINGERPRINT = "mxquant.config", "mxquant.generation_config", "mxquant.fingerprint"
ROPE_CHECKSUM = "mxquant.rope_checksum"  # of `rope.TENSORS`, which CONFIG repeats too

_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_MULTIPLIER_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_HEAD_SIZE_KEYS = ("attention.key_length", "attention.value_length")
# Keys of other tools that leave llama.cpp's results alone, with the value that they must have. None allows any.
_NEUTRAL_KEYS: dict[str, Any] = {
    **{
        f"rope.scaling.yarn_{name}": None
        for name in ("beta_fast", "beta_slow", "attn_factor", "ext_factor", "truncate")
    },
    **dict.fromkeys(("rope.scaling.finetuned", "attention.causal"), True),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_feed_forward_length"), 0),
    **dict.fromkeys(("tensor_data_layout", "attention.layer_norm_epsilon")),
}


def fingerprint(metadata: Metadata) -> int:
    """A checksum of the keys that our own records repeat. It shows whether they were edited afterwards."""
    prefixes = f"{metadata.get(ARCHITECTURE)}.", sampling.PREFIX
    values = [metadata[key] for key in sorted(metadata) if key.startswith(prefixes) or key.endswith("token_id")]
    values = [np.float32(value).item() if type(value) is float else np.asarray(value).tolist() for value in values]
    return zlib.crc32(repr(values).encode())


def rope_checksum(blobs: dict[str, Blob]) -> int:
    return zlib.crc32(b"".join(blobs[name].read().tobytes() for name in rope.TENSORS if name in blobs))


def is_rewritten(key: str, source: Metadata) -> bool:
    """Whether this key of a file became a part of the config, from which `to_keys` writes it again."""
    architecture, _, name = key.partition(".")
    ignored = SUPPORTED[model_type(source)].gguf.ignored_keys
    return architecture == source[ARCHITECTURE] and name not in (*_NEUTRAL_KEYS, *ignored)


def _config_names(family: Family) -> dict[str, str]:
    """The family's keys that are copies of a setting, with the config's name for each."""
    experts = _EXPERT_KEYS if family.layers.router else {}
    names = {**_KEYS, **experts, **(_MULTIPLIER_KEYS if family.layers.multipliers else {}), **family.gguf.keys}
    return {key: name for key, name in names.items() if key not in family.gguf.ignored_keys}


def to_keys(config: Any, family: Family) -> tuple[Metadata, dict[str, Tensor]]:
    """The keys, and the tensors of RoPE's factors. Raises ValueError for a setting that llama.cpp would ignore."""
    gguf, first_layer = family.gguf, config.per_layer_config[0]
    _check_assumptions(first_layer, family)
    keys = {key: getattr(first_layer, name) for key, name in _config_names(family).items()}
    keys |= dict.fromkeys(_HEAD_SIZE_KEYS, head_size(first_layer))
    for feature in features.of(family):
        keys |= feature.write(config, family)
    rope_keys, tensors = rope.to_keys(config, family)
    keys = {f"{gguf.name}.{key}": float(value) if is_float(key) else value for key, value in (keys | rope_keys).items()}
    return {ARCHITECTURE: gguf.name, **keys}, tensors


def _check_assumptions(config: Any, family: Family) -> None:
    """Raise for a setting that differs from what llama.cpp has built in."""
    gguf = family.gguf
    if family.layers.gelu:
        if config.hidden_activation not in ("gelu_pytorch_tanh", "gelu_new"):
            raise ValueError(
                f"llama.cpp's {gguf.name} has tanh GELU, not hidden_activation={config.hidden_activation!r}"
            )
    elif config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"llama.cpp's {gguf.name} has SiLU, not hidden_act={config.hidden_act!r}")
    for name, value in gguf.fixed.items():
        if (found := getattr(config, name)) != value:
            raise ValueError(f"llama.cpp's {gguf.name} always has {name}={value}, and this model has {found}")
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise ValueError(f"llama.cpp's {gguf.name} has causal attention, and this model's is bidirectional")
    if gguf.derives_head_dim and head_size(config) * config.num_attention_heads != config.hidden_size:
        raise ValueError(f"llama.cpp's {gguf.name} needs head_dim to be hidden_size / num_attention_heads")


def model_type(metadata: Metadata) -> str:
    """transformers' model type for a file. Raises ValueError if it has another architecture."""
    name = metadata.get(ARCHITECTURE)
    kinds = [kind for kind, family in SUPPORTED.items() if family.gguf.name == name]
    if not kinds:
        known = ", ".join(dict.fromkeys(family.gguf.name for family in SUPPORTED.values()))
        raise ValueError(f"its architecture is {name!r:.60}, and mxquant reads {known}")
    if (purpose := metadata.get("general.type", "model")) != "model":
        raise ValueError(f"its general.type is {purpose!r:.60}, so it holds no whole model")
    if any(".hadamard." in key for key in metadata):
        raise ValueError("its weights are stored under a Hadamard rotation that mxquant does not read")
    # Mixtral has Llama's name, and OLMo 3 has OLMo 2's.
    has_experts, has_window = (bool(metadata.get(f"{name}.{key}")) for key in ("expert_count", features.WINDOW))

    def fit(family: Family) -> tuple[bool, bool]:
        return bool(family.layers.router) == has_experts, bool(family.gguf.window_period) == has_window

    return max(kinds, key=lambda kind: fit(SUPPORTED[kind]))


def from_keys(
    metadata: Metadata, names: Collection[str], vocab_size: int, factors: dict[str, Tensor]
) -> dict[str, Any]:
    """What config.json would hold for a file with these keys, tensor names and `rope.TENSORS`."""
    kind, keys = model_type(metadata), Keys(metadata)
    family, heads = SUPPORTED[kind], keys.number("attention.head_count")
    # The last blocks may be for multi-token prediction, which transformers does not run.
    layers = keys.number("block_count") - (keys.optional("nextn_predict_layers") or 0)
    if not 0 < layers <= len(names):
        raise ValueError(f"it declares {layers} layers, and has {len(names)} tensors")
    hidden_size = keys.number("embedding_length")
    size = keys.number(_HEAD_SIZE_KEYS[0], hidden_size // heads)
    if keys.number(_HEAD_SIZE_KEYS[1], size) != size:
        raise ValueError(f"{listing(_HEAD_SIZE_KEYS)} differ, which transformers' {family.prefix} cannot do")
    config = {
        "model_type": kind,
        "architectures": [f"{family.prefix}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "head_dim": size,
        "vocab_size": keys.number("vocab_size", vocab_size),
        "max_position_embeddings": keys.number("context_length"),
        "pad_token_id": None,
        "tie_word_embeddings": HEAD not in names,
        "attention_bias": "blk.0.attn_output.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
        "qkv_bias": "blk.0.attn_q.bias" in names,
        **family.gguf.fixed,
    }
    for feature in features.of(family):
        config |= feature.read(keys, config, names, family)
    copied = {key: name for key, name in _config_names(family).items() if name not in config}
    config |= {name: keys.number(key, {"attention.head_count_kv": heads}.get(key)) for key, name in copied.items()}
    rope.from_keys(keys, config, size, factors, family)
    left = {key: value for key, value in keys.left.items() if key not in family.gguf.ignored_keys}
    if unknown := [keys.prefix + key for key, value in left.items() if not _is_neutral(key, value)]:
        raise ValueError(f"mxquant cannot apply {listing(unknown)}, which may change what llama.cpp computes")
    return config


def _is_neutral(key: str, value: Any) -> bool:
    return key in _NEUTRAL_KEYS and (_NEUTRAL_KEYS[key] is None or np.array_equal(value, _NEUTRAL_KEYS[key]))
