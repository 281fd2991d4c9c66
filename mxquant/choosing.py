"""`choose_formats`. The search is in `accuracy.budget`, and what each checkpoint format holds is known to `hf`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from mxquant._messages import type_name
from mxquant._torch_private import uncompiled
from mxquant._torchao import FqnToConfig
from mxquant.accuracy.budget import CANDIDATES, Destination, Options, choose
from mxquant.config import WeightConfig, as_config, is_enlarged
from mxquant.quantize import FilterFn, Target


def choose_formats(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    bits: float | None = None,
    max_bytes: int | str | None = None,
    candidates: Iterable[WeightConfig | str] | None = None,
    filter_fn: FilterFn | None = None,
    format: str | None = None,
) -> FqnToConfig:
    """The recipe that changes the model's outputs least, within a budget. The model itself is not changed.

    It covers the weights that `quantize_` would, and also the embedding and the output head. Each gets one of the
    candidates, or stays dense. Layers that servers fuse, such as q, k and v, get the same one.

    A forward pass notes how each candidate would move each layer's output, and a backward pass gives the effect of that
    move on the model's output. The effects are taken to add up, and a knapsack search finds their least sum.

    Args:
        model: a dense model. Each batch takes a backward pass through it.
        batches: as for `gptq_`. A few thousand tokens are enough.
        bits: the most that those weights may take on average, scales included.
        max_bytes: instead of `bits`, the most that all parameters and buffers may take, as a number or as text such
            as "100MB". With `format`, it is the size of the GGUF file, or of the folder's files of weights.
        candidates: the configs or formats' names to choose from; by default FP4, FP6 and INT8, with searched scales.
        filter_fn: as for `quantize_`. It replaces the choice of weights, and can pick convolutions.
        format: for a transformers model, the format that `hf.save` will be given, such as "gguf". Only what it holds
            is chosen. For GGUF, the model's checkpoint must have its tokenizer.

    Returns:
        A torchao `FqnToConfig`, for `quantize_`, `gptq_` or `hf.load`.

    Raises:
        TypeError: not exactly one of `bits` and `max_bytes` is given, or an argument has the wrong type.
        ValueError: the budget cannot be met, and the message gives the smallest that can; there is nothing to choose
            for or from; `format` cannot hold the model; or the model's outputs are not finite.

    Warns:
        UserWarning: the effect of some weights on the output could not be measured, and was estimated.
    """
    if isinstance(candidates, str) or not isinstance(candidates, Iterable | None):
        raise TypeError(f"candidates must be a list of configs, not {type_name(candidates)}")
    configs = CANDIDATES if candidates is None else tuple(as_config(each, "candidates") for each in candidates)
    for config in configs:
        if not isinstance(config, WeightConfig):
            raise TypeError(f"each candidate must be an MXConfig or a Float8Config, not {type_name(config)}")
    if not configs:
        raise ValueError("candidates is empty; give at least one config, or None for the usual ones")
    model, destination = uncompiled(model), Destination()
    if format is not None:
        from mxquant.hf.workflow.in_memory import budget_for  # transformers is optional

        options, check = budget_for(model, format, bits, max_bytes)
        if candidates is None and filter_fn is None:
            return options.recipe_within_budget(model, lambda: (model, batches), check)
        configs = options.layer_configs if candidates is None else configs
        destination = options.destination(model, check)

    def options_for(target: Target) -> Options:
        return [*(config for config in configs if not is_enlarged(target.weight, config, target.axis)), None]

    return choose(model, lambda: (model, batches), bits, max_bytes, options_for, destination, filter_fn)
