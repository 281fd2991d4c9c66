"""Follow a weight through the views, casts and copies that a model makes of it before it multiplies."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mxquant._layers import CONVOLUTIONS
from mxquant.quantize import Target

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "clone", "neg"}
_SCALINGS = {"mul", "div", "true_divide"}  # One factor for the whole weight does not change its best rounding.
_AUGMENTED = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_WRITING_METHODS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _AUGMENTED)}  # `__set__` is `x.data = y`.


def is_in_place(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    return name in _WRITING_METHODS if name.endswith("__") else name.endswith("_") and name != "requires_grad_"


class Operand(NamedTuple):
    """A tensor that holds values of the weight of target number `index`."""

    index: int  # type: ignore[assignment]
    layout: Tensor  # the same view of a contiguous meta tensor, whose strides say what each dimension runs along
    experts: Sequence[int] | None  # the expert of each matrix in that meta tensor; None for a plain weight
    rebuild: Callable[[Tensor], Tensor]  # makes this tensor from another weight, by the same calls
    copied: bool = False  # whether it has memory of its own


class Operands:
    """The live tensors that come from the targets' weights."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._known, self._targets = WeakIdKeyDictionary(), targets
        # The in-place ops on each whole weight, as when RWKV rescales its layers. A quantized weight gets them too.
        self.writes = defaultdict[int, list[Callable[[Tensor], Any]]](list)
        for index, target in enumerate(targets):
            layout = torch.empty(target.weight.shape, device="meta")
            is_stack = layout.dim() == 3 and not isinstance(target.module, CONVOLUTIONS)
            operand = Operand(index, layout, range(len(layout)) if is_stack else None, lambda weight: weight)
            self._known.update((place.weight, operand) for place in (target, *target.tied))

    def get(self, x: Any) -> Operand | None:
        return self._known.get(x) if isinstance(x, Tensor) else None

    def follow(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Record what a finished call made of its first argument, if that is an operand."""
        x, *rest = args[::-1] if name == "mul" and self.get(args[-1]) else args
        source = self.get(x)
        if source and source.copied and (name == "__setitem__" or (name.endswith("_") and result is x)):
            # After a write, neither the copy nor its views hold the weight's values.
            for written in [tensor for tensor in self._known if tensor.untyped_storage() is x.untyped_storage()]:
                del self._known[written]
        if source is None:
            return

        def call(tensor: Tensor) -> Any:
            return func(tensor, *rest, **kwargs)

        def rebuild(weight: Tensor) -> Any:
            return call(source.rebuild(weight))

        layout, other = source.layout, rest[0] if rest else None
        if result is x:
            weight = self._targets[source.index].weight
            if is_in_place(name) and not source.copied and x.is_set_to(weight):
                self.writes[source.index].append(call)
        elif name in _CASTS or (name in _SCALINGS and (not isinstance(other, Tensor) or other.numel() == 1)):
            if isinstance(result, Tensor) and result.shape == x.shape:
                self._known[result] = source._replace(rebuild=rebuild, copied=True)
        elif name == "__getitem__" and source.experts and _gathers_experts(layout, other):
            experts = [source.experts[position] for position in rest[0].tolist()]
            self._known[result] = Operand(source.index, layout.new_empty(result.shape), experts, rebuild, True)
        elif _is_view(result, x):
            with contextlib.suppress(RuntimeError):  # A copy may allow a view that the weight does not.
                if _is_view(view := call(layout), layout):
                    self._add_views(result, source._replace(layout=view, rebuild=rebuild))

    def _add_views(self, result: Any, whole: Operand) -> None:
        if isinstance(result, Tensor):
            self._known[result] = whole
            return
        for position, part in enumerate(result):  # of chunk, split or unbind

            def rebuild(weight: Tensor, position: int = position) -> Tensor:
                return whole.rebuild(weight)[position]

            self._known[part] = whole._replace(layout=whole.layout[position], rebuild=rebuild)


def _gathers_experts(layout: Tensor, index: Any) -> bool:
    """Whether `layout[index]` copies whole matrices out of the whole stack."""
    whole = layout.dim() == 3 and layout.is_contiguous() and layout.nbytes == layout.untyped_storage().nbytes()
    return whole and isinstance(index, Tensor) and index.dim() == 1 and index.dtype in (torch.int32, torch.int64)


def _is_view(result: Any, x: Tensor) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    if type(first) is not Tensor or first.layout != torch.strided:
        return False
    # Under torch.func, results are wrappers that have no storage.
    return torch.func.debug_unwrap(first).untyped_storage() is torch.func.debug_unwrap(x).untyped_storage()
