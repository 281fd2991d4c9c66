"""Which format each weight of a model gets, from a config or a budget and the other options of `hf.quantize`."""

import copy
import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from mxquant._torchao import FqnToConfig
from mxquant.accuracy import budget
from mxquant.config import MXConfig, as_config
from mxquant.formats import WEIGHT_FORMAT_NAMES, check_choice
from mxquant.hf.formats import FORMATS, CheckpointFormat
from mxquant.hf.workflow import encoders
from mxquant.quantize import FilterFn, Target, has_packable_dtypes, plan
from mxquant.quantize.recipes import ConfigOrRecipe, Rules, recipe_of


class FormatOptions:
    """The arguments of `hf.quantize` that choose formats, checked."""

    def __init__(
        self,
        config: ConfigOrRecipe | None = None,
        format: str | None = None,
        bits: float | None = None,
        max_bytes: int | str | None = None,
        head: str | None = None,
        skip: str | Iterable[str] = (),
    ) -> None:
        self.config = MXConfig() if config is None else as_config(config)
        Rules(self.config)  # This raises for anything but a config or a recipe.
        check_choice("head", head, (None, "dense", *WEIGHT_FORMAT_NAMES))
        self.format, self._bits, self._max_bytes, self._head = format, bits, max_bytes, head
        self._skip = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
        if not all(isinstance(pattern, str) for pattern in self._skip):
            raise TypeError(f"skip must be a pattern or a list of patterns, such as 'down_proj', not {skip!r:.60}")
        self.has_budget = bits is not None or max_bytes is not None
        self.is_default = config is None and not self.has_budget
        self.names_formats = config is not None and not self.has_budget
        given = self.config if isinstance(self.config, MXConfig) else MXConfig()
        self._budget_fields: Any = {"activation_dtype": given.activation_dtype, "hadamard": given.hadamard}
        if self.has_budget and self.config != MXConfig(**self._budget_fields):
            raise ValueError("a budget chooses the formats, so config may set only activation_dtype and hadamard")

    @property
    def _row(self) -> CheckpointFormat:
        return FORMATS[self.format or "mxquant"]

    @property
    def layer_configs(self) -> tuple[MXConfig, ...]:
        """What a budget may choose from in this checkpoint format."""
        return self._row.layer_configs

    def with_format(self, format: str) -> "FormatOptions":
        """The same options for another checkpoint format."""
        options = copy.copy(self)
        options.format = format
        return options

    def recipe(self, model: Any) -> FqnToConfig:
        """The recipe for a config that the user named, or an encoder's default. The model may be on the meta device."""
        options_for, ties = self._options(model), model.all_tied_weights_keys
        targets = plan(model, has_packable_dtypes, ties=ties).targets
        firsts = {target.fqn: next(iter(options_for(target)), None) for target in targets}
        return recipe_of({fqn: config for fqn, config in firsts.items() if config})

    def preferred_recipe(self, model: Any, check: Callable[[FqnToConfig], int] | None = None) -> FqnToConfig:
        """The default recipe of a causal language model: for each weight, the best option that `check` accepts."""
        return budget.preferred(model, self._options(model), self.destination(model, check))

    def recipe_within_budget(
        self,
        model: Any,
        load: Callable[[], tuple[Any, Iterable[Any]]],
        check: Callable[[FqnToConfig], int],
        calibrated: bool = False,
    ) -> FqnToConfig:
        """The recipe of least error that `check` accepts. See `budget.choose` for the arguments."""
        destination = self.destination(model, check)._replace(calibrated=calibrated)
        options_for, filter_fn = self._options(model), self._encoder_filter(model)
        return budget.choose(model, load, self._bits, self._max_bytes, options_for, destination, filter_fn)

    def destination(self, model: Any, check: Callable[[FqnToConfig], int] | None) -> budget.Destination:
        """The checkpoint format's rules and sizes for this model."""

        def stored_bytes(weight: Tensor, fqn: str) -> int:
            return self._row.stored_bytes(weight, fqn, model) if self._bits is None else self._row.stored_bytes(weight)

        return budget.Destination(check, stored_bytes, lambda fqns: self._row.groups(fqns, model))

    def _encoder_filter(self, model: Any) -> FilterFn | None:
        """Picks the weights of a model that is not a causal language model, unless the user named the formats."""
        return encoders.filter_fn(model, self.format) if encoders.applies(model) and not self.names_formats else None

    def _options(self, model: Any) -> Callable[[Target], budget.Options]:
        """A function that gives the configs for a weight: smallest first for a budget, and otherwise best first."""
        names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        skipped = {name for pattern in self._skip for name in _skipped_by(pattern, names)}
        heads, filter_fn = budget.head_and_embedding(model), self._row.filter_fn
        encoder_filter = self._encoder_filter(model)
        config = encoders.default_recipe(model, self.format) if encoder_filter and self.is_default else self.config
        configs = {t.fqn: t.config for t in plan(model, encoder_filter, config, model.all_tied_weights_keys).targets}
        is_default = self.is_default and not encoder_filter
        # Text does not reach a multimodal model's image and audio encoders. Servers build some dense; GGUF has none.
        is_multimodal = model.config.get_text_config(decoder=True) is not model.config and not encoders.applies(model)
        only_text = is_multimodal and (is_default or (self.has_budget and self.format == "gguf"))
        covered = set((model.get_decoder() if only_text else model).modules())

        def options_for(target: Target) -> budget.Options:
            places = target, *target.tied
            is_head = any(place.module in heads for place in places)
            if any(place.fqn in skipped for place in places) or (is_head and self._head == "dense"):
                return []
            if is_head and self._head is not None:
                return [MXConfig(elem_dtype=self._head)]
            if is_head and self.has_budget:
                return [*self._row.head_configs, None]
            if is_head and is_default:
                return [budget.MXINT8, None] if self.format and budget.MXINT8 in self._row.head_configs else []
            if target.fqn not in configs or (filter_fn and not filter_fn(target.module, target.fqn.rpartition(".")[0])):
                return []
            if target.module not in covered:
                return []
            if self.has_budget:
                return [*(replace(config, **self._budget_fields) for config in self.layer_configs), None]
            if is_default:
                return [*(config for config in (budget.NVFP4, budget.MXFP4) if config in self.layer_configs), None]
            return [configs[target.fqn]]

        return options_for


def _skipped_by(pattern: str, names: list[str]) -> list[str]:
    """The parameters that one pattern of `skip` leaves dense."""
    if pattern.startswith("re:"):
        try:
            regex = re.compile(pattern[3:])
        except re.error as error:
            raise ValueError(f"skip={pattern!r} is not a valid regular expression: {error}") from None
        found = [name for name in names if regex.fullmatch(name) or regex.fullmatch(name.rpartition(".")[0])]
    else:
        found = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
    if not found:
        example = names[len(names) // 2].removesuffix(".weight")
        raise ValueError(
            f"skip={pattern!r} matches no layer. Give one or more whole parts of a name such as {example}, "
            "with * for any text; or 're:' and a regular expression for a whole name"
        )
    return found
