"""Go through a model's weights in the order of their use: collect each group's inputs, and round the group."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from mxquant import ops
from mxquant._layers import CONVOLUTIONS, kernel_positions
from mxquant.accuracy.batches import Batch, is_causal
from mxquant.accuracy.gptq.fisher import Fisher
from mxquant.accuracy.gptq.replay import Inputs, Replay
from mxquant.accuracy.gptq.solver import Solver
from mxquant.accuracy.gptq.statistics import Statistics, same_tokens
from mxquant.accuracy.gptq.trace import Group, Trace
from mxquant.accuracy.interception import group_count
from mxquant.accuracy.paging import note_use
from mxquant.formats import Format
from mxquant.quantize import Target
from mxquant.tensor import MXTensor

_HESSIAN_BYTES = 1 << 29  # the most that the experts of one weight hold at a time, unless a single one needs more

LOOKED_UP = "an embedding has no inputs to calibrate on"
_UNREACHED = "no batch reached it"
_SLOW = "gptq_ cannot skip finished blocks and takes the slow way, whose time grows with the square of the depth"


class Calibration:
    """Chooses the targets' codes and block scales, and records the weights that the batches did not cover."""

    def __init__(self, targets: list[Target], batches: list[Batch], fisher: Fisher | None = None) -> None:
        """With `fisher`, rounding minimises the error in the model's output; without it, in each layer's own."""
        self.targets, self.batches, self._fisher = targets, batches, fisher
        self._rounded: list[MXTensor] = []
        self.uncalibrated: dict[str, str] = {}
        self.dead_inputs: dict[str, int] = {}
        self.singular: list[str] = []
        self._warned = self._causal = False

    def run(self, model: nn.Module, roundings: Callable[[], list[MXTensor]]) -> list[MXTensor]:
        """The targets' packed weights. `roundings` makes new ones to overwrite, which set formats and tensor scales."""
        for target in self.targets:
            if target.weight.is_meta:
                raise ValueError(f"{target.fqn} is on the meta device; load the model's weights first")
            note_use(target.weight)
            if not _finite(target.weight):
                raise ValueError(f"{target.fqn} holds a NaN or an Inf, so the model cannot be calibrated")
        self._rounded, self._causal = roundings(), is_causal(model)
        trace = Trace(model, self.targets, self.batches, [weight.activations for weight in self._rounded])
        replay = Replay(model, self.targets, self.batches, trace)
        self._quantize_all(replay, trace)
        if not replay.confirm():
            replay.stop_skipping()
            self._rounded = roundings()
            self._quantize_all(replay, trace)
        return self._rounded

    def _quantize_all(self, replay: Replay, trace: Trace) -> None:
        self.uncalibrated, self.dead_inputs, self.singular, replay.finished = {}, {}, [], {}
        for index in sorted(set(range(len(self.targets))) - set(trace.order)):
            target, replay.finished[index] = self.targets[index], self._rounded[index]
            only_looked_up = isinstance(target.module, nn.Embedding) and not target.tied
            self.uncalibrated[target.fqn] = LOOKED_UP if only_looked_up else _UNREACHED
        with (
            replay.attached(),
            tqdm(total=len(trace.order), desc="Calibrating", unit="weight", disable=None) as progress,
        ):
            for group in trace.groups():
                replay.finished.update(self._quantize(replay, group))
                progress.update(len(group.members))
                if not self._warned and (cause := replay.why_slow()):
                    self._warned = True
                    warnings.warn(f"{_SLOW}, since {cause}.", stacklevel=4)

    def _quantize(self, replay: Replay, group: Group) -> dict[int, MXTensor]:
        results = {index: self._rounded[index] for index in group.members}
        target = self.targets[group.members[0]]
        experts = _matrices(target)
        count = max(1, _HESSIAN_BYTES // max(1, 4 * _width(target) ** 2))
        for start in range(0, len(experts), count):
            some = experts[start : start + count]
            statistics = self._collect(replay, group, some)
            for expert in some:
                for format in dict.fromkeys(result.format for result in results.values()):
                    alike = {index: result for index, result in results.items() if result.format == format}
                    self._solve(statistics[expert], format, alike, expert)
                del statistics[expert]
        return results

    def _collect(self, replay: Replay, group: Group, experts: list[int | None]) -> dict[int | None, Statistics]:
        if replay.skipping:
            try:
                return self._statistics(replay, group, experts)
            except Exception:  # Skipping may have caused the error. If not, the run below raises it again.
                replay.stop_skipping()
        return self._statistics(replay, group, experts)

    def _statistics(self, replay: Replay, group: Group, experts: list[int | None]) -> dict[int | None, Statistics]:
        target = self.targets[group.members[0]]
        width, device = _width(target), target.weight.device
        # Pairing inputs with the dense model's needs the same tokens in both, which routing to experts does not give.
        # It also needs a weight that is used once: a second use would correct the same error again.
        paired = group.once and not target.tied and experts == [None]
        result = {expert: Statistics(width, device, paired) for expert in experts}
        checked = replay.skipping and experts[0] in (None, 0)  # A dense run also checks that skipping is harmless.
        for number, batch in enumerate(self.batches):
            dense, dense_residual = (
                replay.inputs(group, number, quantized=False) if paired or checked else Inputs([], None)
            )
            inputs, residual = replay.inputs(group, number, quantized=True)
            aligned = paired and [x.shape for _, x in dense] == [x.shape for _, x in inputs]
            for expert, x in inputs:
                if expert not in result or not x.numel():
                    continue
                if (activations := self._rounded[group.members[0]].activations) is not None:
                    positions = x.unflatten(-1, (kernel_positions(target.module), -1))
                    x = ops.dequantize(ops.cast(positions, activations), torch.float32).flatten(-2)
                rows = [batch.rows(x)]
                if aligned:
                    rows.append(batch.rows(dense[0][1]))
                if not all(_finite(part) for part in rows):
                    raise ValueError(f"batch {number} gives {target.fqn} an input with a NaN or an Inf")
                with torch.autocast(device.type, enabled=False):
                    if aligned and same_tokens(*rows):
                        firsts = batch.first_tokens(x) if self._causal else None
                        saliences = self._fisher.saliences(group.members, batch, len(rows[0])) if self._fisher else []
                        result[expert].add(rows[0], rows[1], saliences, firsts, _drift(batch, dense_residual, residual))
                    else:
                        result[expert].add(rows[0])
        return result

    def _solve(self, statistics: Statistics, format: Format, results: dict[int, MXTensor], expert: int | None) -> None:
        targets = [self.targets[index] for index in results]
        names = [target.fqn if expert is None else f"{target.fqn}[{expert}]" for target in targets]
        pick: Any = ... if expert is None else expert
        if expert is not None and isinstance(targets[0].module, CONVOLUTIONS):
            outputs = len(targets[0].weight) // group_count(targets[0])
            pick = slice(expert * outputs, (expert + 1) * outputs)
        with torch.autocast(statistics.hessian.device.type, enabled=False):
            solver = Solver(statistics, format, kernel_positions(targets[0].module))
            if solver.problem:
                self.uncalibrated.update(dict.fromkeys(names, solver.problem if statistics.reached else _UNREACHED))
                return
            weights = [target.weight.detach().movedim(target.axis, -1)[pick] for target in targets]
            couplings = [self._fisher.couplings(index) for index in results] if self._fisher else []
            solver.solve(weights, [result.packed.rows(pick) for result in results.values()], couplings)
        if solver.dead:
            self.dead_inputs.update(dict.fromkeys(names, solver.dead))
        if solver.singular:
            self.singular.extend(names)


def _drift(batch: Batch, dense: torch.Tensor | None, quantized: torch.Tensor | None) -> torch.Tensor | None:
    """The rows of a residual's error, if both streams have one. It is not finite if what is added is a mask."""
    if dense is None or quantized is None or not _finite(difference := dense - quantized):
        return None
    return batch.rows(difference)


def _matrices(target: Target) -> list[int | None]:
    """The index of each matrix that has inputs of its own: an expert, or a convolution group. None is the whole."""
    if isinstance(target.module, CONVOLUTIONS):
        return [None] if target.module.groups == 1 else list(range(target.module.groups))
    return [None] if target.weight.dim() == 2 else list(range(len(target.weight)))


def _width(target: Target) -> int:
    """The number of values that one output sums over."""
    return target.weight.shape[target.axis] * kernel_positions(target.module)


def _finite(x: torch.Tensor) -> bool:
    """Several times faster than `x.isfinite().all()`."""
    return not x.numel() or all(end.isfinite() for end in x.aminmax())
