"""The difference between two models' outputs: relative error, and for logits KL divergence and perplexity."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mxquant._messages import listing
from mxquant._torch_private import tree_leaves
from mxquant.accuracy.batches import IGNORED, Batch, is_causal

_ROWS = 128  # Logits are scored this many rows at a time, since each step copies them and a batch of them is large.


def relative_error(error: float, size: float) -> float:
    """A relative error, from sums of squares."""
    return math.sqrt(error / size) if size else 0.0 if error == 0 else math.inf


def sum_of_squares(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach(), dtype=torch.float32)) ** 2


def main_outputs(output: Any) -> list[Tensor]:
    """The output's floating-point tensors; for a transformers output, only its logits or last hidden state."""
    if isinstance(output, Mapping):
        main = [output[key] for key in ("logits", "last_hidden_state") if key in output]
        output = main[:1] or dict(output)
    elif not isinstance(output, Tensor | tuple | list) and hasattr(output, "__dict__"):
        output = vars(output)
    tensors = [x for x in _leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]
    if not tensors:
        raise TypeError(f"the model's output ({type(output).__name__}) holds no floating-point tensor to compare")
    return [torch.atleast_1d(x) for x in tensors]


def output_selector(output: str | int | Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """The function that takes this part from a model's output: by its name or its position, or the function itself."""
    if output is None or callable(output):
        return output
    if type(output) not in (str, int):
        raise TypeError(f"output must be a name, a position or a function of the model's output, not {output!r:.60}")
    return functools.partial(_part, output)


def _part(key: str | int, output: Any) -> Any:
    parts: Any = output._asdict() if hasattr(output, "_asdict") else output
    if not isinstance(parts, Mapping):
        listed = isinstance(output, tuple | list)
        parts = dict(enumerate(output)) if listed else getattr(output, "__dict__", {})
    names = [name for name, part in parts.items() if part is not None]
    name = names[key] if isinstance(key, int) and key not in names and -len(names) <= key < len(names) else key
    if name not in names:
        held = f"has {listing([repr(name) for name in names])}" if names else f"is one {type(output).__name__}"
        raise ValueError(f"output={key!r} is not in the model's output, which {held}")
    return {"logits" if "logits" in str(name) else "values": parts[name]}


def _leaves(output: Any) -> Iterator[Any]:
    """`tree_leaves` that also opens the mappings and dataclasses that torch does not know, such as a BatchEncoding."""
    for x in tree_leaves(output):
        if isinstance(x, Mapping):
            yield from _leaves(dict(x))
        elif dataclasses.is_dataclass(x):
            yield from _leaves([getattr(x, field.name, None) for field in dataclasses.fields(x)])
        else:
            yield x


def copy_output(output: Any) -> Any:
    """A copy of what this module reads from an output. A model may return memory that the next run overwrites."""
    tensors = [x.clone() for x in main_outputs(output)]
    if not isinstance(output, Mapping):
        return tensors
    return {"logits": tensors[0]} if isinstance(output.get("logits"), Tensor) else {"values": tensors}


def _vocabulary_sizes(model: nn.Module) -> set[int]:
    return {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}


def find_logits(model: nn.Module, batch: Batch, output: Any) -> Tensor | None:
    """The output's "logits" entry, or else a tensor with a score for each token of the vocabulary at each position."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
        return logits if isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[-1] > 1 else None
    ids = batch.token_ids
    shapes = [] if ids is None else [(*ids.shape, size) for size in _vocabulary_sizes(model)]
    return next((x for x in main_outputs(output) if x.shape in shapes), None)


class OutputError:
    """Running totals of the difference between two models' outputs."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._losses = model, [0.0, 0.0]
        self._error = self._size = self._divergence = 0.0
        self.values = self._rows = self._agreed = self._predicted = 0

    def add(self, batch: Batch, dense: Any, quantized: Any) -> None:
        expected, got = main_outputs(dense), main_outputs(quantized)
        if [x.shape for x in expected] != [x.shape for x in got]:
            shapes = [", ".join(str(tuple(x.shape)) for x in side) for side in (expected, got)]
            raise ValueError(f"the models differ: their outputs have shapes {shapes[0]} and {shapes[1]}")
        for x, y in zip(expected, got, strict=True):
            for a, b in zip(batch.output_rows(x).split(_ROWS), batch.output_rows(y).split(_ROWS), strict=True):
                if a.isnan().any():
                    raise ValueError(f"batch {batch.number} gives the dense model's output a NaN")
                self.values += a.numel()
                finite = a.isfinite()  # A model may mask outputs with -inf.
                self._error += sum_of_squares(torch.where(finite, b.to(a.device).float() - a, 0))
                self._size += sum_of_squares(torch.where(finite, a, 0))
        dense, quantized = (find_logits(self._model, batch, output) for output in (dense, quantized))
        if dense is not None:
            self._add_logits(batch, dense, quantized)

    def _add_logits(self, batch: Batch, dense: Tensor, quantized: Tensor) -> None:
        labels = batch.output_rows(self._labels(batch, dense).unsqueeze(-1))
        for a, b, label in zip(
            *(x.split(_ROWS) for x in (batch.output_rows(dense), batch.output_rows(quantized), labels)), strict=True
        ):
            a, b = a.float().log_softmax(-1), b.to(a.device).float().log_softmax(-1)
            self._divergence += float((a - b).mul_(a.exp()).masked_fill_(a == -math.inf, 0).sum())
            self._agreed += int((a.argmax(-1) == b.argmax(-1)).sum())
            self._rows += len(a)
            self._predicted += int((label >= 0).sum())
            for side, scores in enumerate((a, b)):
                self._losses[side] -= float(scores.gather(1, label.clamp(min=0))[label >= 0].sum())

    def _labels(self, batch: Batch, logits: Tensor) -> Tensor:
        """The token that follows each position, or -1 where there is none to predict."""
        labels = torch.full(logits.shape[:-1], -1, device=logits.device)
        ids, given = batch.token_ids, batch.named.get("labels")
        predicts_tokens = is_causal(self._model) and logits.shape[-1] in _vocabulary_sizes(self._model)
        if predicts_tokens and ids is not None and ids.shape == labels.shape:
            known = ids.long()
            for mask in [*batch.masks, given != IGNORED] if isinstance(given, Tensor) else batch.masks:
                if mask.shape == ids.shape:
                    known = known.masked_fill(~mask.to(ids.device), -1)
            labels[..., :-1] = known[..., 1:]
        return labels

    @property
    def relative(self) -> float:
        return relative_error(self._error, self._size)

    @property
    def kl(self) -> float | None:
        return max(self._divergence, 0.0) / self._rows if self._rows else None

    @property
    def agreement(self) -> float | None:
        return self._agreed / self._rows if self._rows else None

    @property
    def perplexities(self) -> list[float | None]:
        """The perplexities of the dense model and of the quantized one."""
        means = torch.tensor(self._losses, dtype=torch.float64) / self._predicted
        return means.exp().tolist() if self._predicted else [None, None]
