"""Refusing a config.json whose counts would cost hours or gigabytes, by comparing them with the checkpoint.

Counts act in three places: in the loops of a config class, in a model's constructor, and in the buffers that are
allocated afterwards. Only the first has to be recognised by name.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from mxquant._messages import format_bytes
from mxquant.checkpoint.stored import Stored

_LAYER_COUNT = re.compile(r"(num|n)_\w*(?<!_per_)layers?|\w+_layers|depth")
_LOOP_COUNT = re.compile(
    r"(\w+_)?(layers|depths?|blocks|repeats)|num_labels|image_size|block_sizes|attention_types|first_k_dense_replace"
)
# These may shape no tensor, and so would fail only in `forward`. Counts of positions or tokens may rightly be millions.
_COUNT = re.compile(r"\w*(heads?|experts|groups?|per_tok(en)?|top_?k|cycles|passes)")
_NEVER_NEGATIVE = ("layer", "layers", "head", "heads", "per_tok")
_NEW_VALUES = 2**32  # of weights that the checkpoint lacks
_BUFFER_BYTES = 2**31  # Any model may have this much, since real causal masks reach hundreds of megabytes.


def _numbers(key: str, value: Any) -> Iterator[tuple[str, float, bool]]:
    """Each number in parsed JSON, at any depth, with the key above it and whether it is in a list."""
    pending = [(key, value, False)]
    while pending:
        key, value, listed = pending.pop()
        if isinstance(value, dict):
            pending += [(str(name), item, False) for name, item in value.items()]
        elif isinstance(value, list | tuple):
            pending += [(key, item, True) for item in value]
        elif isinstance(value, int | float):
            yield key, value, listed


class Limits:
    """The most that a config may ask for, given its checkpoint's tensors. Each check raises ValueError."""

    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        shapes = [stored.shape for stored in tensors.values() if 0 not in stored.shape]
        self.tensors = len(tensors)
        self.count = max([2**16, self.tensors, *(size for shape in shapes for size in shape)])
        self.values = sum(map(math.prod, shapes))
        self.buffer_bytes = max(_BUFFER_BYTES, 4 * self.values)

    def check_json(self, record: dict[str, Any]) -> None:
        """Check the counts that config classes loop over, before one is made."""
        for key, value, listed in _numbers("", record):
            if _LAYER_COUNT.fullmatch(key) and not listed and value > max(self.tensors, 1024):
                raise ValueError(f"{key} is {value}, but the checkpoint has only {self.tensors} tensors")
            if _LOOP_COUNT.fullmatch(key) or _LAYER_COUNT.fullmatch(key):
                self._check_count(key, value)

    def check_config(self, config: Any) -> None:
        """Check the fields that a config and its sub-configs declare. Other keys may hold anything."""
        for declared in dataclasses.fields(config):
            content = vars(config).get(declared.name)
            if isinstance(content, PreTrainedConfig):
                self.check_config(content)
            for key, value, _ in _numbers(declared.name, content):
                is_count = _COUNT.fullmatch(key) or _LAYER_COUNT.fullmatch(key)
                if is_count:
                    self._check_count(key, value)
                usually_positive = isinstance(declared.default, int) and declared.default > 0
                if value != value or (is_count and value < 0 and usually_positive and key.endswith(_NEVER_NEGATIVE)):
                    raise ValueError(f"{key} cannot be {value}")

    def _check_count(self, key: str, value: float) -> None:
        if value > self.count:
            raise ValueError(f"{key} is {value}, far larger than any dimension of the checkpoint's tensors")

    def check_buffers(self, model: nn.Module) -> None:
        """Check a model on the meta device for buffers, such as position tables, that no stored shape bounds."""
        sizes = {name: buffer.numel() * buffer.itemsize for name, buffer in model.named_buffers()}
        if (total := sum(sizes.values())) > self.buffer_bytes:
            largest = max(sizes, key=sizes.__getitem__)
            raise ValueError(f"it asks for {format_bytes(total)} of buffers, such as {largest}")


def check_parameters(model: nn.Module, stored_values: int) -> None:
    """Check a model on the meta device whose shapes may differ from the stored ones, as with a new head."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    if (total := sum(sizes.values())) > 4 * stored_values + _NEW_VALUES:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(f"it asks for {total:,} parameters, far more than the checkpoint has, as in {largest}")


class ConstructionBudget(TorchFunctionMode):
    """Stops a model's constructor once it has made far more tensors than the checkpoint could fill.

    That ends any loop over layers, whichever key drives it. Set `built` when the constructor has returned.
    """

    def __init__(self, stored: int) -> None:
        super().__init__()
        self.stored, self.made, self.built = stored, 0, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.built and getattr(func, "__name__", "") in ("empty", "zeros", "ones", "randn"):
            self.made += 1
            if self.made > 8 * self.stored + 4096:
                raise ValueError(f"it has over {self.made - 1} tensors, but the checkpoint has only {self.stored}")
        return result
