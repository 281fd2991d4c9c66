"""The formats of a causal language model when the user names none."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mxquant._torchao import FqnToConfig
from mxquant.accuracy.budget import MXFP4, MXFP6, MXINT8, NVFP4
from mxquant.config import MXConfig
from mxquant.hf import formats
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.hf.workflow.source import SourceModel
from mxquant.quantize import has_packable_dtypes, plan, quantize_
from mxquant.quantize.recipes import recipe_of

_SERVED = "compressed-tensors"
# Without calibration, a small model needs eight bits to answer as the dense one does. Larger models lose less to
# rounding, and memory matters more for them. Each row has the most parameters that its config is used for.
_UNCALIBRATED = ((3e9, MXINT8), (10e9, MXFP6))


class Choice(NamedTuple):
    """A recipe, and the checkpoint format to save its result in. With None, `hf.save` picks the format."""

    recipe: FqnToConfig
    format: str | None


def config_for_generating(source: SourceModel, activation_dtype: str | None = None) -> MXConfig | FqnToConfig:
    """The config for a model that is rounded as it loads, with no calibration."""
    if source.checkpoint.is_packed:
        return MXConfig(activation_dtype=activation_dtype) if activation_dtype else FqnToConfig({})
    parameters = source.empty().num_parameters()
    # Under NVFP4's scales, activations would need a calibrated tensor scale.
    smallest = MXConfig() if activation_dtype else NVFP4
    config = next((config for most, config in _UNCALIBRATED if parameters <= most), smallest)
    return replace(config, activation_dtype=activation_dtype)


def choose(options: FormatOptions, empty: Callable[[], Any], check: Callable[[str | None, FqnToConfig], int]) -> Choice:
    """NVFP4 wherever the output's readers run it, and otherwise the next best format that they do.

    NVFP4 has half the error of MXFP4, and vLLM rounds the activations of MXFP4 layers on some GPUs.
    `empty` makes the dense model on the meta device, and `check` raises if a format cannot hold a recipe's result.
    """
    model = empty()

    def within(format: str) -> Choice:
        return Choice(options.with_format(format).preferred_recipe(model, lambda some: check(format, some)), format)

    if options.format is not None:
        return within(options.format)
    best = options.preferred_recipe(model)
    targets = plan(model, has_packable_dtypes, best, model.all_tied_weights_keys).targets
    # transformers decodes experts in MXFP4 but not in NVFP4.
    mixed = recipe_of({target.fqn: MXFP4 if target.weight.dim() == 3 else target.config for target in targets})
    for recipe in (best, mixed) if any(target.weight.dim() == 3 for target in targets) else (best,):
        if not targets or _loads_everywhere(empty(), recipe):
            return Choice(recipe, None)
    for format in _SERVED, "gpt-oss":
        with contextlib.suppress(ValueError):
            if (choice := within(format)).recipe.fqn_to_config:
                return choice
    return Choice(best, None)  # `hf.save` will use mxquant's own format, and say why.


def _loads_everywhere(meta_model: Any, recipe: FqnToConfig) -> bool:
    """Whether `hf.save` would write a folder that both stock transformers and vLLM load."""
    quantize_(meta_model, recipe)
    export = formats.dry_run(meta_model, None)
    return export.format == _SERVED and not export.notes
