"""Choosing the weights to quantize, with a reason for each one that stays dense. Nothing is changed here."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mxquant._layers import offloaded_weights, own_parameters, weight_axes
from mxquant._torch_private import uncompiled
from mxquant.config import ENLARGED, MXConfig, WeightConfig, is_enlarged
from mxquant.formats import DENSE_DTYPES, check_dense
from mxquant.quantize.defaults import CONVOLUTION, dense_by_default
from mxquant.quantize.recipes import ConfigOrRecipe, Rules
from mxquant.tensor import MXTensor, tie_key

FilterFn = Callable[[nn.Module, str], bool]

ALREADY_QUANTIZED = "already quantized"
_UNKNOWN_AXIS = -1
_MXFP4 = MXConfig()


@dataclass(frozen=True)
class Target:
    """A weight to quantize. It holds no tensor, so that each dense weight is freed as soon as it is replaced."""

    fqn: str  # of the parameter
    module: nn.Module
    name: str
    axis: int  # the dimension that the module's product sums over; never negative
    tied: tuple["Target", ...] = ()  # the other places that hold the same weight
    config: WeightConfig = _MXFP4
    model: nn.Module | None = field(default=None, repr=False)  # in which `fqn` is its name

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)


class Plan(NamedTuple):
    """The weights to quantize, and those that stay dense."""

    targets: list[Target]
    skipped: dict[str, str]  # the reason for each other parameter of two or more dimensions, by name


def plan(
    model: nn.Module,
    filter_fn: FilterFn | None = None,
    config: ConfigOrRecipe | None = None,
    ties: Mapping[str, str] | None = None,
) -> Plan:
    """Choose and check the weights that `quantize_` would replace. No values are read, so a meta model works too.

    Without a `config`, the format is still open, so no weight is left out because packing would enlarge it.
    `ties` maps the name of a parameter to that of another one which it is going to be tied to.
    """
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, fqn), not {type(filter_fn).__name__}")
    model = uncompiled(model)
    rules, parameters = Rules(_MXFP4 if config is None else config), distinct_parameters(model, ties)
    rules.warn_of_unused_keys(place.fqn for places in parameters for place in places)
    defaults = dense_by_default(model) if filter_fn is None else {}
    result = Plan([], {})
    for places in parameters:
        first, *others = places
        if not is_lazy(first.weight) and first.weight.dim() < 2:
            continue
        named, chosen = _config_for(places, rules)
        deliberate = named or filter_fn is not None  # Only then is a tied weight packed.
        reasons = [_why_dense(place, {} if named else defaults, filter_fn, chosen) for place in places]
        if others and (not deliberate or any(reasons) or len({place.axis for place in places}) > 1):
            for place, reason in zip(places, reasons, strict=True):
                partner = others[0] if place is first else first
                keep_reason = reason == ALREADY_QUANTIZED or deliberate
                result.skipped[place.fqn] = reason if reason and keep_reason else f"tied to {partner.fqn}"
        elif reasons[0] == CONVOLUTION and _is_too_narrow(first, rules):
            result.skipped[first.fqn] = ENLARGED
        elif reasons[0]:
            result.skipped[first.fqn] = reasons[0]
        elif chosen and config is not None and is_enlarged(first.weight, chosen, first.axis):
            result.skipped.update(dict.fromkeys((place.fqn for place in places), ENLARGED))
        elif chosen:
            check_dense(first.fqn, first.weight)
            tied = tuple(replace(other, config=chosen) for other in others)
            result.targets.append(replace(first, tied=tied, config=chosen))
    return result


def _is_too_narrow(place: Target, rules: Rules) -> bool:
    """Whether a recipe would gain nothing by naming this weight, under any of its configs."""
    configs = {config for config in rules.configs.values() if config}
    if not configs or is_lazy(place.weight):
        return False
    return all(is_enlarged(place.weight, config, place.axis) for config in configs)


def has_packable_dtypes(module: nn.Module, fqn: str) -> bool:
    """The filter that picks all that can be packed. Other tools keep float8 or integer codes in parameters."""
    return all(parameter.dtype in DENSE_DTYPES for parameter in module.parameters(recurse=False))


def _config_for(places: list[Target], rules: Rules) -> tuple[bool, WeightConfig | None]:
    """Whether the recipe names a weight under any of its names, and the weight's config."""
    named = {place.fqn: rules.configs[keys[0]] for place in places if (keys := rules.keys_for(place.fqn))}
    if len(set(named.values())) > 1:
        choices = " and ".join(f"{fqn} {config}" for fqn, config in named.items())
        raise ValueError(f"tied weights need one config, but the recipe gives {choices}; name only one of them")
    return bool(named), next(iter(named.values()), rules.default)


def distinct_parameters(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[list[Target]]:
    """For each distinct parameter, the places that hold it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    places = defaultdict(list)
    for prefix, module in model.named_modules():
        axes = weight_axes(module)
        for name, parameter in own_parameters(module).items():
            fqn = f"{prefix}.{name}" if prefix else name
            key = tie_key(model.get_parameter(ties[fqn]) if ties and fqn in ties else parameter)
            places[key].append(Target(fqn, module, name, axes.get(name, _UNKNOWN_AXIS), model=model))
    return list(places.values())


def _why_dense(
    place: Target, defaults: Mapping[nn.Module, str], filter_fn: FilterFn | None, config: WeightConfig | None
) -> str | None:
    """Why this parameter is not quantized, or None if it is."""
    weight = place.weight
    if isinstance(weight, MXTensor):
        return ALREADY_QUANTIZED
    if place.module in defaults:
        return defaults[place.module]
    if is_lazy(weight):
        return "not initialized until the model has run once"
    if isinstance(place.module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return "transposed convolutions have no packed form"
    if place.axis == _UNKNOWN_AXIS:
        return f"not a linear weight ({type(place.module).__name__})"
    if type(weight) not in (Tensor, nn.Parameter):
        return f"not a plain tensor ({type(weight).__name__})"
    if weight.is_meta and offloaded_weights(place.module) is not None:
        return "offloaded by accelerate"
    if filter_fn is not None and not filter_fn(place.module, place.fqn.rpartition(".")[0]):
        return "not picked by filter_fn"
    return None if config else "dense in the recipe"
