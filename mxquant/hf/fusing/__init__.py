"""`hf.fuse_`: the adapter between a transformers model and the engine.

`builder` and `programs` turn the model into a program, through `reading`. `guards` notices when it is out of date.
`forward` runs it for one call of the decoder, and `generation` for a whole decoding loop, with `steps` and
`processors`. `state` and `cache` hold what it keeps between tokens. `methods` attaches all this to the model.
"""

import collections
import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from mxquant._pickling import picklable
from mxquant.accuracy.batches import evaluating
from mxquant.engine import Unfusable
from mxquant.engine.pages import move_to_huge_pages
from mxquant.hf.families import FAMILIES
from mxquant.hf.fusing.builder import decoder_family
from mxquant.hf.fusing.forward import FusedForward
from mxquant.hf.fusing.generation import FusedGenerate
from mxquant.hf.fusing.methods import attach

__all__ = ["fuse_"]

# The largest median error of a token's hidden state in the self-check. The kernels keep float32 between ops where a
# half-precision model rounds, and quantized activations turn any difference into whole rounding steps.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 2e-3, 0.15
# A larger error passes if it is at most this many times the effect of rounding noise in each layer's input.
_NOISE_MARGIN = 2
_KERNEL_ROUNDING = 2**-13  # the noise for float32, whose activations and KV cache the kernels round to 16 bits


@picklable
@dataclass(frozen=True, repr=False)
class FuseSummary:
    """What `fuse_` did, and what has run unfused since.

    Attributes:
        layers: how many decoder layers were fused; 0 if none.
        reason: why none was, or None.
        unfused_calls: how many later calls took the model's own forward, by reason. It keeps counting.
        fallbacks: likewise, how many `generate` calls left mxquant's decoding loop for a slower one. Their layers
            still run fused, unless `unfused_calls` counts them.
    """

    layers: int
    reason: str | None = None
    unfused_calls: collections.Counter[str] = field(default_factory=collections.Counter)
    fallbacks: collections.Counter[str] = field(default_factory=collections.Counter)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"fallbacks": collections.Counter()} | state)  # Older pickles lack it.

    def __repr__(self) -> str:
        if self.reason is not None:
            return f"Not fused: {self.reason}"
        lines = [f"Fused {self.layers} decoder layer{'' if self.layers == 1 else 's'}"]
        for counts, what in (
            (self.unfused_calls, "ran unfused"),
            (self.fallbacks, "of generate left the fast loop"),
        ):
            lines += [f"{count} call{'' if count == 1 else 's'} {what}: {why}" for why, count in counts.items()]
        return "\n".join(lines)


def fuse_(model: nn.Module) -> FuseSummary:
    """Make the model run its decoder layers in mxquant's CPU kernels, in place, for inference.

    `generate` and `forward` are used as before. The kernels read the model's own weights, packed or dense, and are
    checked here against its own forward. A call that they cannot reproduce runs unfused.

    Args:
        model: a transformers model of one of the families that docs/generation.md lists.

    Returns:
        A summary. Any other model is left as it is, and the summary says why.

    Raises:
        TypeError: `model` is not a module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    decoder: Any = next(filter(decoder_family, model.modules()), None)
    if decoder is None:
        families = ", ".join(
            dict.fromkeys(family.prefix for family in FAMILIES.values() if family.prefix and family.program)
        )
        return FuseSummary(0, f"{type(model).__name__} is not of a family that the kernels know: {families}")
    if not isinstance(vars(decoder).get("forward"), FusedForward | None):
        return FuseSummary(0, f"the {type(decoder).__name__} has a forward of its own")
    forward = vars(decoder).pop("forward", None) or FusedForward(decoder)
    try:
        _self_check(decoder, forward)
    except Unfusable as reason:
        return FuseSummary(0, str(reason))
    attach(decoder, forward)
    move_to_huge_pages(model.parameters())
    summary = FuseSummary(len(decoder.layers), None, forward.unfused_calls)
    for module in model.modules():
        if isinstance(module, GenerationMixin) and module is not decoder and decoder in module.modules():
            attach(module, FusedGenerate(module))
            if isinstance(module.generate, FusedGenerate):
                summary = replace(summary, fallbacks=module.generate.fallbacks)
    return summary


def _self_check(decoder: Any, forward: FusedForward) -> None:
    """Compare both forwards on a padded batch. The kernels read its last token separately, through the cache."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(decoder.config.vocab_size, (2, 10), generator=generator, device="cpu")
    mask = torch.arange(10, device="cpu") >= torch.tensor([[0], [3]], device="cpu")

    def own_forward() -> Tensor:
        return decoder.forward(input_ids=ids, attention_mask=mask, use_cache=True).last_hidden_state

    def error(got: Tensor) -> float:
        """Medians ignore the few tokens that a near tie in a router sends to another expert."""
        errors = (got.float() - wanted).norm(dim=-1) / wanted.float().norm(dim=-1)
        return torch.maximum(errors[:, :-1][mask[:, :-1]].median(), errors[:, -1].median()).item()

    def add_noise(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        size = max(torch.finfo(wanted.dtype).eps, _KERNEL_ROUNDING)
        noise = size * torch.randn(args[0].shape, generator=generator, dtype=torch.float32, device="cpu")
        return (args[0] * (1 + noise)).to(args[0].dtype), *args[1:]

    with evaluating(decoder), contextlib.ExitStack() as hooks:
        prompt = forward.run(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        step = forward.run(input_ids=ids[:, -1:], attention_mask=mask, cache=prompt.cache)
        wanted = own_forward()
        difference = error(torch.cat([prompt.last_hidden_state, step.last_hidden_state], 1))
        exact = wanted.dtype == torch.float32 and not forward.programs.load(decoder).interface.rounds_activations
        if difference <= (_EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE):
            return
        # A deep model with sharp attention amplifies rounding errors, and then its own forward is as sensitive.
        for layer in decoder.layers:
            hooks.enter_context(layer.register_forward_pre_hook(add_noise))
        if not difference <= _NOISE_MARGIN * error(own_forward()):
            raise Unfusable(f"the kernels differ from the model's own forward by {difference:.1%}")
