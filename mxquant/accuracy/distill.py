"""`distill_`: retune a packed model toward the dense one, and keep only what helps on held-out batches.

One weight's gradient is too noisy to choose its code. So `gptq`'s solver chooses codes and scales, guided by statistics
of the gradients (see `gptq.fisher`). The norms and biases are few, and are trained by gradient descent.
Codes are not trained by straight-through gradients, since with this little data that gains nothing on held-out text.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant._pickling import picklable
from mxquant._torch_private import uncompiled
from mxquant.accuracy.batches import Batch, as_batches, evaluating, evaluating_unchanged
from mxquant.accuracy.compare import packed_pairs
from mxquant.accuracy.gptq.calibration import Calibration
from mxquant.accuracy.gptq.fisher import Fisher
from mxquant.accuracy.gradients import with_gradient
from mxquant.accuracy.interception import widened_runner
from mxquant.accuracy.isolation import storages
from mxquant.accuracy.outputs import OutputError, find_logits, main_outputs
from mxquant.accuracy.stash import differentiating
from mxquant.quantize.swapping import has_packed_weights, weights_changed

_HELD_OUT = 16  # one batch in this many
_OUTLIER = 4.0  # A token's gradient is scaled down if its KL divergence is over this many times the batch's median.
_RATE = 0.004  # Adam's first learning rate, relative to each value's magnitude

# Runs both models on a batch, with some of the packed one's parameters replaced. The dense output comes first.
Outputs = Callable[[Batch, dict[str, Tensor]], tuple[Any, Any]]


@picklable
@dataclass(frozen=True, repr=False)
class DistillSummary:
    """What `distill_` did. Errors are on the held-out batches."""

    measure: str  # "KL divergence" for a model that gives logits, and otherwise "relative error"
    error_before: float
    error_after: float
    tuned: tuple[str, ...]  # names of the parameters that were changed

    def __repr__(self) -> str:
        if not self.tuned:
            return f"Changed nothing, since nothing lowered the held-out {self.measure} of {self.error_before:.4f}"
        errors = f"{self.error_before:.4f} -> {self.error_after:.4f}"
        return f"Tuned {len(self.tuned)} parameters: held-out {self.measure} {errors}"


def distill_(
    model: nn.Module,
    dense: nn.Module,
    batches: Iterable[Any],
    *,
    held_out: Iterable[Any] | None = None,
    steps: int = 32,
) -> DistillSummary:
    """Retune a packed model in place, so that its outputs come closer to the dense model's.

    Its codes and block scales are chosen again, by their effect on the model's output, and its norms and biases are
    then trained. Each of the two is kept only if it lowers the error on held-out batches. Formats, tensor scales and
    size stay as they are, and the model is not changed until the end. It need not have been through `gptq_`.

    Args:
        model: the packed model, from `quantize_`, `gptq_` or a checkpoint.
        dense: the model that it was made from, on the same device. It is not changed, so a norm or bias that the two
            models share is not tuned.
        batches: as for `gptq_`, and best twice as many or more. A batch must be small enough to train on.
        held_out: the batches to judge by; by default the last sixteenth of `batches`, which is then not tuned on.
        steps: how many gradient steps to take, of one batch each.

    Returns:
        A summary with the held-out error before and after.

    Raises:
        TypeError: a model is not a module, or a batch has the wrong type.
        ValueError: `model` has no packed weights or was not made from `dense`, there is only one batch, `steps` is
            negative, or a weight or an activation of the dense model is not finite.

    Warns:
        UserWarning: the backward pass failed, so the codes are chosen as by `gptq_` or the norms stay as they are.
    """
    model, dense = uncompiled(model), uncompiled(dense)
    if isinstance(model, nn.Module) and not has_packed_weights(model):
        raise ValueError(
            "model has no packed weights to tune; pass the quantized model first, and the dense one second"
        )
    pairs = packed_pairs(dense, model)
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"steps must be a whole number, 0 or more, not {steps!r}")
    training, validation = _split(as_batches(batches, dense), None if held_out is None else as_batches(held_out, dense))
    run_dense, run_packed = widened_runner(dense), widened_runner(model)
    kept: dict[str, Tensor] = {}  # the best values so far, which replace the model's parameters only at the end

    def outputs(batch: Batch, values: dict[str, Tensor]) -> tuple[Any, Any]:
        return torch.no_grad()(run_dense)(batch), run_packed(batch, kept | values)

    with evaluating(model), evaluating_unchanged(dense):
        measure, before = _validate(dense, validation, outputs, {})
        targets, fisher, after = [target for target, _ in pairs], None, before
        with _unless_backward_fails("codes were chosen by each layer's own error"):
            fisher = Fisher(dense, targets, training)
        rounded = Calibration(targets, training, fisher).run(dense, lambda: [w.detach().clone() for _, w in pairs])
        values: dict[str, Tensor] = {target.fqn: weight for target, weight in zip(targets, rounded, strict=True)}
        if values and (error := _validate(dense, validation, outputs, values)[1]) < after:
            kept, after = values, error
        with _unless_backward_fails("norms and biases were not tuned"):
            values = _trained_vectors(model, dense, training, outputs, steps)
            if values and (error := _validate(dense, validation, outputs, values)[1]) < after:
                kept, after = kept | values, error
    with torch.inference_mode():
        for name, tuned in kept.items():
            model.get_parameter(name).copy_(tuned)
    weights_changed(model)
    return DistillSummary(measure, before, after, tuple(kept))


@contextlib.contextmanager
def _unless_backward_fails(consequence: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # Autograd failed or ran out of memory. Any other error recurs in a plain run.
        warnings.warn(f"{consequence}, since the backward pass failed ({error})", stacklevel=4)


def _split(batches: list[Batch], held_out: list[Batch] | None) -> tuple[list[Batch], list[Batch]]:
    if held_out is not None:
        return batches, held_out
    if len(batches) < 2:
        raise ValueError("distill_ judges by batches that it does not tune on; pass two or more, or pass held_out")
    count = -(-len(batches) // _HELD_OUT)
    return batches[:-count], batches[-count:]


def _validate(dense: nn.Module, batches: list[Batch], outputs: Outputs, values: dict[str, Tensor]) -> tuple[str, float]:
    """The name and the size of the error on `batches`, with `values` in place of the packed model's parameters."""
    error = OutputError(dense)
    for batch in tqdm(batches, desc="Validating", unit="batch", leave=False, disable=None):
        error.add(batch, *outputs(batch, values))
    if not error.values:
        raise ValueError("every held-out batch is empty, or all padding")
    measure, value = ("relative error", error.relative) if error.kl is None else ("KL divergence", error.kl)
    return measure, math.inf if math.isnan(value) else value


def _trained_vectors(
    model: nn.Module, dense: nn.Module, batches: list[Batch], outputs: Outputs, steps: int
) -> dict[str, Tensor]:
    """The model's norms and biases after `steps` of Adam, in which each value moves in proportion to its size."""
    vectors = {name: p.detach() for name, p in model.named_parameters() if p.is_floating_point() and p.dim() == 1}
    shared = storages([*dense.parameters(), *dense.buffers()])  # Tuning these would change the dense model too.
    vectors = {name: p for name, p in vectors.items() if p.untyped_storage() not in shared}
    if not steps or not vectors:
        return {}
    shifts = {name: torch.zeros(p.shape, device=p.device, requires_grad=True) for name, p in vectors.items()}
    optimizer = torch.optim.Adam(shifts.values(), _RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    def shifted() -> dict[str, Tensor]:
        return {name: (p + p.abs() * shifts[name]).to(p.dtype) for name, p in vectors.items()}

    some = itertools.islice(itertools.cycle(batches), steps)
    for batch in tqdm(some, total=steps, desc="Distilling", unit="step", disable=None):
        with differentiating(model):
            loss = _loss(model, batch, *outputs(batch, shifted()))
            if loss.requires_grad:
                loss.backward(inputs=list(shifts.values()))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {name: values for name, values in shifted().items() if not torch.equal(values, vectors[name])}


def _loss(model: nn.Module, batch: Batch, wanted: Any, got: Any) -> Tensor:
    """A scalar with the gradient of the KL divergence, or for outputs that are not logits, of the squared error."""
    pairs: Any = [(find_logits(model, batch, wanted), find_logits(model, batch, got))]
    if not (are_logits := pairs[0][0] is not None):
        pairs = zip(main_outputs(wanted), main_outputs(got), strict=True)
    total = torch.zeros(())
    for target, output in ((batch.output_rows(a), batch.output_rows(b)) for a, b in pairs):
        gradient = _kl_gradient(target, output.detach()) if are_logits else output.detach() - target
        total = total + with_gradient(output, gradient.nan_to_num_(0, 0, 0))  # Masked outputs are infinite.
    return total


def _kl_gradient(wanted: Tensor, got: Tensor) -> Tensor:
    """The KL divergence's gradient at the logits `got`, with outliers scaled down so that they do not dominate."""
    wanted, got = (logits.log_softmax(-1, dtype=torch.float32) for logits in (wanted, got))
    probs = wanted.exp()
    divergences = wanted.sub_(got).mul_(probs).nansum(-1, keepdim=True).clamp_(min=1e-12)
    return got.exp_().sub_(probs).mul_((_OUTLIER * divergences.median() / divergences).sqrt_().clamp_(max=1))
