"""`simulate`: deciding which products of a model to round, and to which formats."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mxquant._layers import CONVOLUTIONS, own_parameters, weight_axes
from mxquant._messages import lines_by_reason
from mxquant._torch_private import no_autocast, uncompiled
from mxquant.formats import DENSE_DTYPES
from mxquant.interception.equations import equation
from mxquant.interception.mode import Args, Kwargs, ProductMode
from mxquant.quantize import FilterFn, Target
from mxquant.quantize.choosing import distinct_parameters
from mxquant.quantize.defaults import dense_by_default
from mxquant.simulation.products import RoundedProduct, attention
from mxquant.simulation.rounding import FormatLike, checked_format, fake_quantize
from mxquant.simulation.running import RunningModules
from mxquant.tensor import DecodedView, MXTensor
from mxquant.tensor.calls import autocast_dense

_UNSEEN = "no product was seen; it has none, did not run, or runs in a kernel that simulate cannot look into"
_NOT_PICKED = "not picked by filter_fn"
# The parameters from which a parametrization, or pruning or an older weight_norm, computes a weight.
_COMPUTED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$|\b(weight)_(?:orig|g|v)$")
_simulated = weakref.WeakSet[nn.Module]()


@dataclass(repr=False)
class Simulation:
    """What `simulate` has done so far. A layer is listed under its weight's name, and attention under its module's."""

    rounded: dict[str, tuple[str, ...]] = field(default_factory=dict)  # which arguments applied, such as "weights"
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each product that was left as it is

    def __repr__(self) -> str:
        rounded = lines_by_reason("Rounded", {name: ", ".join(operands) for name, operands in self.rounded.items()})
        return "\n".join([*(rounded or ["Rounded nothing"]), *lines_by_reason("Skipped", self.skipped)])


class _Formats(NamedTuple):
    weights: FormatLike | None
    activations: FormatLike | None
    attention: FormatLike | None
    gradients: FormatLike | None


@contextlib.contextmanager
def simulate(
    model: nn.Module,
    weights: FormatLike | None = None,
    activations: FormatLike | None = None,
    attention: FormatLike | None = None,
    gradients: FormatLike | None = None,
    filter_fn: FilterFn | None = None,
) -> Iterator[Simulation]:
    """Within the block, the model's products run on rounded operands. The model itself is not changed.

    Each format is anything that `fake_quantize` takes, and None leaves those operands as they are. An operand is
    rounded each time a product gets it, in blocks along the dimension that the product sums over. For a convolution
    that is the input channels of a group. Compiled code runs eagerly.

    An MX format's name means the OCP standard's "floor" scales. To predict `quantize_`, pass an `MXConfig`.

    Args:
        model: any module.
        weights: for the weights of linear layers, convolutions and experts, and any other parameter in a product.
        activations: for what those weights multiply.
        attention: for queries, keys, probabilities and values: in `scaled_dot_product_attention`, and in products of
            two activations. In modules of transformers, the latter count only if the class is named for attention.
        gradients: for the output's gradient in both backward products of each layer, and of attention if `attention`
            is given. The other operand is rounded anew, to its own format, along the backward product's sum. A
            convolution's weight gradient sums over samples and positions, in that order. With None, the gradient passes
            straight through the forward pass's rounding.
        filter_fn: `filter_fn(module, fqn)` picks layers, and attention is rounded if its module or one inside is
            picked. By default, convolutions and whatever `quantize_` picks: no embeddings, output heads or routers.

    Yields:
        A record that fills as the model runs. `rounded` maps each layer's weight and each attention module, by name,
        to the operands that were rounded. `skipped` gives the reason for the others. Print it for a summary.

    Raises:
        TypeError: `model` is not a module, `filter_fn` is not a function, or a format is another kind of config.
        ValueError: a format's name is not known, or part of the model is in another `simulate` block.
    """
    formats = _Formats(weights, activations, attention, gradients)
    for name, format in formats._asdict().items():
        if format is not None:
            checked_format(format, name)
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of (module, fqn), not {type(filter_fn).__name__}")
    mode = _Simulator(uncompiled(model), formats, filter_fn)
    if any(module in _simulated for module in mode.names):
        raise ValueError("part of this model is in another simulate block, and would be rounded twice; use one block")
    _simulated.update(mode.names)
    try:
        with torch.compiler.set_stance("force_eager"), mode.running.tracking():
            yield mode.record
    finally:
        _simulated.difference_update(mode.names)


class _Simulator(ProductMode):
    def __init__(self, model: nn.Module, formats: _Formats, filter_fn: FilterFn | None) -> None:
        super().__init__(_tracked_tensors(model))
        self.formats, self.names = formats, {module: name for name, module in model.named_modules()}
        self.running, self.record = RunningModules(self.names, self), Simulation()
        self.rounds_layers = (formats.weights, formats.activations, formats.gradients) != (None, None, None)
        if filter_fn is None:
            self.left_out = {m: why for m, why in dense_by_default(model).items() if not isinstance(m, CONVOLUTIONS)}
        else:
            self.left_out = {module: _NOT_PICKED for module, name in self.names.items() if not filter_fn(module, name)}

        for place in (place for target in self.targets for place in (target, *target.tied)):
            if self.rounds_layers and isinstance(place.weight, nn.Parameter) and place.weight.dim() > 1:
                self.record.skipped[_COMPUTED.sub(r"\1\2", place.fqn)] = self.left_out.get(place.module, _UNSEEN)
        for module in self.names if formats.attention is not None else ():
            if [part for part in module.modules() if type(part).__name__.endswith("Attention")] == [module]:
                self.record.skipped[self._name(module)] = self._why_skip_attention(module) or _UNSEEN

    def product(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
        if getattr(func, "namespace", None) == "mxquant":  # Our own `linear` op takes packed bytes.
            return None
        if (parsed := equation(name, args)) is None:
            self._note_unknown(name)
        if parsed is None or not parsed.summed:
            return None
        factors, module = args[parsed.start : parsed.start + 2], self.running.innermost
        places = [self._place(x) for x in factors]
        if module is not None and places == [None, None] and (name == "linear" or name.startswith("conv")):
            places[1] = Target(self._name(module, "weight"), module, "weight", 1)  # as a parametrization computes it
        if weights := [place for place in places if place]:
            if not self.rounds_layers or len(weights) > 1:  # A product of two weights only makes another weight.
                return None
            key, why = weights[0].fqn, self._why_skip_layer(weights[0])
            roles = ["weights" if place else "activations" for place in places]
        elif module is not None and self.formats.attention is not None and _may_be_attention(module):
            key, why, roles = self._name(module), self._why_skip_attention(module), ["attention", "attention"]
        else:
            return None
        formats = self._choose_formats(key, why, roles, factors)
        return RoundedProduct(name, func, args, kwargs, parsed, formats).run() if formats else None

    def attention(self, func: Any, args: Args, kwargs: Kwargs) -> Tensor:
        if (module := self.running.innermost) is None or self.formats.attention is None:
            return func(*args, **kwargs)
        mask = args[3] if args[3:] else kwargs.get("attn_mask")
        why = self._why_skip_attention(module) or (None if mask is None else _why_not_plain(mask))
        if not (formats := self._choose_formats(self._name(module), why, ["attention"] * 3, args[:3])):
            return func(*args, **kwargs)

        def matmul(*factors: Tensor) -> Tensor:
            parsed = equation("matmul", factors)
            assert parsed is not None
            return RoundedProduct("matmul", torch.matmul, factors, {}, parsed, formats[1:]).run()

        dtype = autocast_dense(args[0]).dtype
        with no_autocast():
            return attention(matmul, *args, **kwargs).to(dtype)

    def other(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self.operands.writes.clear()  # An optimizer's steps would pile up there.
        if name == "flex_attention":
            self._note_unknown(name)
        if func is F.embedding and self.formats.weights is not None and (place := self._place(args[1])):
            why = self._why_skip_layer(place) or (None if weight_axes(place.module) else "not a plain embedding")
            if formats := self._choose_formats(place.fqn, why, ["weights"], args[1:2], has_backward_products=False):
                args = args[0], fake_quantize(args[1], formats[0]), *args[2:]
        return func(*args, **kwargs)

    def _choose_formats(
        self, key: str, why: str | None, roles: list[str], operands: Args, has_backward_products: bool = True
    ) -> Any:
        """The operands' formats and then the gradient's, or None if there is nothing to round. Updates the record."""
        chosen = {role: getattr(self.formats, role) for role in roles}
        chosen["gradients"] = self.formats.gradients if has_backward_products and torch.is_grad_enabled() else None
        if self.record.skipped.get(key) == _UNSEEN:
            del self.record.skipped[key]
        note = None
        for role, x in zip(roles, operands, strict=True):
            if role == "weights" and isinstance(x, MXTensor | DecodedView):
                note, chosen[role] = chosen[role] and "the weight is packed, and keeps its own format", None
            else:
                why = why or _why_not_plain(x) or (None if x.dtype in DENSE_DTYPES else f"an operand is {x.dtype}")
        if not any(x.requires_grad for x in operands):
            chosen["gradients"] = None
        if self.formats.gradients is not None and self.running.is_in_custom_function():
            note = "a custom autograd function computes its gradients"
        if reason := why or note:
            self.record.skipped[key] = reason
        applied = {role for role, format in chosen.items() if format is not None}
        if why or not applied:
            return None
        self.running.check_repeatable()
        applied.update(self.record.rounded.get(key, ()))
        self.record.rounded[key] = tuple(role for role in _Formats._fields if role in applied)
        return tuple(chosen[role] for role in (*roles, "gradients"))

    def _note_unknown(self, name: str) -> None:
        """Record a call that may be attention, and that cannot be rounded. Weights are listed as unseen anyway."""
        if (module := self.running.innermost) is not None and self.formats.attention is not None:
            self.record.skipped[self._name(module)] = f"simulate cannot take apart its call of {name}"

    def _place(self, x: Tensor) -> Target | None:
        """The parameter or buffer that a factor is, or is a view or cast of. If tied, the running module's."""
        module = self.running.innermost
        if operand := self.operands.get(x):
            places = [target := self.targets[operand.index], *target.tied]
            return max(places, key=lambda place: place.module is module)
        # FSDP and offloading swap parameters while the model runs, so `operands` does not know the new ones.
        if module is not None and isinstance(x, nn.Parameter | MXTensor | DecodedView):
            parameters = own_parameters(module)
            name = next((name for name, parameter in parameters.items() if parameter is x), "weight")
            return Target(self._name(module, name), module, name, 1) if parameters else None
        return None

    def _name(self, module: nn.Module, parameter: str = "") -> str:
        return ".".join(filter(None, [self.names[module], parameter])) or type(module).__name__

    def _why_skip_layer(self, place: Target) -> str | None:
        is_buffer = any(name == place.name for name, _ in place.module.named_buffers(recurse=False))
        return "a buffer, not a weight" if is_buffer else self.left_out.get(place.module)

    def _why_skip_attention(self, module: nn.Module) -> str | None:
        return _NOT_PICKED if all(self.left_out.get(part) == _NOT_PICKED for part in module.modules()) else None


def _tracked_tensors(model: nn.Module) -> list[Target]:
    """Parameters, and buffers too, since a product such as that of RoPE's frequencies is not attention."""
    targets = [replace(first, tied=tuple(others)) for first, *others in distinct_parameters(model)]
    for prefix, module in model.named_modules():
        buffers = module.named_buffers(prefix, recurse=False)
        targets += [Target(fqn, module, fqn.rpartition(".")[2], 0) for fqn, _ in buffers]
    return [target for target in targets if not nn.parameter.is_lazy(target.weight)]


def _may_be_attention(module: nn.Module) -> bool:
    """Whether a product of two activations counts as attention. transformers also has them in losses and heads."""
    if type(module).__module__.startswith("transformers"):
        return bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))
    return not weight_axes(module)


def _why_not_plain(x: Tensor) -> str | None:
    is_plain = type(x) in (Tensor, nn.Parameter) and not x.is_nested
    return None if is_plain else f"an operand is a {'nested tensor' if x.is_nested else type(x).__name__}"
