"""`hf.fuse_`: a model's decoder layers as one call of the CPU kernels.

`describe` turns a model into the kernels' records, `snapshot` notices when those are out of date, `cache` manages
the KV cache, and `forward` puts these together for each call. `methods` attaches the result to the model.
"""

import collections
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from mxquant._pickling import picklable
from mxquant.accuracy.batches import evaluating
from mxquant.hf.families import FAMILIES
from mxquant.hf.fusing.errors import Unfusable
from mxquant.hf.fusing.forward import FusedForward, FusedGenerate
from mxquant.hf.fusing.methods import attach

__all__ = ["fuse_"]

# The largest median error of a token's hidden state in the self-check. The kernels keep float32 between ops where a
# half-precision model rounds, and quantized activations turn any difference into whole rounding steps.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.15


@picklable
@dataclass(frozen=True, repr=False)
class FuseSummary:
    """What `fuse_` did, and what has run unfused since.

    Attributes:
        layers: how many decoder layers were fused; 0 if none.
        reason: why none was, or None.
        unfused_calls: how many later calls took the model's own forward, by reason. It keeps counting.
    """

    layers: int
    reason: str | None = None
    unfused_calls: collections.Counter[str] = field(default_factory=collections.Counter)

    def __repr__(self) -> str:
        if self.reason is not None:
            return f"Not fused: {self.reason}"
        lines = [f"Fused {self.layers} decoder layer{'' if self.layers == 1 else 's'}"]
        lines += [
            f"{count} call{'' if count == 1 else 's'} ran unfused: {why}" for why, count in self.unfused_calls.items()
        ]
        return "\n".join(lines)


def fuse_(model: nn.Module) -> FuseSummary:
    """Make the model run its decoder layers in mxquant's CPU kernels, in place, for inference.

    `generate` and `forward` are used as before. The kernels read the model's own weights, packed or dense, and are
    checked here against its own forward. A call that they cannot reproduce runs unfused.

    Args:
        model: a transformers model of the Llama, Mistral, Mixtral, Qwen 2 or 3, Granite or gpt-oss families.

    Returns:
        A summary. Any other model is left as it is, and the summary says why.

    Raises:
        TypeError: `model` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    prefixes = [family.prefix for family in FAMILIES.values() if family.fusable]
    classes = {f"{prefix}Model" for prefix in prefixes}
    from_transformers = (module for module in model.modules() if type(module).__module__.startswith("transformers."))
    decoder: Any = next((module for module in from_transformers if type(module).__name__ in classes), None)
    if decoder is None:
        families = ", ".join(prefixes)
        return FuseSummary(0, f"{type(model).__name__} is not of a family that the kernels know: {families}")
    if not isinstance(vars(decoder).get("forward"), FusedForward | None):
        return FuseSummary(0, f"the {type(decoder).__name__} has a forward of its own")
    forward = vars(decoder).pop("forward", None) or FusedForward(decoder)
    try:
        _self_check(decoder, forward)
    except Unfusable as reason:
        return FuseSummary(0, str(reason))
    attach(decoder, forward)
    for module in model.modules():
        if isinstance(module, GenerationMixin) and decoder in module.children():
            attach(module, FusedGenerate(module))
    return FuseSummary(len(decoder.layers), None, forward.unfused_calls)


def _self_check(decoder: Any, forward: FusedForward) -> None:
    """Compare both forwards on a padded batch of prompts, and then on a token that follows from the cache."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(decoder.config.vocab_size, (2, 10), generator=generator, device="cpu")
    mask = torch.arange(10, device="cpu") >= torch.tensor([[0], [3]], device="cpu")

    def hidden_states(run: Any) -> list[torch.Tensor]:
        prompt = run(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        step = run(input_ids=ids[:, -1:], attention_mask=mask, cache=prompt.cache)
        return [prompt.last_hidden_state[mask[:, :-1]], step.last_hidden_state[:, 0]]

    with evaluating(decoder):
        fused, own = hidden_states(forward.run), hidden_states(decoder.forward)
    exact = own[0].dtype == torch.float32 and not (forward.description and forward.description.rounds_activations)
    for got, wanted in zip(fused, own, strict=True):
        # The median, since a near tie in a router can send a token to another expert.
        error = ((got.float() - wanted).norm(dim=-1) / wanted.float().norm(dim=-1)).median()
        if not error <= (_EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE):
            raise Unfusable(f"the kernels differ from the model's own forward by {error:.1%}")
