"""Quantizing a model's weights as transformers reads them, so that the dense model is never in memory."""

from typing import Any

from torch import Tensor

from mxquant.hf.models.sharding import local_part
from mxquant.quantize import FilterFn, Plan, Summary, Target, model_bytes, plan
from mxquant.quantize.casting import cast_group, cast_groups
from mxquant.quantize.recipes import ConfigOrRecipe
from mxquant.quantize.summary import summarize
from mxquant.quantize.swapping import install
from mxquant.tensor import MXTensor


class Packer:
    """Plans on the empty model, and then casts each chosen weight that `pack` is given."""

    def __init__(self, model: Any, config: ConfigOrRecipe, filter_fn: FilterFn | None) -> None:
        self.model = model
        self._plan = plan(model, filter_fn, config, ties=model.all_tied_weights_keys)  # It is not tied yet.
        # A checkpoint may hold a tied weight under any of its names.
        self.expected = {place.fqn: place for target in self._plan.targets for place in (target, *target.tied)}
        self._groups = {target.fqn: group for group in cast_groups(self.expected.values()) for target in group}
        self._waiting: set[str] = set()  # dense in the model until the rest of their group has been read
        self._done: set[str] = set()

    def pack(self, name: str, tensor: Tensor) -> Tensor:
        """What the model should hold in place of the tensor that was read for `name`."""
        # Once a name is no longer expected, transformers checks its shape as it does any other's.
        target = self.expected.pop(name, None)
        if target is None or isinstance(tensor, MXTensor) or tensor.shape != local_part(target.weight).shape:
            return tensor
        if any(sibling.fqn in self.expected for sibling in self._groups[name]):
            self._waiting.add(name)
            return tensor
        earlier = self._waiting_siblings(name)
        *others, result = cast_group([*earlier, target], [*(sibling.weight for sibling in earlier), tensor])
        self._install(earlier, others)
        self._done.add(name)
        return result

    def _waiting_siblings(self, name: str) -> list[Target]:
        return [sibling for sibling in self._groups[name] if sibling.fqn in self._waiting]

    def _install(self, targets: list[Target], weights: list[MXTensor]) -> None:
        for target, weight in zip(targets, weights, strict=True):
            install([target], weight)
            vars(target.weight)["_is_hf_initialized"] = True  # or transformers would fill it with random values
            self._waiting.remove(target.fqn)
            self._done.add(target.fqn)

    def finish(self) -> Summary:
        """Cast the weights whose siblings were not in the checkpoint, and return the summary that `quantize_` would."""
        while self._waiting:
            group = self._waiting_siblings(min(self._waiting))
            self._install(group, cast_group(group))
        targets, skipped = [], dict(self._plan.skipped)
        for target in self._plan.targets:
            if any(place.fqn in self._done for place in (target, *target.tied)):
                targets.append(target)
            elif not isinstance(target.weight, MXTensor):
                skipped[target.fqn] = "dense in the checkpoint, or not in it"
        saved = sum(target.weight.numel() * target.weight.dtype.itemsize - target.weight.nbytes for target in targets)
        return summarize(self.model, Plan(targets, skipped), model_bytes(self.model) + saved)
