"""Generation settings as the keys from which llama.cpp's tools take their sampling defaults, and back.

Other settings, such as `stop_strings`, are only in mxquant's own record, from which `hf.load` gets them back.
"""

import math
from typing import Any

import numpy as np

from mxquant.hf.formats.gguf.container import Metadata

PREFIX = "general.sampling."
# For each key: transformers' name for the setting, and its default there, which differs from llama.cpp's.
_SETTINGS = {
    "temp": ("temperature", 1.0),
    "top_k": ("top_k", 50),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
}
# llama.cpp's samplers in transformers' order, which applies the temperature before it filters the tokens.
_SEQUENCE = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"
_COVERED = {"do_sample", "repetition_penalty", "eos_token_id", *(name for name, _ in _SETTINGS.values())}
_IRRELEVANT = {"bos_token_id", "pad_token_id", "max_length", "cache_implementation", "transformers_version"}


def to_keys(settings: dict[str, Any], context_length: int) -> Metadata:
    """The keys for what generation_config.json holds. A model that says nothing of sampling gets none."""
    keys: Metadata = {}
    if settings.get("do_sample") is False:
        keys["temp"] = 0.0
    else:
        for key, (name, default) in _SETTINGS.items():
            if (value := settings.get(name, default if settings.get("do_sample") else None)) is not None:
                keys[key] = np.int32(value) if isinstance(default, int) else float(value)
    if (penalty := settings.get("repetition_penalty", 1)) != 1:  # transformers applies it to the whole context.
        keys |= {"penalty_repeat": float(penalty), "penalty_last_n": np.int32(context_length)}
    return {PREFIX + key: value for key, value in (keys and keys | {"sequence": _SEQUENCE}).items()}


def without_keys(settings: dict[str, Any]) -> list[str]:
    """The settings that change what transformers generates, and that llama.cpp cannot take from a file."""
    others = settings.keys() - _COVERED - _IRRELEVANT
    return sorted(name for name in others if not name.startswith("_") and settings[name] not in (0, 1, []))


def from_keys(metadata: Metadata) -> dict[str, Any]:
    """What generation_config.json would say of sampling."""
    names = {key: name for key, (name, _) in _SETTINGS.items()}
    settings = {name: _number(metadata, key) for key, name in names.items() if PREFIX + key in metadata}
    if settings:
        settings = {"do_sample": False} if settings.get("temperature") == 0 else {"do_sample": True, **settings}
    if (penalty := _number(metadata, "penalty_repeat")) and metadata.get(f"{PREFIX}penalty_last_n") != 0:
        settings["repetition_penalty"] = penalty
    return settings


def _number(metadata: Metadata, key: str) -> Any:
    """llama.cpp treats a negative value as 0."""
    value = metadata.get(PREFIX + key, 0)
    if not isinstance(value, int | float | np.number) or not math.isfinite(value):
        raise ValueError(f"{PREFIX}{key} must be a number, not {value!r:.60}")
    value = max(value, 0)
    return int(value) if key == "top_k" else float(str(np.float32(value)))  # 0.7, and not 0.699999988
