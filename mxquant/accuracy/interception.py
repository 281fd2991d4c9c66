"""Intercept the matrix products that a model makes with its weights, and redo them with quantized ones."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mxquant._layers import CONVOLUTIONS, kernel_positions
from mxquant.accuracy import widening
from mxquant.accuracy.batches import Batch
from mxquant.accuracy.isolation import ModelState
from mxquant.accuracy.outputs import copy_output, sum_of_squares
from mxquant.accuracy.paging import note_use
from mxquant.interception.equations import CONVOLUTION_DEFAULTS, CONVOLUTION_NAMES, Equation, equation
from mxquant.interception.mode import Args, Kwargs, ProductMode
from mxquant.interception.operands import Operand
from mxquant.quantize import Target, has_packable_dtypes, plan
from mxquant.tensor import MXTensor
from mxquant.tensor.convolution import patches, windows

# The calls that turn a tensor's values into Python values, on which a model can branch.
_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose", "nonzero"}
_MOST_PATCH_VALUES = 1 << 25  # A convolution's patches for one batch hold at most about twice this many values.


@dataclass
class Product:
    """A call that multiplies an input by a target's weight, or by some of its rows or experts."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    equation: Equation
    side: int  # 0 if the weight is the left factor, and 1 if it is the right
    operand: Operand
    target: Target
    writes: Sequence[Callable[[Tensor], Any]]  # the in-place ops that the model has applied to the weight in this run

    def __post_init__(self) -> None:
        self.index = self.operand.index
        self._labels, self._input_labels = self.equation.factors[self.side], self.equation.factors[1 - self.side]
        self._factor = self.args[self.equation.start + 1 - self.side]
        dims = sorted(range(len(self._labels)), key=self.operand.layout.stride, reverse=True)
        self._shared = [dim for dim in dims if self._labels[dim] in self._input_labels]
        self._summed = [dim for dim in self._shared if self._labels[dim] not in self.equation.output]
        self._matrix_size = max(1, math.prod(self.target.weight.shape[-2:]))

    def sums_over_blocks(self) -> bool:
        """Whether the summed dimensions make up exactly the one that the weight's blocks run along."""
        layout, shape, axis = self.operand.layout, self.target.weight.shape, self.target.axis
        if kernel_positions(self.target.module) > 1 or group_count(self.target) > 1:
            return False  # This product uses only a part of such a convolution's weight.
        stride = math.prod(shape[axis + 1 :])
        for dim in reversed(self._summed):
            if layout.shape[dim] > 1 and layout.stride(dim) != stride:
                return False
            stride *= layout.shape[dim]
        return stride == math.prod(shape[axis:])

    @functools.cached_property
    def input(self) -> Tensor:
        """The other factor, with the summed dimension last."""
        return merged_last(self._factor, [self._input_labels.index(self._labels[dim]) for dim in self._summed])

    @property
    def features(self) -> list[int]:
        """The output's dimensions that come from the weight alone."""
        return [dim for dim, label in enumerate(self.equation.output) if label not in self._input_labels]

    def inputs(self) -> Iterator[tuple[int | None, Tensor]]:
        """Yield (expert index, input) for each matrix in the product. The index is None for a plain weight."""
        x, layout = self.input, self.operand.layout
        if self.operand.experts is None:
            yield None, x
        elif "grouped" in self.func.__name__ and x.dim() == 2:
            for matrix, (start, end) in zip(layout, itertools.pairwise([0, *self.args[2].tolist()]), strict=True):
                yield from ((expert, x[start:end]) for expert in self._experts(matrix))
        elif stacked := self._stacked():
            positions = defaultdict(list)
            for position, matrix in enumerate(layout.unbind(stacked[0])):
                for expert in self._experts(matrix):
                    positions[expert].append(position)
            for expert, some in positions.items():
                yield expert, x.movedim(stacked[1], 0)[some[0] if len(some) == 1 else some]
        else:
            yield from ((expert, x) for expert in self._experts(layout))

    def _stacked(self) -> tuple[int, int] | None:
        """The weight's dimension that counts experts and the matching one of `input`, if each has its own input."""
        layout = self.operand.layout
        labels = [label for label in self._input_labels if label not in (self._labels[dim] for dim in self._summed)]
        for dim in self._shared:
            if self._labels[dim] in labels and layout.stride(dim) >= self._matrix_size:
                partner = labels.index(self._labels[dim])
                if self.input.shape[partner] == layout.shape[dim] > 1:
                    return dim, partner
        return None

    def _experts(self, layout: Tensor) -> Sequence[int]:
        """The experts whose matrices overlap this view of the operand."""
        first = int(layout.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
        return (self.operand.experts or ())[first // self._matrix_size : last // self._matrix_size + 1]

    def dense(self) -> Tensor:
        return widening.multiply(self.func, self.args, self.kwargs, self.input, self.equation.start + self.side)

    def quantized(self, weight: MXTensor) -> Tensor:
        """The result with `weight` in the dense one's place."""
        at = self.equation.start + self.side
        values = self._with_writes(weight.dequantize()) if self.writes else weight
        return self.func(*self.args[:at], self.operand.rebuild(values), *self.args[at + 1 :], **self.kwargs)

    def _with_writes(self, rounded: Tensor) -> Tensor:
        """`rounded` after the model's in-place ops, unless it was rounded from a weight that already had them."""
        rewritten = rounded.clone()
        for write in self.writes:
            write(rewritten)
        return min(rounded, rewritten, key=lambda values: sum_of_squares(values - self.target.weight))


class Convolution(Product):
    """A product of a convolution's weight with each patch of its input. Each group of channels has its own matrix."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._options = (
            CONVOLUTION_DEFAULTS | dict(zip(CONVOLUTION_DEFAULTS, self.args[2:], strict=False)) | self.kwargs
        )

    def sums_over_blocks(self) -> bool:
        """Whether the call convolves with the target's whole weight, in its module's groups."""
        layout, weight, groups = self.operand.layout, self.target.weight, group_count(self.target)
        whole = isinstance(self.target.module, CONVOLUTIONS) and layout.shape == weight.shape and layout.is_contiguous()
        fits = whole and self.side == 1 and self._options["groups"] == groups
        return fits and self._factor.size(1 - weight.dim()) == groups * weight.size(1)

    @functools.cached_property
    def input(self) -> Tensor:
        """The input as `[..., groups, channels]`."""
        return self._factor.movedim(1 - self.target.weight.dim(), -1).unflatten(-1, (group_count(self.target), -1))

    def inputs(self) -> Iterator[tuple[int | None, Tensor]]:
        """Yield (group index, patches) for each group. The index is None if there is only one."""
        kernel, groups = self.target.weight.shape[2:], group_count(self.target)
        x = self._factor if self._factor.dim() == len(kernel) + 2 else self._factor.unsqueeze(0)
        moves = windows(kernel, *(self._options[name] for name in ("stride", "padding", "dilation")))
        values = x.numel() * math.prod(kernel) // math.prod(move.stride for move in moves)
        # Of large inputs, only some rows are used. An odd step meets both the even and the odd ones.
        moves[0] = moves[0]._replace(stride=moves[0].stride * (values // _MOST_PATCH_VALUES | 1))
        for group, channels in enumerate(x.chunk(groups, 1)):
            yield None if groups == 1 else group, patches(channels, moves)


def group_count(target: Target) -> int:
    """The groups of a convolution, or 1 for any other layer."""
    return target.module.groups if isinstance(target.module, CONVOLUTIONS) else 1


def merged_last(x: Tensor, dims: list[int]) -> Tensor:
    """x with `dims` moved to the end, in that order, and merged into one."""
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    return x.permute([*kept, *dims]).reshape(*(x.shape[dim] for dim in kept), math.prod(x.shape[dim] for dim in dims))


class ProductInterceptor(ProductMode):
    """While it is entered, `handler` computes each product that sums over the blocked axis of a target's weight.

    `on_lookup(target index, result, feature dims, redo with another weight)` gives the result of an embedding lookup.
    """

    def __init__(self, targets: Sequence[Target], handler: Callable[[Product], Tensor], on_lookup: Any = None) -> None:
        super().__init__(targets)
        self.handler, self.on_lookup = handler, on_lookup
        self.reads = 0  # the number of calls in `_READS` so far

    def product(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
        if product := self._product(name, func, args, kwargs):
            note_use(product.target.weight)
            return self.handler(product)
        if name == "linear" and type(args[1]) is nn.Parameter:  # such as a dense head
            note_use(args[1])
            return widening.linear(*args, **kwargs)
        return None

    def attention(self, func: Any, args: Args, kwargs: Kwargs) -> Tensor:
        return widening.multiply(func, args, kwargs, args[0], None)

    def other(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
        self.reads += name in _READS
        result = func(*args, **kwargs)
        if self.on_lookup and func is nn.functional.embedding and (table := self.operands.get(args[1])):
            return self.on_lookup(table.index, result, [result.dim() - 1], lambda w: func(args[0], table.rebuild(w)))
        return result

    def _product(self, name: str, func: Any, args: Args, kwargs: Kwargs) -> Product | None:
        is_transposed = name.startswith("conv_transpose")  # Those have no packed form.
        if not is_transposed and any(map(self.operands.get, args)) and (parsed := equation(name, args)):
            for side in 1, 0:
                if operand := self.operands.get(args[parsed.start + side]):
                    product = (Convolution if name in CONVOLUTION_NAMES else Product)(
                        func,
                        args,
                        kwargs,
                        parsed,
                        side,
                        operand,
                        self.targets[operand.index],
                        self.operands.writes[operand.index],
                    )
                    if product.sums_over_blocks():
                        return product
        return None


def widened_runner(model: nn.Module) -> Callable[..., Any]:
    """`Batch.run` that leaves the model unchanged. With `widening`, it is as fast as an intercepted run, and equal."""
    targets = plan(model, has_packable_dtypes).targets

    def run(batch: Batch, parameters: dict[str, Tensor] | None = None) -> Any:
        with ProductInterceptor(targets, Product.dense), ModelState(model, parameters).restoring():
            return copy_output(batch.run(model, parameters))

    return run
