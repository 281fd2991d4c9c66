"""`choose_formats`: spend a budget of bytes on the weights whose rounding harms the model's output most."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant._messages import format_bytes, listing, type_name
from mxquant._torch_private import uncompiled
from mxquant._torchao import FqnToConfig
from mxquant.accuracy.batches import Batch, as_batches, evaluating
from mxquant.accuracy.sensitivity import Sensitivity
from mxquant.config import MXConfig, WeightConfig, quantize_weight
from mxquant.quantize import Target, model_bytes, plan
from mxquant.quantize.recipes import recipe_of
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor

MXFP4 = MXConfig(scale_rounding="search")
MXFP8 = MXConfig(elem_dtype="fp8_e4m3", scale_rounding="search")
MXINT8 = MXConfig(elem_dtype="int8", scale_rounding="search")
NVFP4 = MXConfig(scale_rounding="search", round_scales_to_power_of_2=False)
# These have the least error for their size: an e4m3 scale fits a block better than a power of two does.
# MXFP4 has no tensor scale, and so is the only one that reaches exactly 4.25 bits.
CANDIDATES = (MXFP4, replace(NVFP4, block_size=32), NVFP4, replace(NVFP4, elem_dtype="fp6_e2m3", block_size=32), MXINT8)

Options = Sequence[WeightConfig | None]  # what a weight may become; None leaves it dense

_FRONTIER = 4096  # how many partial recipes that the search keeps


def choose_formats(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    bits: float | None = None,
    max_bytes: int | None = None,
    candidates: Iterable[WeightConfig] | None = None,
) -> FqnToConfig:
    """The recipe that changes the model's outputs least, within a budget. The model itself is not changed.

    It covers the weights that `quantize_` would, and also the embedding and the output head. Each gets one of the
    candidates, or stays dense. Layers that servers fuse, such as q, k and v, get the same one.

    Args:
        model: a dense model. Each batch takes a backward pass through it.
        batches: as for `gptq_`. A few thousand tokens are enough.
        bits: the most that those weights may take on average, scales included.
        max_bytes: instead of `bits`, the most that all parameters and buffers may take.
        candidates: the configs to choose from; by default FP4, FP6 and INT8 ones, with searched scales.

    Returns:
        A torchao `FqnToConfig`, for `quantize_`, `gptq_` or `hf.load`.

    Raises:
        TypeError: not exactly one of `bits` and `max_bytes` is given, or an argument has the wrong type.
        ValueError: the budget cannot be met, and the message gives the smallest that can; there is nothing to choose
            for or from; or the model's outputs are not finite.

    Warns:
        UserWarning: the effect of some weights on the output could not be measured, and was estimated.
    """
    if isinstance(candidates, str) or not isinstance(candidates, Iterable | None):
        raise TypeError(f"candidates must be a list of configs, not {type_name(candidates)}")
    configs = CANDIDATES if candidates is None else tuple(candidates)
    for config in configs:
        if not isinstance(config, WeightConfig):
            raise TypeError(f"each candidate must be an MXConfig or a Float8Config, not {type_name(config)}")
    if not configs:
        raise ValueError("candidates is empty; give at least one config, or None for the usual ones")
    return choose(uncompiled(model), lambda: batches, bits, max_bytes, lambda _: (*configs, None))


def choose(
    model: nn.Module,
    batches: Callable[[], Iterable[Any]],
    bits: float | None,
    max_bytes: int | None,
    options_for: Callable[[Target], Options],
    overhead: int = 0,
) -> FqnToConfig:
    """`choose_formats`, with options for each weight. One that has no config among them is outside the budget.

    `overhead` is a number of bytes that counts toward `max_bytes` along with the model's own.
    """
    targets = [target for target in packable(model) if any(options_for(target))]
    if not targets:
        raise ValueError(
            f"the model has no dense weights to choose formats for: {plan(model).skipped or 'none at all'}"
        )
    options = [options_for(target) for target in targets]
    sizes = [[_size(target, config) for config in some] for target, some in zip(targets, options, strict=True)]
    available = _available_bytes(model, targets, sum(map(min, sizes)), bits, max_bytes, overhead)
    errors = _errors(model, targets, options, as_batches(batches(), model))

    indices = {target.fqn: index for index, target in enumerate(targets)}
    groups = [[indices[fqn] for fqn in names] for names in sibling_groups(indices)]
    group_sizes = [sum(torch.tensor(sizes[index]) for index in group) for group in groups]
    picks = _least_error(group_sizes, [sum(errors[index] for index in group) for group in groups], available)
    chosen = {index: options[index][pick] for group, pick in zip(groups, picks, strict=True) for index in group}
    places = {index: (target, *target.tied) for index, target in enumerate(targets)}
    return recipe_of({place.fqn: config for index, config in chosen.items() if config for place in places[index]})


def packable(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[Target]:
    """The weights that `quantize_` packs by default, with the embedding and the output head. See `plan` for `ties`."""
    usual, heads = {target.fqn for target in plan(model, ties=ties).targets}, head_and_embedding(model)
    possible = plan(model, lambda *_: True, ties=ties).targets
    return [t for t in possible if t.fqn in usual or any(place.module in heads for place in (t, *t.tied))]


def head_and_embedding(model: Any) -> set[nn.Module]:
    """The layers with a row for each token: those that a transformers model names, or else those that look so."""
    if not hasattr(model, "get_input_embeddings"):
        modules = model.named_modules()
        return {module for name, module in modules if isinstance(module, nn.Embedding) or name.endswith("lm_head")}
    layers = {model.get_output_embeddings()}
    with contextlib.suppress(NotImplementedError):
        layers.add(model.get_input_embeddings())
    return {layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)}


def _size(target: Target, config: WeightConfig | None) -> int:
    weight = target.weight
    return quantize_weight(weight.to("meta"), config, target.axis).nbytes if config else weight.nbytes


def _available_bytes(
    model: nn.Module, targets: list[Target], least: int, bits: float | None, max_bytes: int | None, overhead: int
) -> int:
    """The bytes that the targets may take. Raises ValueError if that is less than `least`."""
    if (bits is None) == (max_bytes is None):
        raise TypeError("give a budget as either bits or max_bytes")
    name, budget = ("bits", bits) if max_bytes is None else ("max_bytes", max_bytes)
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"{name} must be a number, not {type(budget).__name__}")
    values, dense = sum(t.weight.numel() for t in targets), sum(t.weight.nbytes for t in targets)
    others = model_bytes(model) - dense + overhead
    available = float(budget) * values / 8 if max_bytes is None else float(budget) - others
    if not available >= least:
        asked = f"{budget} bits a weight" if max_bytes is None else f"{budget} bytes"
        raise ValueError(
            f"the model cannot fit in {asked}; the smallest possible size is {format_bytes(others + least)} "
            f"({others + least} bytes), at {math.ceil(800 * least / values) / 100} bits a weight"
        )
    return int(min(available, 2**62))


def _errors(model: nn.Module, targets: list[Target], options: list[Options], batches: list[Batch]) -> list[Tensor]:
    """What each option of each target adds to the output error."""

    @functools.lru_cache(maxsize=4)  # Casting for each batch costs little, and keeps no packed copies of the model.
    def roundings(index: int) -> list[MXTensor]:
        target = targets[index]
        return [quantize_weight(target.weight, config, target.axis) for config in options[index] if config]

    if absent := [target.fqn for target in targets if target.weight.is_meta]:
        raise ValueError(f"{absent[0]} is on the meta device; load the model's weights first")
    measured = Sensitivity(model, targets, roundings)
    with evaluating(model):
        for batch in tqdm(batches, desc="Choosing formats", unit="batch", disable=None):
            measured.run(batch)
    found = measured.effects
    if measured.obstacle:
        warnings.warn(f"formats are chosen by each layer's own error, since {measured.obstacle}", stacklevel=4)
        found = {index: error / (measured.sizes[index] or 1) for index, error in measured.errors.items()}
    if not all(error.isfinite().all() for error in found.values()):
        raise ValueError("the batches give the model's layers or outputs a NaN or an Inf")
    if missed := [target.fqn for index, target in enumerate(targets) if index not in found]:
        warnings.warn(f"no batch shows the effect of {listing(missed)}; it is taken to be average", stacklevel=4)
        squares = [_weight_errors(target, roundings(index)) for index, target in enumerate(targets)]
        # The mean effect of a unit of squared error in a weight.
        rate = float(sum(map(torch.sum, found.values())) / sum(squares[index].sum() for index in found)) if found else 1
        found = {index: rate * square for index, square in enumerate(squares)} | found
    errors = [torch.zeros(len(some), dtype=torch.float64) for some in options]
    for index, error in enumerate(errors):
        error[[config is not None for config in options[index]]] = found[index]
    return errors


def _weight_errors(target: Target, roundings: list[MXTensor]) -> Tensor:
    misses = [weight.dequantize(torch.float32).sub_(target.weight.detach()).norm() for weight in roundings]
    return torch.stack(misses).cpu().double().square()


def _least_error(sizes: Sequence[Any], errors: Sequence[Any], available: int) -> list[int]:
    """An option for each item, such that the sizes fit `available` and the errors have the least sum.

    Items are added one at a time to the frontier of partial choices that no other beats in both size and error.
    """
    size, error = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
    reserved, history = sum(int(some.min()) for some in sizes), []
    for item_sizes, item_errors in zip(sizes, errors, strict=True):
        reserved -= int(item_sizes.min())
        size, order = (size.unsqueeze(1) + item_sizes).flatten().sort(stable=True)
        error = (error.unsqueeze(1) + item_errors).flatten()[order]
        improves = error < torch.cat([error.new_full((1,), torch.inf), error.cummin(0).values[:-1]])
        kept = (improves & (size + reserved <= available)).nonzero().flatten()
        if len(kept) > _FRONTIER:
            kept = kept[torch.linspace(0, len(kept) - 1, _FRONTIER).long()]
        size, error = size[kept], error[kept]
        history.append(order[kept])
    picks, position = [], len(size) - 1
    for sources, item_sizes in zip(reversed(history), reversed(sizes), strict=True):
        position, pick = divmod(int(sources[position]), len(item_sizes))
        picks.append(pick)
    return picks[::-1]
