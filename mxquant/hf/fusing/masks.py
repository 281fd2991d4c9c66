"""transformers' attention masks as the kernels take them: which tokens are padding, and which see later tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxquant.engine import Unfusable


class MaskRule(NamedTuple):
    """Which tokens one type of layer attends to, apart from padding."""

    window: int  # how many, counting back from the token itself; 0 for all
    bidirectional: bool  # also the later tokens of the same image


def padding_mask(mask: Any, sequences: int, length: int) -> Tensor | None:
    """The mask as contiguous booleans, or None if nothing is padding."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (sequences, length):
        raise Unfusable("the attention mask does not have one entry for each token so far")
    return None if mask.all() else mask.to("cpu", torch.bool).contiguous()


def read_masks(
    masks: Any, rules: dict[str | None, MaskRule], sequences: int, cached: int, tokens: int
) -> tuple[Tensor | None, Tensor | None]:
    """The padding mask, and for each new token the last one that it sees, or None if none sees a later one.

    Multimodal models pass their decoder a dict with a [sequences, 1, tokens, keys] mask for each type of layer.
    Both results are read from those masks, and must then reproduce each of them.
    """
    length = cached + tokens
    if not isinstance(masks, dict) or not rules or not masks.keys() >= rules.keys():
        return padding_mask(masks, sequences, length), None
    visible = {kind: _visible(masks[kind], sequences, tokens, length) for kind in rules}
    real = torch.ones(sequences, length, dtype=torch.bool, device="cpu")
    own = torch.arange(cached, length, device="cpu").expand(sequences, tokens)
    last = own
    # A wider mask comes later, and overrules what a sliding window says about old tokens.
    for seen in sorted((x for x in visible.values() if x is not None), key=lambda x: x.shape[-1]):
        real[:, -seen.shape[-1] :] = seen.any(1)
        last = torch.maximum(last, (length - 1 - seen.flip(-1).byte().argmax(-1)).where(seen.any(-1), own))
    last, keys = last.cummax(-1).values, torch.arange(length, device="cpu")
    for kind, (window, bidirectional) in rules.items():
        wanted = (keys <= (last if bidirectional else own).unsqueeze(-1)) & real.unsqueeze(1)
        if window:
            wanted &= keys > own.unsqueeze(-1) - window
        # None stands for a causal mask without padding, over the keys that the cache holds.
        causal = (keys <= own.unsqueeze(-1)) & (keys > cached - (window or length))
        given = causal if (mask := visible[kind]) is None else mask
        given = torch.nn.functional.pad(given, (length - given.shape[-1], 0))
        if ((given != wanted).any(-1) & real[:, cached:]).any():
            raise Unfusable(f"the mask for {kind} is not causal with padding and images")
    return padding_mask(real, sequences, length), None if last.equal(own) else (last - cached).int().contiguous()


def _visible(mask: Any, sequences: int, tokens: int, length: int) -> Tensor | None:
    """A boolean or additive mask as booleans of shape [sequences, tokens, the latest keys]."""
    if mask is None:
        return None
    if (
        not isinstance(mask, Tensor)
        or mask.shape[:-1] != (sequences, 1, tokens)
        or not tokens <= mask.shape[-1] <= length
    ):
        raise Unfusable("an attention mask does not have a row for each new token")
    if mask.is_floating_point() and not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
        raise Unfusable("an attention mask adds a bias to the scores")
    return (mask == 0 if mask.is_floating_point() else mask.bool())[:, 0].cpu()
