"""The models of family_models.py as the tests of `hf.fuse_` use them, and their inputs."""

import torch
from family_models import dense_model

from mxquant import quantize_

# With a tied head, these would generate one token over and over.
_REPEATS_IF_TIED = ("Llama", "Qwen2Moe", "GraniteMoe", "SmolLM3", "Ministral3")


def build(family="Llama", config="mxfp4", dtype=torch.float32, **changes):
    """A packed model that pads with token 0, has no end token, and generates varied text."""
    untied = {"tie_word_embeddings": False} if family in _REPEATS_IF_TIED else {}
    model = dense_model(family, dtype, **untied | changes)
    for name, bias in model.named_parameters():
        if name.endswith(("o_proj.bias", "down_proj.bias")):  # Large ones would decide every token by themselves.
            bias.data /= 16
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    if config is not None:
        quantize_(model, config)
    return model


def prompts(tokens=21, padding=(0, 5)):
    """The ids and the mask of a left-padded batch."""
    ids = torch.randint(600, (len(padding), tokens), generator=torch.Generator().manual_seed(1))
    return ids, (torch.arange(tokens) >= torch.tensor(padding).unsqueeze(1)).long()


@torch.no_grad()
def logits(model, pieces=(21, 1, 1, 3, 10), padding=(0, 5)):
    """The logits of a left-padded batch that is fed in pieces through the cache."""
    (ids, mask), outputs, cache, end = prompts(sum(pieces), padding), [], None, 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for length in pieces:
        new, end = slice(end, end + length), end + length
        output = model(ids[:, new], attention_mask=mask[:, :end], position_ids=positions[:, new], cache=cache)
        outputs.append(output.logits)
        cache = output.cache
    return torch.cat(outputs, 1)[mask.bool()]
