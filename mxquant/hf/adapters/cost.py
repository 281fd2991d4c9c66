"""Telling the user, once for a whole model, what a merge into packed weights cost."""

import warnings
from collections import defaultdict

from torch import Tensor

from mxquant._pickling import picklable


@picklable
class MergeCost:
    """Totals for one model. PEFT merges layers one by one, and has no hook for the end, so the layers are counted."""

    def __init__(self) -> None:
        self.layers = 0
        self.sums: dict[str, float] = defaultdict(int)

    def add(self, weight: Tensor, update: Tensor, change: Tensor) -> None:
        """Count a weight to which rounding added `change`, where an exact merge would have added `update`."""
        pairs = {"weight": (weight,) * 2, "update": (update,) * 2, "change": (change,) * 2, "kept": (change, update)}
        for name, (a, b) in pairs.items():
            self.sums[name] += float((a * b).sum())
        for name, count in {"weights": 1, "values": change.numel(), "changed": int(change.count_nonzero())}.items():
            self.sums[name] += count

    def layer_done(self) -> None:
        """Call this after each layer's merge, whether or not it changed anything. The last one warns."""
        self.sums["layers"] += 1
        if self.sums["layers"] < self.layers:
            return
        sums, self.sums = self.sums, defaultdict(int)
        if not sums["update"]:
            return
        size, error = sums["weight"] or sums["update"], max(0, sums["change"] - 2 * sums["kept"] + sums["update"])
        warnings.warn(
            f"merging into {sums['weights']} packed weight{'' if sums['weights'] == 1 else 's'} changed "
            f"{sums['changed'] / sums['values']:.1%} of the values and kept {sums['kept'] / sums['update']:.0%} of "
            f"the update, which was {(sums['update'] / size) ** 0.5:.2%} of the weights' norm. Rounding added an error "
            f"of {(error / size) ** 0.5:.2%}. For exact outputs, leave the adapter unmerged, or call "
            "mxquant.dequantize_(model) before merging",
            stacklevel=1,
        )
