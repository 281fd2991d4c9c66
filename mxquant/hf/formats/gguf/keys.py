"""Reading the keys of a file's architecture, and what `settings`, `features` and `rope` all ask of a config."""

import math
from typing import Any

import numpy as np

from mxquant.hf.families import Family
from mxquant.hf.formats.gguf.container import ARCHITECTURE, Metadata

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"  # transformers' types of layer
_FLOAT_ENDINGS = ("scale", "epsilon", "base", "base_swa", "factor", "linear", "softcapping", "multiplier")


def is_float(key: str) -> bool:
    return key.endswith(_FLOAT_ENDINGS) or ".yarn_beta" in key


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def sliding_layers(config: Any, family: Family) -> list[bool]:
    """Whether each layer has a sliding window."""
    windows = family.layers.windows if getattr(config, "sliding_window", None) else "none"
    if windows == "by type":
        return [kind == SLIDING for kind in config.layer_types]
    return [windows == "all"] * config.num_hidden_layers


class Keys:
    """The keys of a file's architecture, without its name. Each is taken once, so `left` has those not yet applied."""

    def __init__(self, metadata: Metadata) -> None:
        self.prefix = f"{metadata[ARCHITECTURE]}."
        self.left = {key.removeprefix(self.prefix): v for key, v in metadata.items() if key.startswith(self.prefix)}

    def number(self, key: str, default: Any = None) -> Any:
        """A positive number. The key is required if there is no default."""
        return self._positive(key, self._take(key, default))

    def optional(self, key: str, default: Any = 0) -> Any:
        """A positive number, or None for 0, with which a file switches a feature off."""
        value = self._take(key, default)
        return None if np.array_equal(value, 0) else self._positive(key, value)

    def each(self, key: str, count: int, default: Any = None) -> list[int]:
        """`count` whole numbers or flags. A single one stands for all."""
        values = np.asarray(self._take(key, default))
        if values.shape not in ((), (count,)) or values.dtype.kind not in "biu" or (values < 0).any():
            raise ValueError(f"{self.prefix}{key} must be {count} whole numbers, not {values.tolist()!r:.60}")
        return np.broadcast_to(values, count).astype(int).tolist()

    def drop_if(self, key: str, value: Any) -> None:
        """Take a key if it has the only value that mxquant can apply."""
        if key in self.left and np.array_equal(self.left[key], value):
            del self.left[key]

    def _take(self, key: str, default: Any) -> Any:
        if (value := self.left.pop(key, default)) is None:
            raise ValueError(f"it has no {self.prefix}{key}")
        return value.item() if isinstance(value, np.generic) else value

    def _positive(self, key: str, value: Any) -> Any:
        if type(value) not in ((int, float) if is_float(key) else (int,)) or not 0 < value < math.inf:
            raise ValueError(f"{self.prefix}{key} must be one positive number, not {value!r:.60}")
        return value
