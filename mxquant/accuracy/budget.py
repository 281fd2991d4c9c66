"""Spend a budget of bytes on the weights whose rounding harms the model's output most."""

import contextlib
import functools
import math
import numbers
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant._messages import format_bytes, listing, parse_bytes
from mxquant._torchao import FqnToConfig
from mxquant.accuracy.batches import Batch, as_batches, evaluating
from mxquant.accuracy.sensitivity import Sensitivity
from mxquant.config import MXConfig, WeightConfig, quantize_weight
from mxquant.quantize import FilterFn, Target, has_packable_dtypes, model_bytes, plan
from mxquant.quantize.recipes import recipe_of
from mxquant.quantize.siblings import sibling_groups
from mxquant.tensor import MXTensor

MXFP4 = MXConfig(scale_rounding="search")
MXFP6 = MXConfig(elem_dtype="fp6_e2m3", scale_rounding="search")
MXFP8 = MXConfig(elem_dtype="fp8_e4m3", scale_rounding="search")
MXINT8 = MXConfig(elem_dtype="int8", scale_rounding="search")
NVFP4 = MXConfig(scale_rounding="search", round_scales_to_power_of_2=False)
Q5_0 = MXConfig(elem_dtype="q5_0", scale_rounding="search")
# These have the least error for their size: an e4m3 scale fits a block better than a power of two does.
# MXFP4 has no tensor scale, and so is the only one that reaches exactly 4.25 bits.
CANDIDATES = (MXFP4, replace(NVFP4, block_size=32), NVFP4, replace(NVFP4, elem_dtype="fp6_e2m3", block_size=32), MXINT8)

Options = Sequence[WeightConfig | None]  # what a weight may become; None leaves it dense

_FRONTIER = 4096  # how many partial recipes that the search keeps
_NEVER_FITS = 2**46  # bytes
_TIE_BREAK = 1e-9  # how much the weights' own rounding errors count, beside the errors of the output


class Destination(NamedTuple):
    """Where the packed model is going: a checkpoint format, or by default memory."""

    # The size of all that would be written with a recipe. Raises ValueError if the format cannot hold that model.
    check: Callable[[FqnToConfig], int] | None = None
    stored_bytes: Callable[[Tensor, str], int] = lambda weight, _: weight.nbytes  # of one weight, given its name
    groups: Callable[[Collection[str]], list[list[str]]] = sibling_groups  # of names that must have one format
    calibrated: bool = False  # whether `gptq_` will round the weights on the way


def choose(
    model: nn.Module,
    load: Callable[[], tuple[nn.Module, Iterable[Any]]],
    bits: float | None,
    max_bytes: int | str | None,
    options_for: Callable[[Target], Options],
    destination: Destination = Destination(),  # noqa: B008
    filter_fn: FilterFn | None = None,
) -> FqnToConfig:
    """`choose_formats`, with options for each weight, smallest first. One with no config is outside the budget.

    `model` may be on the meta device, and `load` returns it with its values, and the batches. An impossible budget,
    or a model that the destination cannot hold, is refused before that call.
    """
    max_bytes = parse_bytes(max_bytes) if isinstance(max_bytes, str) else max_bytes
    targets, groups = _grouped(model, options_for, destination, filter_fn)
    if not targets:
        reasons = plan(model, filter_fn, MXFP4).skipped or "none at all"
        raise ValueError(f"the model has no dense weights to choose formats for: {reasons}")
    options, refusal = _supported(groups, [options_for(group[0]) for group in groups], destination.check)
    sizes = [
        torch.tensor([sum(_size(target, config, destination) for target in group) for config in some])
        for group, some in zip(groups, options, strict=True)
    ]

    def recipe(picks: list[int]) -> FqnToConfig:
        return _recipe(groups, [some[pick] for some, pick in zip(options, picks, strict=True)])

    smallest, least = recipe([int(some.argmin()) for some in sizes]), sum(int(some.min()) for some in sizes)
    unpacked = model_bytes(model) - sum(target.weight.nbytes for target in targets.values())
    others = destination.check(smallest) - least if destination.check else unpacked
    try:
        available = _available_bytes(targets.values(), least, others, bits, max_bytes)
    except ValueError as error:
        raise ValueError(f"{error}. Some weights stay dense, because {refusal}" if refusal else str(error)) from None
    errors = _group_errors(groups, options, *load(), destination.calibrated)
    if destination.check is None:
        return recipe(_least_error(sizes, errors, available))

    if all(None in some for some in options):  # A packed checkpoint needs at least one packed weight.
        available = min(available, sum(int(some.max()) for some in sizes) - 1)
    # Readers have rules that span layers too. If the best mixture breaks one, a single config and dense weights remain.
    for allowed in None, *reversed(dict.fromkeys(config for some in options for config in some if config)):
        costs = [_only(allowed, some, size) for some, size in zip(options, sizes, strict=True)]
        limit = available
        with contextlib.suppress(ValueError):
            while limit >= sum(int(some.min()) for some in costs):
                best = recipe(_least_error(costs, errors, limit))
                if (excess := destination.check(best) - (max_bytes or math.inf)) <= 0:
                    return best
                limit -= int(excess)  # The size of a file's header depends on the recipe.
    return smallest


def preferred(model: nn.Module, options_for: Callable[[Target], Options], destination: Destination) -> FqnToConfig:
    """The recipe that gives each weight the first of its options that the destination holds. No values are read."""
    _, groups = _grouped(model, options_for, destination)
    options = [options_for(group[0]) for group in groups]
    recipe = _recipe(groups, [some[0] for some in options])
    if destination.check is None:
        return recipe
    with contextlib.suppress(ValueError):
        destination.check(recipe)
        return recipe
    options, refusal = _supported(groups, options, destination.check)
    sizes = [sum(target.weight.numel() for target in group) for group in groups]
    if 2 * sum(size for size, some in zip(sizes, options, strict=True) if not any(some)) > sum(sizes):
        raise ValueError(refusal)  # Most of the model would stay dense.
    with contextlib.suppress(ValueError):
        destination.check(recipe := _recipe(groups, [some[0] for some in options]))
        return recipe
    # Readers have rules that span layers too. The last config of each weight is the one that most of them allow.
    destination.check(recipe := _recipe(groups, [next(filter(None, reversed(some)), None) for some in options]))
    return recipe


def _grouped(
    model: nn.Module,
    options_for: Callable[[Target], Options],
    destination: Destination,
    filter_fn: FilterFn | None = None,
) -> tuple[dict[str, Target], list[list[Target]]]:
    """The weights that have a config among their options: by name, and in the groups that get one format."""
    picked = packable(model) if filter_fn is None else plan(model, filter_fn).targets
    targets = {target.fqn: target for target in picked if any(options_for(target))}
    return targets, [[targets[fqn] for fqn in names] for names in destination.groups(targets)]


def _recipe(groups: list[list[Target]], configs: Options) -> FqnToConfig:
    chosen = [(target, config) for group, config in zip(groups, configs, strict=True) for target in group if config]
    return recipe_of({place.fqn: config for target, config in chosen for place in (target, *target.tied)})


def _only(config: WeightConfig | None, options: Options, sizes: Tensor) -> Tensor:
    """The sizes, changed so that no other config fits a budget. If `config` is not an option, they stay."""
    excluded = [config is not None and config in options and option not in (config, None) for option in options]
    return sizes.masked_fill(torch.tensor(excluded), _NEVER_FITS)


def _supported(
    groups: list[list[Target]], options: list[Options], check: Callable[[FqnToConfig], int] | None
) -> tuple[list[Options], str | None]:
    """Each group's options without those that `check` refuses, and its reason if that leaves a group dense."""

    def why_refused(config: WeightConfig, indices: list[int]) -> str | None:
        try:
            if check:
                check(_recipe([groups[index] for index in indices], [config] * len(indices)))
        except ValueError as error:
            return str(error)
        return None

    options = list(options)
    reasons: dict[int, str] = {}
    for config in dict.fromkeys(config for some in options for config in some if config):
        users = [index for index, some in enumerate(options) if config in some]
        kinds = defaultdict(list)  # The same layer of each block is tried only once.
        for index in users if why_refused(config, users) else []:
            kinds[tuple((re.sub(r"\d+", "", t.fqn), t.weight.shape) for t in groups[index])].append(index)
        for indices in kinds.values():
            if reason := why_refused(config, indices):
                for index in indices:
                    options[index] = [option for option in options[index] if option != config]
                    reasons.setdefault(index, reason)
    unpackable = [index for index in reasons if not any(options[index])]
    if unpackable and (not any(map(any, options)) or not all(options)):  # Nothing is left, or the user named a config.
        raise ValueError(reasons[min(unpackable, key=lambda index: len(options[index]))])
    return options, reasons[unpackable[0]] if unpackable else None


def packable(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[Target]:
    """The weights that `quantize_` packs by default, with the embedding and the output head. See `plan` for `ties`."""
    usual, heads = {target.fqn for target in plan(model, ties=ties).targets}, head_and_embedding(model)
    possible = plan(model, has_packable_dtypes, ties=ties).targets
    return [t for t in possible if t.fqn in usual or any(place.module in heads for place in (t, *t.tied))]


def head_and_embedding(model: Any) -> set[nn.Module]:
    """The layers with a row for each token: those that a transformers model names, or else those that look so."""
    if not hasattr(model, "get_input_embeddings"):
        modules = model.named_modules()
        return {module for name, module in modules if isinstance(module, nn.Embedding) or name.endswith("lm_head")}
    layers = {model.get_output_embeddings()}
    with contextlib.suppress(NotImplementedError):
        layers.add(model.get_input_embeddings())
    with contextlib.suppress(AttributeError):  # Gemma 3n and 4 have a second, larger table.
        layers.add(model.get_per_layer_input_embeddings())
    return {layer for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)}


def _size(target: Target, config: WeightConfig | None, destination: Destination) -> int:
    weight = target.weight.to("meta")
    return destination.stored_bytes(quantize_weight(weight, config, target.axis) if config else weight, target.fqn)


def _available_bytes(
    targets: Iterable[Target], least: int, others: int, bits: float | None, max_bytes: int | None
) -> int:
    """The bytes that the targets may take beside the `others`. Raises ValueError if that is less than `least`."""
    if (bits is None) == (max_bytes is None):
        raise TypeError("give a budget as either bits or max_bytes")
    name, budget = ("bits", bits) if max_bytes is None else ("max_bytes", max_bytes)
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"{name} must be a number, not {type(budget).__name__}")
    values = sum(target.weight.numel() for target in targets)
    available = float(budget) * values / 8 if max_bytes is None else float(budget) - others
    if not available >= least:
        asked = f"{budget} bits a weight" if max_bytes is None else f"{budget} bytes"
        raise ValueError(
            f"the model cannot fit in {asked}; the smallest possible size is {format_bytes(others + least)} "
            f"({others + least} bytes), at {math.ceil(800 * least / values) / 100} bits a weight"
        )
    return int(min(available, _NEVER_FITS - 1))


def _group_errors(
    groups: list[list[Target]], options: list[Options], model: nn.Module, batches: Iterable[Any], calibrated: bool
) -> list[Tensor]:
    """What each option of each group adds to the output error."""
    loaded = {target.fqn: target for target in plan(model, has_packable_dtypes).targets}
    members = [(loaded[t.fqn], index) for index, group in enumerate(groups) for t in group if any(options[index])]
    targets, their_options = [target for target, _ in members], [options[index] for _, index in members]
    found = _errors(model, targets, their_options, as_batches(batches, model), calibrated)
    errors = [torch.zeros(len(some), dtype=torch.float64) for some in options]
    for (_, index), error in zip(members, found, strict=True):
        errors[index][[config is not None for config in options[index]]] += error
    return errors


def _errors(
    model: nn.Module, targets: list[Target], options: list[Options], batches: list[Batch], calibrated: bool
) -> list[Tensor]:
    """What each config of each target adds to the output error."""

    @functools.lru_cache(maxsize=4)  # Casting for each batch costs little, and keeps no packed copies of the model.
    def roundings(index: int) -> list[MXTensor]:
        target = targets[index]
        return [quantize_weight(target.weight, config, target.axis) for config in options[index] if config]

    if absent := [target.fqn for target in targets if target.weight.is_meta]:
        raise ValueError(f"{absent[0]} is on the meta device; load the model's weights first")
    measured = Sensitivity(model, targets, roundings, calibrated)
    with evaluating(model):
        for batch in tqdm(batches, desc="Choosing formats", unit="batch", disable=None):
            measured.run(batch)
    found = measured.effects
    if measured.obstacle:
        warnings.warn(f"formats are chosen by each layer's own error, since {measured.obstacle}", stacklevel=5)
        found = {index: error / (measured.sizes[index] or 1) for index, error in measured.errors.items()}
    if not all(error.isfinite().all() for error in found.values()):
        raise ValueError("the batches give the model's layers or outputs a NaN or an Inf")
    squares = functools.cache(lambda index: _weight_errors(targets[index], roundings(index)))
    if missed := [target.fqn for index, target in enumerate(targets) if index not in found]:
        warnings.warn(f"no batch shows the effect of {listing(missed)}; it is taken to be average", stacklevel=5)
        # The mean effect of a unit of squared error in a weight.
        rate = float(sum(map(torch.sum, found.values())) / sum(squares(index).sum() for index in found)) if found else 1
        found = {index: rate * squares(index) for index in range(len(targets)) if index not in found} | found
    # Where the output cannot tell options apart, or from the dense weight, the one nearest to that weight is best.
    tied = [index for index, error in found.items() if not error.all() or len(error.unique()) < len(error)]
    if spread := float(sum(squares(index).sum() for index in tied)):
        rate = _TIE_BREAK * (float(sum(map(torch.sum, found.values()))) or 1) / spread
        found = found | {index: found[index] + rate * squares(index) for index in tied}
    return [found[index] for index in range(len(targets))]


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
