"""Recipes: torchao's `FqnToConfig`, which gives each weight a config by its name."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import torch

from mxquant._messages import listing, type_name
from mxquant._torchao import FqnToConfig
from mxquant.config import WeightConfig, as_config

# What `quantize_`, `gptq_` and `hf.load` take.
ConfigOrRecipe: TypeAlias = WeightConfig | FqnToConfig | str | torch.dtype

_DEFAULT = "_default"
_PATTERN = "re:"


class Rules:
    """A checked recipe. A single config, or a format's name, is the recipe that has only a default."""

    def __init__(self, config: ConfigOrRecipe) -> None:
        if not isinstance(config, ConfigOrRecipe):
            raise TypeError(
                f"config must be an MXConfig, a Float8Config, an FqnToConfig or a name, not {type_name(config)}"
            )
        given = config.fqn_to_config if isinstance(config, FqnToConfig) else {_DEFAULT: as_config(config)}
        self.configs = {key: as_config(value, f"the recipe's {key!r}") for key, value in given.items()}
        for key, value in self.configs.items():
            if not isinstance(key, str):
                raise TypeError(f"a recipe's keys are names or patterns, not {type(key).__name__}")
            if not isinstance(value, WeightConfig | None):
                raise TypeError(f"{key!r} needs an MXConfig, a Float8Config, a name or None, not {type_name(value)}")
        self.used = [config for config in self.configs.values() if config is not None]
        self.default: WeightConfig | None = self.configs.pop(_DEFAULT, None)
        self._patterns = {key: _compile(key) for key in self.configs if key.startswith(_PATTERN)}

    def keys_for(self, fqn: str) -> list[str]:
        """The keys that cover a parameter, in torchao's order: names before patterns, its own before its module's."""
        names = fqn, fqn.rpartition(".")[0]
        matching = [key for name in names for key, pattern in self._patterns.items() if pattern.fullmatch(name)]
        return [name for name in names if name in self.configs] + matching

    def warn_of_unused_keys(self, fqns: Iterable[str]) -> None:
        """A misspelt key would otherwise leave its layers dense, or pack them, silently."""
        used = {key for fqn in fqns for key in self.keys_for(fqn)} if self.configs else set()
        if unused := [repr(key) for key in self.configs if key not in used]:
            warnings.warn(
                f"no layer or parameter matches the recipe's {listing(unused)}. A key is a layer's whole name, "
                f"or {_PATTERN!r} and a regular expression that matches all of it",
                stacklevel=2,
            )


def _compile(key: str) -> re.Pattern[str]:
    try:
        return re.compile(key.removeprefix(_PATTERN))
    except re.error as error:
        raise ValueError(f"the recipe's key {key!r} is not a valid regular expression: {error}") from None


def recipe_of(configs: Mapping[str, WeightConfig]) -> FqnToConfig:
    """A short recipe for these parameters: those that share a config and differ in one number become one pattern."""
    numbers = defaultdict(list)
    for fqn, config in configs.items():
        name = fqn.removesuffix(".weight")
        before, number, after = (*re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1), "", "")[:3]
        numbers[before, after, config].append(number)
    keys = {}
    for (before, after, config), some in sorted(numbers.items(), key=lambda item: item[0][:2]):
        pattern = f"{_PATTERN}{re.escape(before)}({'|'.join(some)}){re.escape(after)}"
        keys[pattern if len(some) > 1 else before + some[0] + after] = config
    return FqnToConfig(keys)
