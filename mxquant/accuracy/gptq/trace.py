"""Run the dense model once, to find the order of its weights, which share an input, and which blocks are chained."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant._torch_private import tree_leaves
from mxquant.accuracy.batches import Batch
from mxquant.accuracy.gptq.residuals import SumInterceptor
from mxquant.accuracy.interception import Product
from mxquant.accuracy.isolation import ModelState
from mxquant.formats import Format
from mxquant.quantize import Target


def fingerprint(x: Tensor) -> int:
    """A hash of the sums of x's rows and columns, which a change to any one value alters."""
    rows = torch.atleast_2d(x).flatten(0, -2)
    return hash(torch.cat([rows.sum(dim, dtype=torch.float32) for dim in (0, 1)]).cpu().numpy().tobytes())


@dataclass(frozen=True)
class Group:
    """Weights that always take the same input and round it alike, by their numbers among the targets."""

    members: tuple[int, ...]
    once: bool  # they are used at most once in a forward
    later: frozenset[int]  # the weights that are first used after the last use of these


class Trace:
    """Runs the whole dense model on every batch, since each may take another path through it."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        batches: Sequence[Batch],
        activations: Sequence[Format | None],
    ) -> None:
        """`activations` holds the format that each target rounds its input to."""
        self.order: list[int] = []  # the targets reached, by first use
        self.fingerprints: list[dict[int, list[int]]] = []  # of each target's inputs, for each batch
        # For each batch, the fingerprint of the tensor that a target's output is added to, if there is one.
        self.residuals: list[dict[int, int]] = []
        self.predecessors: dict[nn.Module, nn.Module] = {}  # the member of the same stack that feeds a module
        self.branches = False  # whether Python code reads values that rounding can change
        self._runs: list[list[int]] = []  # the target of each product, for each batch
        self._sources: dict[int, list[int]] = defaultdict(list)  # for each target, a number for each of its inputs
        self._activations = activations
        self._numbers = itertools.count()
        self._last: tuple[Tensor, int, int] | None = None
        self._interceptor = SumInterceptor(targets, self._record)
        for batch in tqdm(batches, desc="Tracing", unit="batch", leave=False, disable=None):
            self._runs.append([])
            self.fingerprints.append({})
            self.residuals.append({})
            with contextlib.ExitStack() as stack:
                self._follow_stacks(model, targets, stack)
                with self._interceptor, ModelState(model).restoring():
                    batch.run(model)
            self.branches |= bool(self._runs[-1] and self._interceptor.reads)
            self._last = None
            self._interceptor.stop_following()

    def _record(self, product: Product) -> Tensor:
        index, x, run, target = product.index, product.input, self._runs[-1], product.target
        if x.shape[-1] != (width := target.weight.shape[target.axis]):
            batch = len(self._runs) - 1
            raise ValueError(f"batch {batch} gives {target.fqn} {x.shape[-1]} features, but it takes {width}")
        if not run:  # Reads before the first product, as of an attention mask, do not depend on any weight.
            self._interceptor.reads = 0
        if index not in self._sources:
            self.order.insert(self.order.index(run[-1]) + 1 if run else 0, index)
        run.append(index)
        values = fingerprint(x)
        self.fingerprints[-1].setdefault(index, []).append(values)
        last = self._last  # Holding the last input keeps its address from being used again.
        shared = last is not None and x.is_set_to(last[0]) and values == last[1]
        plain = target.weight.dim() == 2  # Experts and convolutions take only parts of their input.
        number = last[2] if last is not None and shared and plain else next(self._numbers)
        self._last = (x, values, number) if plain else None
        self._sources[index].append(number)
        output = product.dense()
        self._interceptor.stop_following()
        is_linear = plain and product.func is nn.functional.linear and product.args[1] is target.weight
        if is_linear and output.shape[:-1] == x.shape[:-1]:
            self._interceptor.follow(output, functools.partial(self._record_residual, index))
        return output

    def _record_residual(self, index: int, residual: Tensor, factor: float) -> None:
        self.residuals[-1][index] = fingerprint(residual)

    def _follow_stacks(self, model: nn.Module, targets: Sequence[Target], stack: contextlib.ExitStack) -> None:
        holders = {target.module for target in targets}
        for container in model.modules():
            if isinstance(container, nn.ModuleList | nn.ModuleDict | nn.Sequential):
                members = [child for child in container.children() if not holders.isdisjoint(child.modules())]
                self._follow(members, isinstance(container, nn.Sequential), stack)

    def _follow(self, members: list[nn.Module], chained: bool, stack: contextlib.ExitStack) -> None:
        last: dict[nn.Module, list[Tensor]] = {}
        stack.callback(last.clear)

        def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            inputs = tree_leaves((args, kwargs))
            for other, tensors in last.items():
                if other is not module and (chained or any(x is y for x in inputs for y in tensors)):
                    self.predecessors[module] = other
            last.clear()
            last[module] = [x for x in tree_leaves(output) if isinstance(x, Tensor)]

        for member in members:
            stack.enter_context(member.register_forward_hook(hook, with_kwargs=True))

    def groups(self) -> list[Group]:
        """The weights that were reached, in the order of their use."""
        rank = {index: position for position, index in enumerate(self.order)}
        horizon, repeated = dict(rank), set[int]()
        for run in self._runs:
            seen, furthest = set[int](), 0
            for index in run:
                furthest = max(furthest, rank[index])
                horizon[index] = max(horizon[index], furthest)
                (repeated if index in seen else seen).add(index)
        groups = []
        for _, alike in itertools.groupby(self.order, lambda index: (self._sources[index], self._activations[index])):
            members = tuple(alike)
            groups.append(Group(members, members[0] not in repeated, frozenset(self.order[horizon[members[-1]] + 1 :])))
        return groups
