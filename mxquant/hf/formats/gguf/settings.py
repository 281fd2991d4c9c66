"""A transformers config as GGUF's keys, and back."""

import math
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, yarn_get_mscale

from mxquant._messages import listing
from mxquant.hf.families import Family, Gguf
from mxquant.hf.formats.gguf import sampling
from mxquant.hf.formats.gguf.architectures import HEAD, SUPPORTED
from mxquant.hf.formats.gguf.container import ARCHITECTURE, Blob, Metadata

ROPE_FACTORS = "rope_freqs.weight"  # a tensor that divides each frequency
# Our own keys. They keep what llama.cpp's cannot say, such as the dtype and the defaults of `generate`.
CONFIG, GENERATION_CONFIG, FINGERPRINT = "mxquant.config", "mxquant.generation_config", "mxquant.fingerprint"
ROPE_CHECKSUM = "mxquant.rope_checksum"  # of ROPE_FACTORS, which CONFIG repeats too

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
_HEAD_SIZE_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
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


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def fingerprint(metadata: Metadata) -> int:
    """A checksum of the keys that our own records repeat. It shows whether they were edited afterwards."""
    prefixes = f"{metadata.get(ARCHITECTURE)}.", sampling.PREFIX
    values = [metadata[key] for key in sorted(metadata) if key.startswith(prefixes) or key.endswith("token_id")]
    values = [np.float32(value).item() if type(value) is float else np.asarray(value).tolist() for value in values]
    return zlib.crc32(repr(values).encode())


def rope_checksum(blobs: dict[str, Blob]) -> int:
    return zlib.crc32(blobs[ROPE_FACTORS].read().tobytes()) if ROPE_FACTORS in blobs else 0


def is_rewritten(key: str, source: Metadata) -> bool:
    """Whether this key of a file became a part of the config, from which `to_keys` writes it again."""
    architecture, _, name = key.partition(".")
    return architecture == source[ARCHITECTURE] and name not in _NEUTRAL_KEYS


def _config_names(family: Family) -> dict[str, str]:
    """The family's keys that are copies of a setting, with the config's name for each."""
    experts = _EXPERT_KEYS if family.layers.router else {}
    return {**_KEYS, **experts, **(_MULTIPLIER_KEYS if family.layers.multipliers else {}), **family.gguf.keys}


def to_keys(config: Any, family: Family) -> tuple[Metadata, Tensor | None]:
    """The keys, and ROPE_FACTORS if it is needed. Raises ValueError for a setting that llama.cpp would ignore."""
    gguf = family.gguf
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"llama.cpp's {gguf.name} has SiLU, not hidden_act={config.hidden_act!r}")
    for name, value in gguf.fixed.items():
        if (found := getattr(config, name)) != value:
            raise ValueError(f"llama.cpp's {gguf.name} always has {name}={value}, and this model has {found}")
    if gguf.derives_head_dim and head_size(config) * config.num_attention_heads != config.hidden_size:
        raise ValueError(f"llama.cpp's {gguf.name} needs head_dim to be hidden_size / num_attention_heads")
    _check_windows(config, family)
    keys = {key: getattr(config, name) for key, name in _config_names(family).items()}
    keys |= dict.fromkeys(_HEAD_SIZE_KEYS, head_size(config))
    rope, factors = _rope_keys(config, gguf)
    keys = {f"{gguf.name}.{key}": float(value) if _is_float(key) else value for key, value in (keys | rope).items()}
    return {ARCHITECTURE: gguf.name, **keys}, factors


def _is_float(key: str) -> bool:
    return key.endswith(("scale", "epsilon", "base", "factor", "scale_linear"))


def _check_windows(config: Any, family: Family) -> None:
    """llama.cpp has a sliding window only in a family that has a key for it, and then in every other layer."""
    length, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
    slides = [family.layers.windows == "all"]
    if family.layers.windows == "by type":
        slides = [kind == "sliding_attention" for kind in config.layer_types]
    if "attention.sliding_window" in family.gguf.keys:
        if not window or slides != [index % 2 == 0 for index in range(len(slides))]:
            raise ValueError(f"llama.cpp's {family.gguf.name} has a sliding window in layers 0, 2, 4 and so on")
    elif any(slides) and window and window < length:
        raise ValueError(
            f"llama.cpp's {family.gguf.name} has no sliding window, and this model has one of {window} tokens. "
            f"To export it for contexts no longer than that, set max_position_embeddings to {window} in its config"
        )


def _rope_keys(config: Any, gguf: Gguf) -> tuple[Metadata, Tensor | None]:
    rope = config.rope_parameters
    kind, keys = rope["rope_type"], {"rope.freq_base": rope["rope_theta"]}
    if kind in ("default", "dynamic"):  # The latter scales only past the context length.
        return keys, None
    if kind == "linear":
        return keys | {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}, None
    if kind in ("yarn", "llama3", "longrope"):
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        # llama.cpp's YaRN has fixed betas, and always rounds the ends of its ramp, though gpt-oss does not ask for it.
        usual_betas = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1)
        if kind == "yarn" and usual_betas and (rope.get("truncate", True) or not gguf.yarn_truncates):
            original = rope["original_max_position_embeddings"]
            factor = rope["factor"] or config.max_position_embeddings / original
            if not rope.get("truncate", True):  # llama.cpp's converter records this too.
                keys["rope.scaling.yarn_truncate"] = False
            return keys | {
                "rope.scaling.type": kind,
                "rope.scaling.factor": factor,
                "rope.scaling.original_context_length": original,
                "rope.scaling.attn_factor": amplitude / yarn_get_mscale(factor),  # on top of YaRN's own
            }, None
        # LongRoPE switches factors as a sequence grows, and llama.cpp by the size of its cache.
        if gguf.llama_rope and rope.get("short_factor") == rope.get("long_factor"):
            plain = rope["rope_theta"] ** -(torch.arange(len(frequencies), device="cpu") / len(frequencies))
            return keys | {"rope.scaling.attn_factor": amplitude}, plain / frequencies.cpu()
    raise ValueError(f"llama.cpp's {gguf.name} cannot scale RoPE as this model does: {rope!r:.200}")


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
    has_experts = bool(metadata.get(f"{name}.expert_count"))  # Llama and Mixtral share one name.
    return max(kinds, key=lambda kind: bool(SUPPORTED[kind].layers.router) == has_experts)


class _Keys:
    """The keys of a file's architecture, each taken once."""

    def __init__(self, metadata: Metadata) -> None:
        self.prefix = f"{metadata[ARCHITECTURE]}."
        self.left = {key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)}

    def number(self, key: str, default: Any = None) -> Any:
        if (value := self.left.pop(key, default)) is None:
            raise ValueError(f"it has no {self.prefix}{key}")
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) not in ((int, float) if _is_float(key) else (int,)) or not 0 < value < math.inf:
            raise ValueError(f"{self.prefix}{key} must be one positive number, not {value!r:.60}")
        return value


def from_keys(metadata: Metadata, names: Collection[str], vocab_size: int, factors: Tensor | None) -> dict[str, Any]:
    """What config.json would hold for a file with these keys and tensor names."""
    kind, keys = model_type(metadata), _Keys(metadata)
    family, heads = SUPPORTED[kind], keys.number("attention.head_count")
    defaults = {"vocab_size": vocab_size, "attention.head_count": heads, "attention.head_count_kv": heads}
    config = {name: keys.number(key, defaults.get(key)) for key, name in _config_names(family).items()}
    size = keys.number(_HEAD_SIZE_KEYS[0], config["hidden_size"] // heads)
    if any(keys.number(key, size) != size for key in _HEAD_SIZE_KEYS[1:]):
        raise ValueError(f"{listing(_HEAD_SIZE_KEYS)} differ, which transformers' {family.prefix} cannot do")
    config |= {
        "model_type": kind,
        "architectures": [f"{family.prefix}ForCausalLM"],
        "head_dim": size,
        "tie_word_embeddings": HEAD not in names,
        "rope_parameters": _rope_parameters(keys, config["max_position_embeddings"], factors, family.gguf),
        "attention_bias": "blk.0.attn_output.bias" in names,
        "mlp_bias": "blk.0.ffn_up.bias" in names,
        "qkv_bias": "blk.0.attn_q.bias" in names,
        **family.gguf.fixed,
    }
    if unknown := [keys.prefix + key for key, value in keys.left.items() if not _is_neutral(key, value)]:
        raise ValueError(f"mxquant cannot apply {listing(unknown)}, which may change what llama.cpp computes")
    return config


def _is_neutral(key: str, value: Any) -> bool:
    return key in _NEUTRAL_KEYS and (_NEUTRAL_KEYS[key] is None or np.array_equal(value, _NEUTRAL_KEYS[key]))


def _rope_parameters(keys: _Keys, length: int, factors: Tensor | None, gguf: Gguf) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10000.0)}
    if np.array_equal(keys.left.get("rope.freq_base_swa", 0), rope["rope_theta"]):
        del keys.left["rope.freq_base_swa"]
    older_factor = keys.number("rope.scale_linear", 1.0)  # the next key's earlier name
    kind, factor = keys.left.pop("rope.scaling.type", "linear"), keys.number("rope.scaling.factor", older_factor)
    original = keys.number("rope.scaling.original_context_length", length)
    amplitude = keys.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn" and factors is None:
        yarn = {"factor": factor, "attention_factor": amplitude * yarn_get_mscale(factor), "rope_type": kind}
        return rope | yarn | {"original_max_position_embeddings": original, "truncate": gguf.yarn_truncates}
    if kind not in ("linear", "none"):
        raise ValueError(f"mxquant does not read this RoPE scaling: {kind!r:.60}")
    factor = factor if kind == "linear" else 1.0
    if factors is not None:  # LongRoPE with equal short and long factors is how transformers scales each one.
        divisors = (factors * factor).tolist()
        lists = {"short_factor": divisors, "long_factor": divisors, "original_max_position_embeddings": length}
        return rope | {"rope_type": "longrope", "factor": 1.0, "attention_factor": amplitude, **lists}
    if amplitude != 1:
        raise ValueError("mxquant does not read rope.scaling.attn_factor without YaRN or frequency factors")
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
