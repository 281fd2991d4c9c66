"""The keys of each feature that only some families have. `of` picks the features from a family's record.

A feature's `write` raises ValueError for a setting that llama.cpp would compute differently. Its `read` takes keys, and
returns entries of config.json. It is also given the entries so far, and the names of the file's tensors.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from mxquant.hf.families import Family
from mxquant.hf.formats.gguf.container import Metadata
from mxquant.hf.formats.gguf.keys import FULL, LINEAR, SLIDING, Keys, sliding_layers

Settings = dict[str, Any]
WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


class Feature(NamedTuple):
    write: Callable[[Any, Family], Metadata]
    read: Callable[[Keys, Settings, Collection[str], Family], Settings]


def _all_but_every(period: int, count: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(count)]


def _period(flags: list[bool], usual: int) -> int | None:
    """The n for which only every nth flag is false, if there is one."""
    return next((n for n in (usual, [*flags, False].index(False) + 1) if flags == _all_but_every(n, len(flags))), None)


def _write_windows(config: Any, family: Family) -> Metadata:
    gguf, slides = family.gguf, sliding_layers(config, family)
    if not any(slides) and WINDOW not in gguf.keys:  # A family that lists the key always needs a window.
        return {}
    if gguf.window_period == 0:
        if (window := config.sliding_window) < config.max_position_embeddings:
            raise ValueError(
                f"llama.cpp's {gguf.name} has no sliding window, and this model has one of {window} tokens. "
                f"To export it for contexts no longer than that, set max_position_embeddings to {window} in its config"
            )
        return {}
    if len(set(slides)) == 1:  # It aborts if one of its two caches is unused.
        raise ValueError(f"llama.cpp's {gguf.name} needs layers with a sliding window and layers without")
    if gguf.window_period == "listed":
        return {_PATTERN: slides}
    if (period := _period(slides, gguf.window_period)) is None:
        raise ValueError(
            f"llama.cpp's {gguf.name} has a sliding window in all but every nth layer, such as in layers 0, 2, 4"
        )
    return {WINDOW: config.sliding_window} | ({} if period == gguf.window_period else {_PATTERN: period})


def _read_windows(keys: Keys, config: Settings, _: Collection[str], family: Family) -> Settings:
    count, period = config["num_hidden_layers"], family.gguf.window_period
    if period == 0:
        keys.drop_if(WINDOW, 0)
        return {"sliding_window": None}
    if period == "listed":
        slides = list(map(bool, keys.each(_PATTERN, count)))
    elif isinstance(keys.left.get(_PATTERN), list):  # llama.cpp's converter writes a list that llama.cpp ignores.
        keys.drop_if(_PATTERN, slides := _all_but_every(period, count))
    else:
        slides = _all_but_every(keys.number(_PATTERN, period), count)
    window = keys.number(WINDOW) if WINDOW in family.gguf.keys else keys.optional(WINDOW)
    types = [SLIDING if window and flag else FULL for flag in slides]
    return {"layer_types": types, "sliding_window": window or config["max_position_embeddings"]}


def _write_skipped_rope(config: Any, family: Family) -> Metadata:
    count = config.num_hidden_layers
    if list(map(bool, config.no_rope_layers[:count])) != _all_but_every(4, count):
        raise ValueError(f"llama.cpp's {family.gguf.name} skips RoPE in every fourth layer, and no_rope_layers differs")
    return {}


def _write_soft_cap(config: Any, _: Family) -> Metadata:
    return {"final_logit_softcapping": config.final_logit_softcapping or 0}


def _read_soft_cap(keys: Keys, _: Settings, __: Collection[str], family: Family) -> Settings:
    return {"final_logit_softcapping": keys.optional("final_logit_softcapping", family.gguf.soft_cap)}


def query_scalar(layers: int, hidden_size: int, heads: int, head_size: int) -> int:
    """The `query_pre_attn_scalar` that llama.cpp assumes. It knows Gemma 3 27B by its number of layers."""
    return hidden_size // heads if layers == 62 else head_size


def _read_query_scalar(_: Keys, config: Settings, *__: Any) -> Settings:
    sizes = (config[name] for name in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
    return {"query_pre_attn_scalar": query_scalar(*sizes)}


def _check_shared_keys(types: list[str], shared: int) -> None:
    if types[-1] != FULL or (shared and types[:-shared][-2:] != [SLIDING, FULL]):
        raise ValueError(
            "llama.cpp and transformers agree only if the last layer has no window, and the two layers before those "
            "that share keys and values are one with a window and then one without"
        )


def _widths(width: int, doubles: bool, count: int, shared: int) -> list[int]:
    return [width] * (count - shared) + [width * (1 + doubles)] * shared


def _write_shared_keys(config: Any, _: Family) -> Metadata:
    _check_shared_keys(config.layer_types, shared := config.num_kv_shared_layers)
    full, sliding = (config.per_layer_config[kind].head_dim for kind in (FULL, SLIDING))
    widths = _widths(config.intermediate_size, config.use_double_wide_mlp, config.num_hidden_layers, shared)
    return {
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in config.per_layer_config],
        "feed_forward_length": widths,
        "embedding_length_per_layer_input": 0,  # llama.cpp requires it.
        **dict.fromkeys(("attention.key_length", "attention.value_length"), full),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), sliding
        ),
    }


def _read_shared_keys(keys: Keys, config: Settings, names: Collection[str], _: Family) -> Settings:
    count, types = config["num_hidden_layers"], config["layer_types"]
    _check_shared_keys(types, shared := keys.optional("attention.shared_kv_layers") or 0)
    size, widths = keys.number("attention.key_length_swa"), keys.each("feed_forward_length", count)
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if keys.number(key, config["head_dim"]) != size:
            raise ValueError(f"attention.key_length_swa and {key} differ, which transformers cannot do")
    if widths != _widths(widths[0], widths[-1] != widths[0], count, shared):
        raise ValueError(f"mxquant cannot apply a feed_forward_length of {widths}")
    heads = keys.each("attention.head_count_kv", count, config["num_attention_heads"])
    return {
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": f"blk.{types.index(FULL)}.attn_v.weight" not in names,
        "head_dim": size,
        "num_key_value_heads": heads[0],
        "per_layer_config": {
            str(index): {
                "head_dim": size if kind == SLIDING else config["head_dim"],
                "num_key_value_heads": heads[index],
            }
            for index, kind in enumerate(types)
        },
    }


def _write_per_layer_inputs(config: Any, family: Family) -> Metadata:
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError(f"llama.cpp's {family.gguf.name} needs vocab_size_per_layer_input to be vocab_size")
    return {"embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0}


def _read_per_layer_inputs(keys: Keys, config: Settings, *_: Any) -> Settings:
    size = keys.optional("embedding_length_per_layer_input") or 0
    return {"hidden_size_per_layer_input": size, "vocab_size_per_layer_input": config["vocab_size"]}


_PARALLEL_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def _write_parallel_experts(config: Any, _: Family) -> Metadata:
    return {key: getattr(config, name) for key, name in _PARALLEL_EXPERTS.items() if config.enable_moe_block}


def _read_parallel_experts(keys: Keys, _: Settings, names: Collection[str], __: Family) -> Settings:
    enabled = "blk.0.ffn_gate_inp.weight" in names
    take = keys.number if enabled else keys.optional
    return {"enable_moe_block": enabled} | {name: take(key) for key, name in _PARALLEL_EXPERTS.items()}


_DELTA_RULE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def _write_delta_rule(config: Any, family: Family) -> Metadata:
    if config.linear_key_head_dim != config.linear_value_head_dim:
        raise ValueError(f"llama.cpp's {family.gguf.name} needs linear_key_head_dim to be linear_value_head_dim")
    period = _period([kind == LINEAR for kind in config.layer_types], 4)
    if period is None or not 1 < period <= config.num_hidden_layers:
        raise ValueError(f"llama.cpp's {family.gguf.name} has attention in every nth layer, and layer_types differs")
    keys = {key: getattr(config, name) for key, name in _DELTA_RULE.items()}
    inner_size = config.linear_value_head_dim * config.linear_num_value_heads
    return keys | {"ssm.inner_size": inner_size, "full_attention_interval": period}


def _read_delta_rule(keys: Keys, config: Settings, *_: Any) -> Settings:
    settings = {name: keys.number(key) for key, name in _DELTA_RULE.items()}
    keys.drop_if("ssm.inner_size", (size := settings["linear_key_head_dim"]) * settings["linear_num_value_heads"])
    flags = _all_but_every(keys.number("full_attention_interval", 4), config["num_hidden_layers"])
    return settings | {"linear_value_head_dim": size, "layer_types": [LINEAR if flag else FULL for flag in flags]}


# By the field of `Layers` that switches each on. Later ones may use or replace what earlier ones give.
_FEATURES = {
    "skips_rope": Feature(_write_skipped_rope, lambda *_: {}),
    "soft_cap": Feature(_write_soft_cap, _read_soft_cap),
    "query_scalar": Feature(lambda *_: {}, _read_query_scalar),  # `architectures` puts any other in the queries' norm.
    "shared_keys": Feature(_write_shared_keys, _read_shared_keys),
    "per_layer_inputs": Feature(_write_per_layer_inputs, _read_per_layer_inputs),
    "parallel_experts": Feature(_write_parallel_experts, _read_parallel_experts),
    "delta_rule": Feature(_write_delta_rule, _read_delta_rule),
}


def of(family: Family) -> list[Feature]:
    optional = [feature for field, feature in _FEATURES.items() if getattr(family.layers, field)]
    return [Feature(_write_windows, _read_windows), *optional]
