"""Measure what quantization cost: at the model's output, and in each layer."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from mxquant._torch_private import uncompiled
from mxquant.accuracy.batches import as_batches, evaluating_unchanged
from mxquant.accuracy.interception import widened_runner
from mxquant.accuracy.outputs import OutputError, output_selector, relative_error, sum_of_squares
from mxquant.accuracy.paging import note_use
from mxquant.accuracy.report import Layer, Report
from mxquant.accuracy.sensitivity import Sensitivity
from mxquant.quantize import Target, has_packable_dtypes, model_bytes, plan
from mxquant.tensor import MXTensor


def compare(
    dense: nn.Module,
    quantized: nn.Module,
    batches: Iterable[Any],
    *,
    output: str | int | Callable[[Any], Any] | None = None,
) -> Report:
    """Run both models on `batches`, and report sizes, the error at the output, and which layers cause it.

    Print the report for a table, or call its `plot()`. Neither model is changed. Each layer's share of the error comes
    from a backward pass through the dense model, so a batch must be small enough to train on.

    Args:
        dense: the model before quantization. `quantize_` works in place, so quantize a `copy.deepcopy` of it.
        quantized: the same model after.
        batches: as for `gptq_`. Use other data than it was calibrated on.
        output: the part of the output to score: a name such as "pooler_output", a position, or a function that takes
            the output and returns tensors. A part with "logits" in its name also gets a KL divergence. By default it
            is a transformers model's logits or last hidden state, and every floating-point tensor of other outputs.

    Returns:
        A report with the totals, and a record for each quantized weight.

    Raises:
        TypeError: a model is not a module, a batch has the wrong type, or the output holds no floating-point tensor.
        ValueError: the models differ in structure or are swapped, the batches hold no values, or the dense model's
            output holds a NaN or has no such part as `output`.

    Warns:
        UserWarning: the dense model gave no usable gradients, so the layers have no shares.
    """
    dense, quantized = uncompiled(dense), uncompiled(quantized)
    pairs, select = packed_pairs(dense, quantized), output_selector(output)
    batches = [batch._replace(select=select) for batch in as_batches(batches, dense)]
    layers = Sensitivity(dense, [target for target, _ in pairs], lambda index: [pairs[index][1]])
    error, run_quantized = OutputError(dense), widened_runner(quantized)
    with evaluating_unchanged(dense), evaluating_unchanged(quantized):
        for batch in tqdm(batches, desc="Comparing", unit="batch", leave=False, disable=None):
            error.add(batch, layers.run(batch), run_quantized(batch))
        if not error.values:
            raise ValueError("there is nothing to compare: every batch is empty, or all padding")
        if layers.obstacle:
            warnings.warn(f"layers have no shares and rank by their own error, since {layers.obstacle}", stacklevel=2)
        sizes = model_bytes(dense), model_bytes(quantized)
        return Report(
            tuple(_layers(pairs, layers)), *sizes, error.relative, error.kl, error.agreement, *error.perplexities
        )


def packed_pairs(dense: nn.Module, quantized: nn.Module) -> list[tuple[Target, MXTensor]]:
    """The dense weights that are quantized in the other model, and what they became."""
    for name, model in ("dense", dense), ("quantized", quantized):
        if not isinstance(model, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, not {type(model).__name__}")
    before, after = (dict(model.named_parameters(remove_duplicate=False)) for model in (dense, quantized))
    same_model = all(after.get(fqn) is weight for fqn, weight in before.items())  # as after `copy.copy`
    for fqn, weight in before.items():
        if isinstance(weight, MXTensor) and (same_model or not isinstance(after.get(fqn), MXTensor)):
            raise ValueError(
                f"{fqn} is quantized in the dense model. Pass that model first, and since quantize_ and gptq_ "
                "work in place, give them a copy.deepcopy of it"
            )
    for fqn, weight in after.items():
        if isinstance(weight, MXTensor) and (fqn not in before or before[fqn].shape != weight.shape):
            raise ValueError(f"the models differ: the dense one has no {fqn} of shape {tuple(weight.shape)}")
    targets = plan(dense, has_packable_dtypes).targets
    return [(target, packed) for target in targets if isinstance(packed := after.get(target.fqn), MXTensor)]


def _layers(pairs: list[tuple[Target, MXTensor]], measured: Sensitivity) -> Iterator[Layer]:
    total = float(sum(measured.effects.values())) if measured.obstacle is None else 0.0
    for index, (target, weight) in enumerate(pairs):
        dense, reached = target.weight, index in measured.sizes
        note_use(dense)
        difference = weight.dequantize(torch.float32).to(dense.device).sub_(dense)
        error = relative_error(sum_of_squares(difference), sum_of_squares(dense))
        output_error = relative_error(float(measured.errors[index]), measured.sizes[index]) if reached else None
        share = float(measured.effects.get(index, 0)) / total if reached and 0 < total < math.inf else None
        yield Layer(target.fqn, weight.elem_dtype, dense.nbytes, weight.nbytes, error, output_error, share)
