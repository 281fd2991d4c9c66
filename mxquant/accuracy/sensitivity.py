"""How much of a model's output error each weight's rounding causes, from one backward pass for each batch.

The forward pass keeps the change d in a layer's output for each way of rounding the layer, and the backward pass
brings the gradient g there. The sum of the squares of g . d is that rounding's effect; `gradients` says why.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxquant._messages import listing
from mxquant.accuracy.batches import Batch, is_causal
from mxquant.accuracy.gradients import Gradients
from mxquant.accuracy.interception import Product, ProductInterceptor, merged_last
from mxquant.accuracy.isolation import ModelState
from mxquant.accuracy.outputs import copy_output, main_outputs, sum_of_squares
from mxquant.accuracy.paging import note_use
from mxquant.accuracy.stash import Fetch, Stash, differentiating
from mxquant.quantize import Target
from mxquant.tensor import MXTensor


class Sensitivity:
    """Sums of squares by target index, with an entry for each of the packed weights that `roundings(index)` gives.

    A target that no batch has reached has no key. Use `effects` only if `obstacle` is None, and otherwise `errors`.
    If the weights will be `calibrated`, the changes leave out what `gptq_` is sure to correct.
    """

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        roundings: Callable[[int], Iterable[MXTensor]],
        calibrated: bool = False,
    ) -> None:
        self._calibrated, self._causal = calibrated, is_causal(model)
        self._model, self._targets, self._roundings = model, targets, roundings
        self._gradients = Gradients(model)
        self.sizes: dict[int, float] = {}  # sums of squares of each layer's output
        self.errors: dict[int, Tensor] = {}  # of its change d
        self.effects: dict[int, Tensor] = {}  # of g . d
        self._obstacle: str | None = None

    @property
    def obstacle(self) -> str | None:
        """Why the gradients do not show the layers' effects on the output, or None if they do."""
        if self._obstacle is None and any(map(Tensor.any, self.errors.values())):
            return None if any(map(Tensor.any, self.effects.values())) else "the output's gradient is zero"
        return self._obstacle

    def run(self, batch: Batch) -> Any:
        """Measure on one batch, and return `copy_output` of the dense model's output."""
        if self._targets and self._obstacle is None:
            totals = self.errors.copy(), self.sizes.copy()
            try:
                with ModelState(self._model).restoring(), differentiating(self._model) as stash:
                    output = self._run(batch, stash)
            except RuntimeError as error:  # Autograd failed or ran out of memory. Other errors recur below.
                self._obstacle, (self.errors, self.sizes) = f"the backward pass failed ({error})", totals
            else:
                self._obstacle = self._obstacle or self._check_gradients(batch, output)
                return output
        with ModelState(self._model).restoring():
            return self._run(batch, None)

    def _check_gradients(self, batch: Batch, output: Any) -> str | None:
        """Find gradients that are not finite, or that are zero at layers whose rounding does change the output."""
        broken = [index for index, effect in self.effects.items() if not effect.isfinite().all()]
        if broken and not any(x.isnan().any() for x in main_outputs(output)):
            return f"the gradient at {self._targets[broken[0]].fqn} is not finite"
        # The gradient is zero before a `round`, `sign` or `detach`, but also at a layer that the output does not use.
        measured = {index for index, effect in self.effects.items() if effect.any()}
        silent = [index for index, error in self.errors.items() if error.any() and index not in measured]
        if silent and not all(map(torch.equal, self._outputs_with(batch, silent), self._outputs_with(batch, []))):
            return f"the gradient is zero at {listing([self._targets[index].fqn for index in silent])}"
        return None

    def _outputs_with(self, batch: Batch, rounded: list[int]) -> list[Tensor]:
        """The model's outputs when each of these targets has its worst rounding."""

        def replace(index: int, y: Tensor, features: list[int], redo: Callable[[MXTensor], Tensor]) -> Tensor:
            if index not in rounded:
                return y
            return redo(list(self._roundings(index))[int(self.errors[index].argmax())].to(y.device))

        with ModelState(self._model).restoring():
            return [x.nan_to_num() for x in main_outputs(self._forward(batch, replace))]

    def _forward(self, batch: Batch, observe: Callable[..., Tensor]) -> Any:
        def multiply(product: Product) -> Tensor:
            return observe(product.index, product.dense(), product.features, product.quantized)

        with ProductInterceptor(self._targets, multiply, observe):
            return batch.run(self._model)

    def _run(self, batch: Batch, stash: Stash | None) -> Any:
        def observe(index: int, y: Tensor, features: list[int], redo: Callable[[MXTensor], Tensor]) -> Tensor:
            changes, errors = [], []
            with torch.no_grad():
                for weight in self._roundings(index):
                    change = merged_last(redo(weight.to(y.device)) - y, features)
                    if self._calibrated and not isinstance(self._targets[index].module, nn.Embedding):
                        change = self._after_calibration(batch, change)
                    errors.append(sum_of_squares(batch.rows(change)))
                    if stash:
                        changes.append(stash(change.bfloat16()))  # bfloat16 is precise enough, and half the size.
                self.errors[index] = self.errors.get(index, 0) + torch.tensor(errors, dtype=torch.float64)
                self.sizes[index] = self.sizes.get(index, 0) + sum_of_squares(batch.rows(merged_last(y, features)))
            if not torch.is_grad_enabled():  # Effects of the other layers alone would make this one look harmless.
                self._obstacle = self._obstacle or f"{self._targets[index].fqn} is used without gradients"
                return y
            return self._gradients.tap(y, functools.partial(self._add_effects, index, features, changes))

        output = self._forward(batch, observe)
        self._gradients.backward(batch, output)
        with torch.no_grad():
            return copy_output(output)

    def _after_calibration(self, batch: Batch, change: Tensor) -> Tensor:
        """`change` without its mean, and without a causal model's first tokens.

        These two can be most of the effect of plain rounding. But each comes from about one direction of the layer's
        input, in which GPTQ leaves almost no error.
        """
        rows = batch.rows(change)
        firsts = batch.first_tokens(change) if self._causal else None
        later = rows if firsts is None else rows[~firsts]
        if len(later) < 2:
            return change
        change = change - later.mean(0)
        if firsts is not None and len(rows) == change[..., 0].numel():  # Padding would move the rows.
            change.masked_fill_(firsts.view(*change.shape[:-1], 1), 0)
        return change

    def _add_effects(self, index: int, features: list[int], changes: list[Fetch], gradient: Tensor) -> None:
        note_use(self._targets[index].weight)
        rows = merged_last(gradient, features).float()
        products = torch.empty_like(rows)  # Reused, since allocating it takes longer than multiplying.
        effects = [sum_of_squares(products.copy_(change()).mul_(rows).sum(-1)) for change in changes]
        self.effects[index] = self.effects.get(index, 0) + torch.tensor(effects, dtype=torch.float64)
        changes.clear()
