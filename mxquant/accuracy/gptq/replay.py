"""Run a model up to each group of weights in turn, skipping the layers whose weights are already quantized.

Every run goes through the model's own `forward`, so masks, positions and other arguments reach each block as they
always do. But a finished block returns its cached output from an earlier run. Once the next block's output is cached
too, NaN replaces this one. So each batch holds the activations of one block only. Within that block, each product is
computed once and kept. A skipped block repeats its writes to dicts among its arguments, such as shared keys and values.

That is wrong for a model that uses a dropped output, or depends on a side effect of a skipped block. So for every
batch, the dense inputs that arrive must equal the trace's exactly, and `stop_skipping` is called if they do not.
The quantized model makes the same calls as the dense one unless it branches on values, which `confirm` covers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mxquant._torch_private import tree_leaves, tree_map_only
from mxquant.accuracy.batches import Batch, overriding
from mxquant.accuracy.gptq.residuals import SumInterceptor
from mxquant.accuracy.gptq.trace import Group, Trace, fingerprint
from mxquant.accuracy.interception import Product, ProductInterceptor
from mxquant.accuracy.isolation import ModelState
from mxquant.quantize import Target
from mxquant.tensor import MXTensor

_FEW_WEIGHTS = 12  # Running this many weights again for each group is too cheap to need a warning.
_PRODUCT_BYTES = 1 << 30  # the most that the kept products take, for all batches together


_Key = tuple[str, int]  # "product" and its target, or "attention" and the target of the product just before it


class _StopForward(BaseException):
    """Ends a forward early. It is a BaseException so that a model's own `except Exception` lets it through."""


class Inputs(NamedTuple):
    """What reaches a group of weights in one run."""

    products: list[tuple[int | None, Tensor]]  # the expert and the input of each product
    residual: Tensor | None  # what the output is added to, divided by the factor that the output gets first


@dataclass
class _Kept:
    """What one stream of one batch keeps between runs, beside the outputs of modules."""

    products: dict[_Key, Tensor] = field(default_factory=dict)
    writes: dict[nn.Module, list[dict[Any, Any]]] = field(default_factory=dict)  # to each of a module's dict arguments


@dataclass
class _Run:
    group: Group
    batch: int
    quantized: bool
    cache: dict[nn.Module, Any]
    kept: _Kept
    used: list[_Key] = field(default_factory=list)  # what this run has kept or reused, in order
    last: int | None = None  # the target of the last product, unless attention or a skipped module has come since
    residual: Tensor | None = None
    called: set[nn.Module] = field(default_factory=set)
    unfinished: set[int] = field(default_factory=set)  # weights used in this run that are not quantized yet
    repeated: set[int] = field(default_factory=set)  # finished weights that were multiplied again
    inputs: list[tuple[int | None, Tensor]] = field(default_factory=list)
    fingerprints: list[int] = field(default_factory=list)  # of the dense inputs


class _Interceptor(SumInterceptor):
    """Also passes each attention call that draws no random numbers to `on_attention`, as a function to call."""

    def __init__(self, targets: Sequence[Target], handler: Any, on_attention: Callable[..., Tensor]) -> None:
        super().__init__(targets, handler)
        self._on_attention = on_attention

    def attention(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        compute = functools.partial(super().attention, func, args, kwargs)
        return compute() if len(args) > 4 or kwargs.get("dropout_p") else self._on_attention(compute)


class Replay:
    """Collects inputs in two streams: the dense model, and the model with its `finished` weights quantized."""

    def __init__(self, model: nn.Module, targets: Sequence[Target], batches: Sequence[Batch], trace: Trace) -> None:
        self.model, self.batches, self.trace = model, batches, trace
        self.finished: dict[int, MXTensor] = {}
        self.skipping = bool(trace.predecessors)
        self._most_repeated = 0  # the most finished weights that one run has multiplied again
        self._targets = targets
        self._interceptor = _Interceptor(targets, self._multiply, self._attend)
        self._unconfirmed: list[dict[int, int]] = [{} for _ in batches]  # fingerprints of first quantized inputs
        self._caches: dict[tuple[int, bool], dict[nn.Module, Any]] = {}
        self._kept: dict[tuple[int, bool], _Kept] = {}
        self._used_once = {index for group in trace.groups() if group.once for index in group.members}
        self._run: _Run
        self._state: ModelState

        self._blocks = blocks = {*trace.predecessors, *trace.predecessors.values()}
        holders = {target.module for target in targets}
        # Keeping a block's attention as well saves running it again for each later group of that block.
        parts = {
            part for block in blocks for part in block.children() if not holders.isdisjoint(list(part.modules())[1:])
        }
        self._skippable = blocks | parts
        self._nested = {part for block in blocks for part in list(block.modules())[1:]}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Route the skippable modules' calls through `_forward`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget)
            for module in self._skippable:
                forward = functools.partial(self._forward, module, module.forward)
                stack.enter_context(overriding(module, "forward", forward))
            self._state = ModelState(self.model)
            yield

    def stop_skipping(self) -> None:
        """Run the whole model from now on."""
        self.skipping = False
        self._forget()

    def _forget(self) -> None:
        self._caches.clear()
        self._kept.clear()

    def why_slow(self) -> str | None:
        """Why most of the model is run again for each group, if it is."""
        if self.trace.predecessors and not self.skipping:
            return "the model calls a block twice, or needs an earlier block's output or side effect"
        if self._most_repeated > max(_FEW_WEIGHTS, 0.75 * len(self.trace.order)):
            return "the model has no ModuleList or Sequential in which each block takes the last one's output"
        return None

    def inputs(self, group: Group, batch: int, quantized: bool) -> Inputs:
        """The group's inputs for one batch in one stream."""
        key = batch, quantized
        self._run = run = _Run(
            group, batch, quantized, self._caches.setdefault(key, {}), self._kept.setdefault(key, _Kept())
        )
        self._interceptor.stop_following()
        checked = bool(run.cache) and not quantized
        self._interceptor.operands.writes.clear()
        with contextlib.suppress(_StopForward), self._interceptor, self._state.restoring():
            self.batches[batch].run(self.model)
        expected = self.trace.fingerprints[batch].get(group.members[0], [])
        if self._has_residual(run):
            expected = [*expected, self.trace.residuals[batch][group.members[0]]]
        if checked and run.fingerprints != expected:
            raise RuntimeError("skipping finished blocks changed a later layer's input")
        self._most_repeated = max(self._most_repeated, len(run.repeated))
        return Inputs(run.inputs, run.residual)

    def _has_residual(self, run: _Run) -> bool:
        first, *others = run.group.members
        return run.group.once and not others and first in self.trace.residuals[run.batch]

    def confirm(self) -> bool:
        """Whether the whole finished model gives its weights the inputs that they were calibrated on.

        Call it when detached. It costs one more run of each batch, but only for a model that branches on values.
        """
        first: dict[int, int] = {}

        def multiply(product: Product) -> Tensor:
            first.setdefault(product.index, fingerprint(product.input))
            return product.quantized(self.finished[product.index])

        for batch, expected in zip(self.batches, self._unconfirmed, strict=True):
            if expected:
                first.clear()
                with ProductInterceptor(self._targets, multiply), ModelState(self.model).restoring():
                    batch.run(self.model)
                if not expected.items() <= first.items():
                    return False
        return True

    def _multiply(self, product: Product) -> Tensor:
        run, index = self._run, product.index
        if run.inputs and run.group.once:  # This stream took another path than the trace, and has no sum here.
            raise _StopForward
        if index in self.finished:
            return self._multiply_finished(product)
        if index in run.group.later:
            raise _StopForward
        final = not run.unfinished  # Every weight before this one is finished, so its input will not change.
        run.unfinished.add(index)
        if index == run.group.members[0]:
            if run.cache and not run.quantized:
                run.fingerprints.append(fingerprint(product.input))
            elif run.cache and final and self.trace.branches:
                self._unconfirmed[run.batch][index] = fingerprint(product.input)
            run.inputs.extend((expert, x.clone()) for expert, x in product.inputs())
            if self._has_residual(run):  # The run goes on only to the sum, which needs no values from here.
                output = product.input.new_zeros(*product.input.shape[:-1], len(product.target.weight))
                self._interceptor.follow(output, self._record_residual)
                return output
            if run.group.once:
                raise _StopForward
        return product.dense()

    def _multiply_finished(self, product: Product) -> Tensor:
        run, index = self._run, product.index

        def compute() -> Tensor:
            run.repeated.add(index)
            return product.quantized(self.finished[index]) if run.quantized else product.dense()

        run.last = index
        return self._computed_once(("product", index), compute)

    def _attend(self, compute: Callable[[], Tensor]) -> Tensor:
        last, self._run.last = self._run.last, None
        return compute() if last is None else self._computed_once(("attention", last), compute)

    def _computed_once(self, key: _Key, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()`, which is kept until the module around it is, if it will not change and there is room."""
        run = self._run
        if not self.skipping or run.unfinished or key[1] not in self._used_once:
            return compute()
        run.used.append(key)
        if key in run.kept.products:
            return run.kept.products[key].clone()
        output = compute()
        held = sum(x.nbytes for kept in self._kept.values() for x in kept.products.values())
        if held + output.nbytes <= _PRODUCT_BYTES:
            run.kept.products[key] = output.clone()
        return output

    def _record_residual(self, residual: Tensor, factor: float) -> None:
        run = self._run
        if run.cache and not run.quantized:
            run.fingerprints.append(fingerprint(residual))
        run.residual = residual / factor
        raise _StopForward

    def _forward(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        again = module in run.called
        run.called.add(module)
        dicts = [x for x in (*args, *kwargs.values()) if isinstance(x, MutableMapping)]
        if module in run.cache:
            if again:
                raise RuntimeError("one cached output cannot serve two calls of a block")
            run.last = None
            for mapping, writes in zip(dicts, run.kept.writes[module], strict=True):
                for key, value in writes.items():
                    mapping[key] = tree_map_only(Tensor, Tensor.clone, value)
            return tree_map_only(Tensor, Tensor.clone, run.cache[module])
        earlier, originals = len(run.used), [dict(mapping) for mapping in dicts]
        output = forward(*args, **kwargs)
        # Some attention modules also return their attention matrices, which are too large to keep for every batch.
        small = module in self._blocks or sum(_sizes(output)) <= 2 * next(_sizes((args, kwargs)), 0)
        if self.skipping and small and not run.unfinished:
            for part in module.modules():
                run.cache.pop(part, None)
                run.kept.writes.pop(part, None)
            for key in run.used[earlier:]:
                run.kept.products.pop(key, None)
            run.kept.writes[module] = list(map(_written, dicts, originals))
            run.cache[module] = tree_map_only(Tensor, Tensor.clone, output)
            if (previous := self.trace.predecessors.get(module)) in run.cache:
                old = run.cache[previous]
                run.cache[previous] = tree_map_only(Tensor, _drop, old)
                if previous in self._nested and type(old) is tuple:
                    # The block around it may return its other outputs, as T5's does a position bias.
                    run.cache[previous] = run.cache[previous][:1] + old[1:]
        return output


def _written(mapping: MutableMapping[Any, Any], before: dict[Any, Any]) -> dict[Any, Any]:
    """A copy of the entries that are new since `before`."""
    changes = {key: value for key, value in mapping.items() if key not in before or before[key] is not value}
    return tree_map_only(Tensor, Tensor.clone, changes)


def _sizes(tree: Any) -> Iterator[int]:
    return (x.numel() for x in tree_leaves(tree) if isinstance(x, Tensor))


def _drop(x: Tensor) -> Tensor:
    """A placeholder of x's shape that takes no memory, for an output that only a finished block needed."""
    return x.new_full((), torch.nan if x.is_floating_point() else 0).expand(x.shape)
