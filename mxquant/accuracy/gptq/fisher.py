"""Gradient statistics for each layer: which tokens matter most, and which output features' errors can cancel.

Both are parts of the Fisher information, and come from the gradients at the layer's output. A token's salience is the
squared length of its gradient. The couplings are the gradients' Gram matrix, kept in panels of neighbouring outputs.
"""

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from mxquant.accuracy.batches import Batch
from mxquant.accuracy.gradients import Gradients
from mxquant.accuracy.interception import Product, ProductInterceptor, merged_last
from mxquant.accuracy.isolation import ModelState
from mxquant.accuracy.paging import note_use
from mxquant.accuracy.stash import differentiating
from mxquant.quantize import Target

_BATCHES = 32  # Only this many batches get a backward pass, which is slow. The solver's Hessians use all of them.
_PANEL = 1024  # Only outputs this near each other are compared, so that memory grows linearly with the width.
_WIDEST = 2  # Layers with more outputs for each input, such as an MLP's first, get no couplings: they gain nothing.
_OUTLIER = 3.0  # In the couplings, a token's gradient is clipped to this many times the median length.
# Tokens' squared gradients count only if their mean is this many times their median, as at the keys and values of
# attention, where the first token outweighs the rest. Smaller differences are mostly noise from drawing the next token.
_UNEVEN = 4.0


class Fisher:
    """Statistics by target number, from a backward pass for each of the first batches. Only 2-D weights have any."""

    def __init__(self, model: nn.Module, targets: Sequence[Target], batches: Sequence[Batch]) -> None:
        """Raises RuntimeError if the backward pass fails."""
        self._targets, self._gradients = targets, Gradients(model)
        self._saliences = defaultdict[int, dict[int, Tensor]](dict)  # by target, and then by batch
        self._grams: dict[int, list[Tensor]] = {}  # G'G for each panel of outputs
        self._rows = defaultdict[int, int](int)
        for batch in tqdm(batches[:_BATCHES], desc="Gradients", unit="batch", disable=None):
            with ModelState(model).restoring(), differentiating(model):
                with ProductInterceptor(targets, functools.partial(self._multiply, batch)):
                    output = batch.run(model)
                self._gradients.backward(batch, output)
        for saliences in self._saliences.values():
            if statistics.median(float(salience.mean()) for salience in saliences.values()) < _UNEVEN:
                saliences.clear()

    def _multiply(self, batch: Batch, product: Product) -> Tensor:
        y = product.dense()
        if product.target.weight.dim() > 2 or not torch.is_grad_enabled():
            return y
        return self._gradients.tap(y, functools.partial(self._add, batch, product.index, product.features))

    def _add(self, batch: Batch, index: int, features: list[int], gradient: Tensor) -> None:
        target = self._targets[index]
        note_use(target.weight)
        rows = batch.rows(merged_last(gradient, features)).float()
        lengths = rows.norm(dim=1)
        if not lengths.isfinite().all() or not lengths.any():
            return
        median = lengths[lengths > 0].median()
        self._saliences[index][batch.number] = (lengths / median).square_()
        outputs, inputs = target.weight.movedim(target.axis, -1).shape
        if rows.shape[1] == outputs <= _WIDEST * inputs:
            panels = (rows * (_OUTLIER * median / lengths).clamp(max=1).unsqueeze(1)).chunk(-(-outputs // _PANEL), 1)
            if index not in self._grams:
                self._grams[index] = [rows.new_zeros(panel.shape[1], panel.shape[1]) for panel in panels]
            with torch.autocast(rows.device.type, enabled=False):
                for gram, panel in zip(self._grams[index], panels, strict=True):
                    gram.addmm_(panel.T, panel)
            self._rows[index] += len(rows)

    def saliences(self, indices: Sequence[int], batch: Batch, rows: int) -> list[Tensor]:
        """How much each of a batch's rows matters, for those of the targets at which rows differ in importance."""
        found = (self._saliences[index].get(batch.number) for index in indices)
        return [salience for salience in found if salience is not None and len(salience) == rows]

    def couplings(self, index: int) -> list[Tensor]:
        """For each panel of a target's outputs, a matrix F such that errors e in them cost e'Fe. Empty if unknown."""
        damped = []
        for gram in self._grams.get(index, ()):
            gram = gram / gram.diagonal().max().clamp(min=torch.finfo().tiny)
            # The fewer the rows, the less their correlations are trusted, so the more the diagonal is damped.
            gram.diagonal().mul_(1.2 + 2 * len(gram) / self._rows[index]).add_(1e-8)
            damped.append(gram)
        return damped
