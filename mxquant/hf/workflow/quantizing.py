"""`hf.quantize`: plain rounding, or choosing formats, calibrating and distilling."""

import copy
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxquant._pickling import picklable
from mxquant._torchao import FqnToConfig
from mxquant.accuracy.distill import DistillSummary, distill_
from mxquant.accuracy.gptq import gptq_
from mxquant.formats import format_title
from mxquant.hf import formats
from mxquant.hf.folder import companions
from mxquant.hf.folder.location import HUB_OPTIONS
from mxquant.hf.folder.source import remember
from mxquant.hf.models.destination import check_destination
from mxquant.hf.workflow import tokens
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.hf.workflow.source import SourceModel
from mxquant.hf.workflow.text import Text, read_text
from mxquant.quantize import Summary, quantize_
from mxquant.quantize.recipes import ConfigOrRecipe
from mxquant.tensor import MXTensor

CALIBRATION_TOKENS, DISTILLING_TOKENS = 32 * tokens.WINDOW, 64 * tokens.WINDOW


@picklable
@dataclass(frozen=True, repr=False)
class QuantizationSummary:
    """What `hf.quantize` did."""

    weights: Summary  # as from `quantize_` or `gptq_`
    distillation: DistillSummary | None
    chosen_formats: dict[str, int]  # how many weights a budget gave each format; empty without a budget

    def choices(self) -> str:
        """The line that says which formats a budget chose."""
        return "Chose " + ", ".join(f"{name} for {count}" for name, count in self.chosen_formats.items())

    def __repr__(self) -> str:
        lines = [repr(summary) for summary in (self.weights, self.distillation) if summary is not None]
        return "\n".join([*lines, self.choices()] if self.chosen_formats else lines)


class Calibration(NamedTuple):
    """How the rounding is chosen."""

    gptq: bool
    distill: bool
    tokens: int

    @classmethod
    def checked(cls, gptq: bool, distill: bool, tokens: int | None) -> "Calibration":
        if tokens is not None and not (gptq or distill):
            raise ValueError(f"calibration_tokens={tokens} has no effect without gptq=True; add that, or leave it out")
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise ValueError(f"calibration_tokens={tokens!r} is not a positive whole number")
        return cls(gptq, distill, tokens or (DISTILLING_TOKENS if distill else CALIBRATION_TOKENS))

    def needs_text(self, options: FormatOptions) -> bool:
        return self.gptq or self.distill or options.has_budget


def quantize(
    name_or_folder: str | os.PathLike[str],
    config: ConfigOrRecipe | None = None,
    *,
    format: str | None = None,
    bits: float | None = None,
    max_bytes: int | None = None,
    head: str | None = None,
    skip: str | Iterable[str] = (),
    gptq: bool = False,
    distill: bool = False,
    text: str | os.PathLike[str] | None = None,
    calibration_tokens: int | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    destination: str | os.PathLike[str] | None = None,
    overwrite: bool | None = None,
    prefix_space: str | None = None,
    **hub_options: Any,
) -> Any:
    """Load and quantize a transformers model, as `mxquant quantize` does before it saves.

    A budget, `gptq` and `distill` need a causal language model, and no data set: it writes its own calibration text.

    Args:
        name_or_folder: as for `hf.load`.
        config: a config or a recipe, as for `quantize_`; by default `MXConfig()`. With a budget, only its
            `activation_dtype` and `hadamard` may be set.
        format: the format that `hf.save` will be given. A budget then chooses only what that format holds, and a
            model that it cannot hold is refused before a weight is read.
        bits: a budget. Formats are mixed for the least error at this many bits a weight, head and embedding included.
        max_bytes: the same, for files of weights of this size in all, with the tensors that are carried along. For GGUF
            it is the size of the file.
        head: the element type of the output head and the embedding, or "dense". By default the config or the budget
            decides.
        skip: patterns for layers that stay dense: whole parts of a name, such as "down_proj" or "layers.0.*_proj", or
            "re:" and a regular expression.
        gptq: choose each weight's rounding from data, as `gptq_` does.
        distill: also tune against the dense model, as `distill_` does.
        text: the path of a text file to calibrate on, in place of text that the model writes.
        calibration_tokens: for `gptq` and `distill`; by default 16,384, or 32,768 with `distill`.
        dtype: of the weights that stay dense, and of activations; by default the checkpoint's.
        device: where the model is calibrated and returned; by default the CPU.
        trust_remote_code: run the model's own Python code.
        destination: where `hf.save` will write the result. It is only checked, before the long work. Its suffix can
            stand for `format`.
        overwrite: what `hf.save` will be given, for that check.
        prefix_space: what `hf.save` will be given, for the check of a GGUF file's tokenizer.
        **hub_options: such as `revision`, `token` and `cache_dir`, as for `from_pretrained`.

    Returns:
        The packed model in eval mode. Print its `quantization_summary` to see what was done.

    Raises:
        TypeError: an argument is unknown or has the wrong type.
        ValueError: the options contradict each other, the budget cannot be met, or `format` cannot hold the result.
        OSError: the model or the text cannot be read, or `destination` cannot be written.
    """
    if unknown := sorted(hub_options.keys() - HUB_OPTIONS):
        raise TypeError(f"hf.quantize got an unexpected keyword argument {unknown[0]!r}")
    path = None if destination is None else Path(destination).expanduser()
    options = FormatOptions(config, formats.for_destination(format, path, prefix_space), bits, max_bytes, head, skip)
    calibration = Calibration.checked(gptq, distill, calibration_tokens)
    if text is not None and not calibration.needs_text(options):
        raise ValueError(f"text={os.fspath(text)!r} has no effect without gptq=True; add that, or leave it out")
    source = SourceModel(name_or_folder, dtype, device, trust_remote_code, **hub_options)
    if path is not None:
        check_destination(path, options.format, source.location, overwrite)
    if prefix_space is not None:
        source.tokenizer = formats.gguf.with_prefix_space(source.tokenizer, prefix_space)
    model = run(source, options, calibration, None if text is None else read_text(text, calibration.tokens))
    # A packed folder can still be converted to a file.
    if path is not None and not model.quantization_summary.weights.quantized and not formats.is_file(options.format):
        raise ValueError(f"{source.name} has no dense weights to quantize")
    return model


def run(source: SourceModel, options: FormatOptions, calibration: Calibration, text: Text | None) -> Any:
    """`quantize`, from checked arguments."""
    recipe_for = options.recipe
    if options.has_budget:
        recipe = _recipe_within_budget(source, options, text)
        recipe_for = lambda _: recipe  # type: ignore[assignment]  # noqa: E731
    elif options.format not in (None, "mxquant") and not source.checkpoint.is_packed:
        _check(source, options.format, options.recipe(_empty(source)))
    distillation = None
    if calibration.gptq and not calibration.distill:
        calibration_batches = source.batches(text, calibration.tokens)
        # The copy shares the dense weights, and gptq_ replaces them in the copy alone.
        model = copy.deepcopy(source.dense, {id(weight): weight for weight in source.dense.parameters()})
        remember(model, source.checkpoint, source.trust_remote_code)
        weights: Summary = gptq_(model, recipe_for(model), calibration_batches)
    else:
        model = source.rounded(recipe_for, options.config).to(source.device)
        weights = model.hf_quantizer.summary
    if calibration.distill:  # It rounds every weight as gptq_ does, so running that first would add nothing.
        distillation = distill_(model, source.dense, source.batches(text, calibration.tokens, length=tokens.WINDOW))
    counts = Counter(format_title(weight.format) for weight in model.parameters() if isinstance(weight, MXTensor))
    chosen = dict(counts.most_common()) if options.has_budget else {}
    model.quantization_summary = QuantizationSummary(weights, distillation, chosen)
    return model


def _recipe_within_budget(source: SourceModel, options: FormatOptions, text: Text | None) -> FqnToConfig:
    def load() -> tuple[Any, list[Any]]:
        return source.dense, source.batches(text, tokens.CHOOSING_TOKENS, length=tokens.CHOOSING_LENGTH)

    model = source.dense if source.checkpoint.is_packed else _empty(source)  # The first raises.
    extra = 0 if formats.is_file(options.format) else _extra_weight_bytes(source)
    return options.recipe_within_budget(model, load, lambda recipe: extra + _check(source, options.format, recipe))


def _extra_weight_bytes(source: SourceModel) -> int:
    """The size of the other files of weights that a saved folder takes along, such as a value head."""
    if source.location.is_file:
        return 0
    files = companions.survey(source.location, {file.name for file in source.checkpoint.files})
    sizes = source.location.sizes
    return sum(sizes[name] or 0 for name in companions.matching(files.copied, companions.WEIGHTS))


def _check(source: SourceModel, format: str | None, recipe: FqnToConfig) -> int:
    """`formats.check` for the model that this recipe would give."""
    model = _empty(source)
    if recipe.fqn_to_config:
        quantize_(model, recipe)
    return formats.check(model, format, source.tokenizer if formats.is_file(format) else None)


def _empty(source: SourceModel) -> Any:
    """The model as it would be loaded, with the tensors that it carries along, all on the meta device."""
    model = source.empty()
    in_float32 = [*(model._keep_in_fp32_modules_strict or ())]
    in_float32 += (model._keep_in_fp32_modules or ()) if model.dtype == torch.float16 else ()
    for name, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in in_float32):
            parameter.data = parameter.data.float()
    tensors = {
        name: replace(stored, read=functools.partial(torch.empty, stored.shape, dtype=stored.dtype, device="meta"))
        for name, stored in source.checkpoint.tensors.items()
    }
    remember(model, replace(source.checkpoint, tensors=tensors), source.trust_remote_code)
    return model
