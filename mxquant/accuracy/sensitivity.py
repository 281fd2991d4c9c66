"""How much of a model's output error each weight's rounding causes, from one backward pass for each batch.

The forward pass keeps the change d in a layer's output for each way of rounding the layer, and the backward pass
brings the gradient g there. The sum of the squares of g . d is that rounding's effect; `gradients` says why.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mxquant.accuracy.batches import Batch
from mxquant.accuracy.gradients import Gradients
from mxquant.accuracy.interception import Product, ProductInterceptor, merged_last
from mxquant.accuracy.outputs import sum_of_squares
from mxquant.accuracy.paging import note_use
from mxquant.accuracy.stash import Fetch, Stash, differentiating
from mxquant.quantize import Target
from mxquant.tensor import MXTensor


class Sensitivity:
    """Sums of squares by target number, with an entry for each of the packed weights that `roundings(number)` gives.

    A target that no batch has reached has no key.
    """

    def __init__(
        self, model: nn.Module, targets: Sequence[Target], roundings: Callable[[int], Iterable[MXTensor]]
    ) -> None:
        self._model, self._targets, self._roundings = model, targets, roundings
        self._gradients = Gradients(model)
        self.sizes: dict[int, float] = {}  # of each layer's output
        self.errors: dict[int, Tensor] = {}  # of d
        self.effects: dict[int, Tensor] = {}  # of g . d
        self.obstacle: str | None = None  # why there are no gradients

    def run(self, batch: Batch) -> Any:
        """Measure on one batch, and return the dense model's output."""
        if self._targets and self.obstacle is None:
            totals = self.errors.copy(), self.sizes.copy()
            try:
                with differentiating(self._model) as stash:
                    return self._run(batch, stash)
            except RuntimeError as error:  # Autograd failed or ran out of memory. Other errors recur below.
                self.obstacle, (self.errors, self.sizes) = f"the backward pass failed ({error})", totals
        return self._run(batch, None)

    def _run(self, batch: Batch, stash: Stash | None) -> Any:
        def observe(index: int, y: Tensor, features: list[int], redo: Callable[[MXTensor], Tensor]) -> Tensor:
            changes, errors = [], []
            with torch.no_grad():
                for weight in self._roundings(index):
                    change = merged_last(redo(weight.to(y.device)) - y, features)
                    errors.append(sum_of_squares(batch.rows(change)))
                    if stash:
                        changes.append(stash(change.bfloat16()))  # bfloat16 is precise enough, and half the size.
                self.errors[index] = self.errors.get(index, 0) + torch.tensor(errors, dtype=torch.float64)
                self.sizes[index] = self.sizes.get(index, 0) + sum_of_squares(batch.rows(merged_last(y, features)))
            if not torch.is_grad_enabled():  # Effects of the other layers alone would make this one look harmless.
                self.obstacle = self.obstacle or f"{self._targets[index].fqn} is used without gradients"
                return y
            return self._gradients.tap(y, functools.partial(self._add_effects, index, features, changes))

        def multiply(product: Product) -> Tensor:
            return observe(product.index, product.dense(), product.features, product.quantized)

        with ProductInterceptor(self._targets, multiply, observe):
            output = batch.run(self._model)
        self._gradients.backward(batch, output)
        return output

    def _add_effects(self, index: int, features: list[int], changes: list[Fetch], gradient: Tensor) -> None:
        note_use(self._targets[index].weight)
        rows = merged_last(gradient, features).float()
        products = torch.empty_like(rows)  # Reused, since allocating it takes longer than multiplying.
        effects = [sum_of_squares(products.copy_(change()).mul_(rows).sum(-1)) for change in changes]
        self.effects[index] = self.effects.get(index, 0) + torch.tensor(effects, dtype=torch.float64)
        changes.clear()
