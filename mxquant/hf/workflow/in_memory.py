"""A checkpoint format's rules for a model that is already loaded, as `choose_formats` takes it."""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from mxquant._torchao import FqnToConfig
from mxquant.hf import formats
from mxquant.hf.models.origin import find_source
from mxquant.hf.workflow.format_options import FormatOptions
from mxquant.quantize import quantize_


def budget_for(
    model: Any, format: str, bits: float | None, max_bytes: int | str | None
) -> tuple[FormatOptions, Callable[[FqnToConfig], int]]:
    """The options of this budget, and `formats.check` for the model that a recipe would give."""
    options = FormatOptions(None, formats.for_destination(format, None), bits, max_bytes)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"format={format!r} needs a transformers model, not a {type(model).__name__}; leave it out")
    source = find_source(model)
    tokenizer = source.load_tokenizer() if formats.is_file(format) and source and source.load_tokenizer else None

    def check(recipe: FqnToConfig) -> int:
        on_meta: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
        on_meta |= {id(weight): nn.Parameter(weight.to("meta"), requires_grad=False) for weight in model.parameters()}
        empty = copy.deepcopy(model, on_meta)
        if recipe.fqn_to_config:
            quantize_(empty, recipe)
        return formats.check(empty, format, tokenizer)

    return options, check
