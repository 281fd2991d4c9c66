"""A config's `rope_parameters` as GGUF's keys and tensors, and back."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, yarn_get_mscale

from mxquant.hf.families import Family
from mxquant.hf.formats.gguf.container import Metadata
from mxquant.hf.formats.gguf.keys import FULL, SLIDING, Keys, head_size, sliding_layers

# Tensors that divide each frequency. llama.cpp takes the long factors if its context is longer than the original one.
FACTORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = FACTORS, LONG, SHORT
_UNROTATED = 1e30  # the factor that stands for a frequency of zero
_AMPLITUDE, _ORIGINAL = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
_ORIGINAL_SETTING = "original_max_position_embeddings"


def to_keys(config: Any, family: Family) -> tuple[Metadata, dict[str, Tensor]]:
    """The keys, and those of TENSORS that are needed. Raises ValueError if llama.cpp's RoPE would differ."""
    layers, layer_type = family.layers, FULL if family.layers.rope_by_type else None
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    size = head_size(config.per_layer_config[-1])
    size = int(size * rope.get("partial_rotary_factor", 1)) if layers.partial_rope else size
    if (scaling := _scaling(config, rope, layer_type, size, family)) is None:
        raise ValueError(f"llama.cpp's {family.gguf.name} cannot scale RoPE as this model does: {rope!r:.200}")
    keys, tensors = scaling
    keys = {"rope.dimension_count": size, "rope.freq_base": rope["rope_theta"], **keys}
    if family.gguf.rope_factors == "proportional":
        tensors.setdefault(FACTORS, torch.ones(size // 2, device="cpu"))
    if layer_type and any(sliding_layers(config, family)):
        sliding = config.rope_parameters[SLIDING]
        base = sliding["rope_theta"] if family.gguf.sliding_rope_base else rope["rope_theta"]
        if (sliding["rope_type"], sliding["rope_theta"]) != ("default", base):
            raise ValueError(
                f"llama.cpp's {family.gguf.name} has plain RoPE with rope_theta={base} in sliding layers, "
                f"and this model has {sliding!r:.200}"
            )
        _check_sliding_amplitude(keys.get(_AMPLITUDE, 1), family)
        keys["rope.freq_base_swa"] = base
    if layers.query_temperature:
        keys |= {"attention.temperature_scale": rope["llama_4_scaling_beta"], _ORIGINAL: rope[_ORIGINAL_SETTING]}
        keys |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
    if layers.delta_rule:  # An image's three axes take turns, and text has the same position on each.
        keys["rope.dimension_sections"] = _even_sections(size // 2)
    return keys, tensors


def _scaling(
    config: Any, rope: dict[str, Any], layer_type: str | None, size: int, family: Family
) -> tuple[Metadata, dict[str, Tensor]] | None:
    """None if llama.cpp lacks this kind of scaling for the family."""
    kind, gguf = rope["rope_type"], family.gguf
    linear = {"rope.scaling.type": "linear", "rope.scaling.factor": rope.get("factor", 1)}
    if kind in ("default", "dynamic"):  # The latter scales only past the context length.
        return {}, {}
    if kind == "linear":
        return linear, {}
    if kind not in ("yarn", "llama3", "longrope", "proportional"):
        return None
    with torch.device("cpu"):
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind == "proportional":
        factors = torch.where(frequencies > 0, 1, _UNROTATED)
        return (linear, {FACTORS: factors}) if gguf.rope_factors == kind else None
    # llama.cpp's YaRN has fixed betas, and always rounds the ends of its ramp, though gpt-oss does not ask for it.
    usual_betas = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1)
    original = rope[_ORIGINAL_SETTING]
    if kind == "yarn" and usual_betas and (rope.get("truncate", True) or not gguf.yarn_truncates):
        factor = rope["factor"] or config.max_position_embeddings / original
        keys = {} if rope.get("truncate", True) else {"rope.scaling.yarn_truncate": False}  # as llama.cpp's converter
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor, _ORIGINAL: original}
        return keys | {_AMPLITUDE: amplitude / yarn_get_mscale(factor)}, {}  # on top of YaRN's own
    switches = rope.get("short_factor") != rope.get("long_factor")
    if gguf.rope_factors == "any" and not switches:
        plain = rope["rope_theta"] ** -(torch.arange(size // 2, device="cpu") / (size // 2))
        return {_AMPLITUDE: amplitude}, {FACTORS: plain / frequencies}
    if gguf.rope_factors == "long and short" and kind == "longrope":
        # transformers switches factors as a sequence grows, and llama.cpp by the size of its cache. That is the file's
        # context length by default, so the two agree if the file declares only the original one.
        length = min(original, config.max_position_embeddings) if switches else config.max_position_embeddings
        lists = {LONG: rope["long_factor"], SHORT: rope["short_factor"]}
        tensors = {name: torch.tensor(values, dtype=torch.float32, device="cpu") for name, values in lists.items()}
        return {_AMPLITUDE: amplitude, _ORIGINAL: original, "context_length": length}, tensors
    return None


def _check_sliding_amplitude(amplitude: float, family: Family) -> None:
    if family.gguf.sliding_rope_base and not math.isclose(amplitude, 1, rel_tol=1e-6):
        raise ValueError(f"llama.cpp's {family.gguf.name} applies RoPE's attention factor to sliding layers too")


def _even_sections(pairs: int) -> list[int]:
    return [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]


def from_keys(keys: Keys, config: dict[str, Any], size: int, tensors: dict[str, Tensor], family: Family) -> None:
    """Add the RoPE settings to `config`. `size` is that of a head in a layer without a window."""
    layers, base = family.layers, keys.number("rope.freq_base", 10000.0)
    original = keys.number(_ORIGINAL, config["max_position_embeddings"])
    amplitude, rotated = keys.number(_AMPLITUDE, 1.0), keys.number("rope.dimension_count", size)
    rope = {"rope_theta": base, **_scaling_from(keys, original, amplitude, tensors, family)}
    if rotated > size or (rotated < size and not layers.partial_rope):
        raise ValueError(
            f"its head size and rope.dimension_count differ, which transformers' {family.prefix} cannot do"
        )
    if layers.partial_rope:  # transformers rounds the product down.
        fraction = rotated / size
        rope["partial_rotary_factor"] = fraction if int(size * fraction) == rotated else math.nextafter(fraction, 1)
    if family.gguf.rope_factors == "long and short":
        config[_ORIGINAL_SETTING] = original
    if layers.query_temperature:
        rope |= {
            "llama_4_scaling_beta": keys.optional("attention.temperature_scale") or 0.0,
            _ORIGINAL_SETTING: original,
        }
    if layers.delta_rule:
        sections = keys.each("rope.dimension_sections", 4)
        if sections != _even_sections(sum(sections)) and not all(
            map(int.__ge__, sections, _even_sections(rotated // 2))
        ):
            raise ValueError(f"mxquant does not read rope.dimension_sections of {sections}")
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if family.gguf.sliding_rope_base:
        base = keys.number("rope.freq_base_swa", 10000.0)
        _check_sliding_amplitude(amplitude if SLIDING in config["layer_types"] else 1, family)
    keys.drop_if("rope.freq_base_swa", base)
    sliding = {"rope_type": "default", "rope_theta": base}
    config["rope_parameters"] = {FULL: rope, SLIDING: sliding} if layers.rope_by_type else rope


def _scaling_from(
    keys: Keys, original: int, amplitude: float, tensors: dict[str, Tensor], family: Family
) -> dict[str, Any]:
    gguf, older_factor = family.gguf, keys.number("rope.scale_linear", 1.0)  # the next key's earlier name
    kind, factor = keys.left.pop("rope.scaling.type", "linear"), keys.number("rope.scaling.factor", older_factor)
    if gguf.rope_factors == "proportional" and FACTORS in tensors and (tensors[FACTORS] == 1).all():
        tensors = {}
    if kind == "yarn" and not tensors:
        yarn = {"rope_type": kind, "factor": factor, _ORIGINAL_SETTING: original, "truncate": gguf.yarn_truncates}
        if family.layers.query_temperature:  # Only this architecture reads these keys.
            yarn["beta_fast"] = keys.number("rope.scaling.yarn_beta_fast", 32.0)
            yarn["beta_slow"] = keys.number("rope.scaling.yarn_beta_slow", 1.0)
            amplitude /= yarn_get_mscale(factor, keys.optional("rope.scaling.yarn_log_multiplier") or 0)
        return yarn | {"attention_factor": amplitude * yarn_get_mscale(factor)}
    if kind not in ("linear", "none"):
        raise ValueError(f"mxquant does not read this RoPE scaling: {kind!r:.60}")
    factor = factor if kind == "linear" else 1.0
    if tensors.keys() == ({LONG, SHORT} if gguf.rope_factors == "long and short" else {FACTORS}):
        long, short = (tensors[name if name in tensors else FACTORS] * float(factor) for name in (LONG, SHORT))
        if gguf.rope_factors != "proportional":  # With equal factors, LongRoPE is how transformers scales each one.
            lists = {"short_factor": short.tolist(), "long_factor": long.tolist(), _ORIGINAL_SETTING: original}
            return {"rope_type": "longrope", "factor": 1.0, "attention_factor": amplitude, **lists}
        count = int((long < _UNROTATED / 2).sum())
        if (long[:count] == factor).all() and amplitude == 1:
            return {"rope_type": "proportional", "factor": factor, "partial_rotary_factor": count / len(long)}
    if tensors:
        raise ValueError(f"mxquant does not read these factors of {gguf.name}'s RoPE: {', '.join(tensors)}")
    if amplitude != 1:
        raise ValueError(f"mxquant does not read {_AMPLITUDE} without YaRN or frequency factors")
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
