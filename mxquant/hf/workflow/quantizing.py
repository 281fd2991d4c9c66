"""`hf.quantize`: plain rounding, or choosing formats, calibrating and distilling."""

import copy
import functools
import inspect
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxquant._pickling import picklable
from mxquant._torchao import FqnToConfig
from mxquant.accuracy.batches import as_batches
from mxquant.accuracy.budget import head_and_embedding
from mxquant.accuracy.compare import packed_pairs
from mxquant.accuracy.distill import DistillSummary, distill_
from mxquant.accuracy.gptq import gptq_
from mxquant.accuracy.input_scales import fix_input_scales, lacks_input_scale
from mxquant.formats import Format, format_title
from mxquant.hf import formats
from mxquant.hf.folder import companions
from mxquant.hf.folder.location import HUB_OPTIONS
from mxquant.hf.folder.source import remember
from mxquant.hf.models.destination import check_destination
from mxquant.hf.workflow import defaults, encoders, tokens
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.hf.workflow.source import SourceModel
from mxquant.hf.workflow.text import Text, read_text
from mxquant.quantize import Summary, model_bytes, plan, quantize_
from mxquant.quantize.recipes import ConfigOrRecipe, recipe_of
from mxquant.quantize.summary import summarize

_INPUT_SCALE_TOKENS = 4096
_GPTQ_BATCH = 2048  # tokens. Each batch costs Python time for every weight, and larger ones fall out of the cache.


@picklable
@dataclass(frozen=True, repr=False)
class QuantizationSummary:
    """What `hf.quantize` did."""

    weights: Summary  # as from `quantize_` or `gptq_`
    distillation: DistillSummary | None
    chosen_formats: dict[str, int]  # how many weights got each format; empty if the user named the formats
    format: str | None = None  # the checkpoint format that they were chosen for, to pass to `hf.save`

    def choices(self) -> str:
        """The line that says which formats were chosen."""
        return f"Chose {_in_words(self.chosen_formats)}"

    def __repr__(self) -> str:
        lines = [repr(summary) for summary in (self.weights, self.distillation) if summary is not None]
        return "\n".join([*lines, self.choices()] if self.chosen_formats else lines)


def _counted(formats: Iterable[Format]) -> dict[str, int]:
    return dict(Counter(map(format_title, formats)).most_common())


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} for {count} weight{'' if count == 1 else 's'}" for name, count in counts.items())


class Calibration(NamedTuple):
    """How the rounding is chosen."""

    gptq: bool
    distill: bool
    tokens: int | None  # None follows the model's width
    by_default: bool  # The user did not ask for it, so a model that cannot be calibrated is rounded instead.

    @classmethod
    def checked(
        cls, options: FormatOptions, gptq: bool | None, distill: bool, tokens: int | None, has_text: bool = False
    ) -> "Calibration":
        by_default = gptq is None and not (options.names_formats or distill or has_text or tokens)
        gptq = not options.names_formats if gptq is None else gptq
        if tokens is not None and not (gptq or distill):
            raise ValueError(f"calibration_tokens={tokens} has no effect without gptq=True; add that, or leave it out")
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise ValueError(f"calibration_tokens={tokens!r} is not a positive whole number")
        return cls(gptq, distill, tokens, by_default)

    def applies(self, source: SourceModel) -> bool:
        """Whether this model's rounding is chosen from data. By default, a packed model's and an encoder's is not."""
        if self.by_default and (source.checkpoint.is_packed or encoders.applies(source.empty())):
            return False
        return self.gptq or self.distill

    def needs_text(self, options: FormatOptions) -> bool:
        return self.gptq or self.distill or options.has_budget


def quantize(
    name_or_folder: str | os.PathLike[str],
    config: ConfigOrRecipe | None = None,
    *,
    format: str | None = None,
    bits: float | None = None,
    max_bytes: int | str | None = None,
    head: str | None = None,
    skip: str | Iterable[str] = (),
    gptq: bool | None = None,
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

    With no `config`, a causal language model gets NVFP4 wherever `format`'s readers run it, and is calibrated. That
    needs no data set, since the model writes its own text. Any other model gets eight bits, and needs no calibration.

    Args:
        name_or_folder: as for `hf.load`.
        config: a config or a recipe, as for `quantize_`, which is applied as it is. With a budget, only its
            `activation_dtype` and `hadamard` may be set.
        format: the format that `hf.save` will be given. The default and a budget choose only what that format holds,
            and a model that it cannot hold is refused before a weight is read.
        bits: a budget. Formats are mixed for the least error at this many bits a weight, head and embedding included.
        max_bytes: the same, for files of weights of this size in all, with the tensors that are carried along. For GGUF
            it is the size of the file. It may be text, such as "100MB".
        head: the element type of the output head and the embedding, or "dense". By default the config or the budget
            decides; with neither, it is MXINT8 if `format` is "gguf" or "mxquant", and otherwise dense.
        skip: patterns for layers that stay dense: whole parts of a name, such as "down_proj" or "layers.0.*_proj", or
            "re:" and a regular expression.
        gptq: choose each weight's rounding from data, as `gptq_` does. By default it is on for a causal language model,
            unless `config` names the formats.
        distill: also tune against the dense model, as `distill_` does.
        text: the path of a text file to calibrate on, in place of text that the model writes.
        calibration_tokens: for `gptq` and `distill`; by default 16 for each of the model's hidden features, up to
            16,384, and twice as many with `distill`.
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
    calibration = Calibration.checked(options, gptq, distill, calibration_tokens, text is not None)
    if text is not None and not calibration.needs_text(options):
        raise ValueError(f"text={os.fspath(text)!r} has no effect without gptq=True; add that, or leave it out")
    source = SourceModel(name_or_folder, dtype, device, trust_remote_code, **hub_options)
    if options.format == "gguf":
        formats.gguf.check_source(source.location)
    if path is not None:
        check_destination(path, options.format, source.location, overwrite)
    if prefix_space is not None:
        source.tokenizer = formats.gguf.with_prefix_space(source.tokenizer, prefix_space)
    model = run(source, options, calibration, None if text is None else read_text(text, calibration.tokens or 0))
    # A packed folder can still be converted to a file.
    if path is not None and not model.quantization_summary.weights.quantized and not formats.is_file(options.format):
        if options.is_default and not skip and plan(model).targets:
            raise ValueError(f"{source.name} is already quantized; to pack its dense layers too, name a format")
        raise ValueError(f"{source.name} has no dense weights to quantize")
    return model


def run(source: SourceModel, options: FormatOptions, calibration: Calibration, text: Text | None) -> Any:
    """`quantize`, from checked arguments."""
    calibrated = calibration.applies(source)
    recipe, format = _choose(source, options, calibrated, text)
    recipe_for = options.recipe if recipe is None else lambda _: recipe
    model = distillation = None
    if calibrated and not calibration.distill:
        model, weights = _calibrated(source, recipe_for, calibration, text)
    if model is None:
        named = options.config if options.names_formats else FqnToConfig({})
        model = source.rounded(recipe_for, named).to(source.device)
        weights = model.hf_quantizer.summary
    needs_scales = format == "compressed-tensors" or calibration.distill  # gptq_ has fixed them, if it ran.
    if needs_scales and not source.checkpoint.is_packed and any(map(lacks_input_scale, model.parameters())):
        batches = as_batches(source.batches(text, _INPUT_SCALE_TOKENS), source.dense)
        fix_input_scales(source.dense, packed_pairs(source.dense, model), batches)
    if calibration.distill:  # It rounds every weight as gptq_ does, so running that first would add nothing.
        wanted = calibration.tokens or 2 * tokens.calibration_count(source.dense)
        distillation = distill_(model, source.dense, source.batches(text, wanted, length=tokens.WINDOW))
    chosen = {} if options.names_formats else _counted(model.get_parameter(name).format for name in weights.quantized)
    model.quantization_summary = QuantizationSummary(weights, distillation, chosen, format)
    return model


def _choose(
    source: SourceModel, options: FormatOptions, calibrated: bool, text: Text | None
) -> tuple[FqnToConfig | None, str | None]:
    """The recipe, or None for `options.recipe`; and the checkpoint format to save in."""
    if options.has_budget:
        return _recipe_within_budget(source, options, calibrated, text), options.format
    if options.is_default and not encoders.applies(source.empty()):
        recipe, format = defaults.choose(options, lambda: _empty(source), functools.partial(_check, source))
        return recipe, options.format if source.checkpoint.is_packed else format  # Its packed weights were not checked.
    if options.format not in (None, "mxquant") and not source.checkpoint.is_packed:
        _check(source, options.format, options.recipe(_empty(source)))
    return None, options.format


def _calibrated(
    source: SourceModel, recipe_for: Callable[[Any], FqnToConfig], calibration: Calibration, text: Text | None
) -> tuple[Any, Any]:
    """The model after `gptq_`, and its summary. Both are None if a default calibration cannot be done."""
    # The copy shares the dense weights, and gptq_ replaces them in the copy alone.
    model = copy.deepcopy(source.dense, {id(weight): weight for weight in source.dense.parameters()})
    remember(model, source.checkpoint, source.trust_remote_code)
    recipe, wanted = recipe_for(model), calibration.tokens or tokens.calibration_count(model)
    if not calibration.by_default:
        return model, _gptq_(model, recipe, source.batches(text, wanted, batch_tokens=_GPTQ_BATCH))
    if not (chosen := _counted(target.config.weight_format for target in plan(model, None, recipe).targets)):
        return None, None
    print(
        f"Calibrating {_in_words(chosen)} on {wanted} tokens that the model writes. "
        "To skip this and lose accuracy, pass --no-gptq (gptq=False in Python).",
        file=sys.stderr,
    )
    try:
        return model, _gptq_(model, recipe, source.batches(None, wanted, batch_tokens=_GPTQ_BATCH))
    except (OSError, Warning):
        raise
    except Exception as error:  # A model's own code can fail in any way.
        message = f"the weights are only rounded, since the model could not be calibrated on its own text ({error})"
        warnings.warn(f"{message}. Pass text= to calibrate on a file", stacklevel=4)
        return None, None


def _gptq_(model: Any, recipe: FqnToConfig, batches: list[dict[str, Any]]) -> Summary:
    """`gptq_`, but an 8-bit head is only rounded: it gains nothing, and its logits take much time and memory."""
    chosen, bytes_before, heads = plan(model, None, recipe), model_bytes(model), head_and_embedding(model)
    in_heads = {target.fqn: target.config for target in chosen.targets if target.module in heads}
    if all(config.weight_format.element.bits == 8 for config in in_heads.values()):
        if in_heads:
            quantize_(model, recipe_of(in_heads))
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            batches = [batch | {"logits_to_keep": 1} for batch in batches]
    summary = gptq_(model, recipe, batches)
    return replace(summary, **vars(summarize(model, chosen, bytes_before)))


def _recipe_within_budget(
    source: SourceModel, options: FormatOptions, calibrated: bool, text: Text | None
) -> FqnToConfig:
    def load() -> tuple[Any, list[Any]]:
        return source.dense, source.batches(text, tokens.CHOOSING_TOKENS, length=tokens.CHOOSING_LENGTH)

    model = source.dense if source.checkpoint.is_packed else _empty(source)  # The first raises.
    extra = 0 if formats.is_file(options.format) else _extra_weight_bytes(source)
    return options.recipe_within_budget(
        model, load, lambda some: extra + _check(source, options.format, some), calibrated
    )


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
