"""How `generate` and `chat` choose each token: by the checkpoint's generation settings, unless a flag replaces one."""

import argparse
import math
import warnings
from typing import Any

from mxquant._messages import listing

# These say how `generate` runs and what it returns, and do not change the text. The commands stream one sequence, and a
# later turn of `chat` extends its KV cache.
_FIXED = {
    "use_cache": True,
    "num_return_sequences": 1,
    "return_dict_in_generate": True,
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "output_logits"), False),
    **dict.fromkeys(("cache_implementation", "cache_config", "max_length", "prefill_chunk_size")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")),
}
# These ask for a search that cannot be streamed, or whose code transformers would have to download. With each is the
# value that turns it off.
_SEARCHES = {"num_beams": 1, **dict.fromkeys(("penalty_alpha", "dola_layers", "constraints", "force_words_ids"))}


def from_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The generation settings that the flags ask for. Raises ValueError for a value that is out of range."""
    settings: dict[str, Any] = {}
    if args.top_p is not None:
        if not 0 < args.top_p <= 1:
            raise ValueError(f"--top-p must be over 0 and at most 1, not {args.top_p}")
        settings |= {"do_sample": True, "top_p": args.top_p}
    if args.temperature is not None:
        if not 0 <= args.temperature < math.inf:
            raise ValueError(f"--temperature must be 0 or more, not {args.temperature}")
        settings |= {"do_sample": True, "temperature": args.temperature}
    if args.repetition_penalty is not None:
        if not 0 < args.repetition_penalty < math.inf:
            raise ValueError(f"--repetition-penalty must be over 0, not {args.repetition_penalty}")
        settings["repetition_penalty"] = args.repetition_penalty
    return settings


def apply(generation_config: Any, flags: dict[str, Any]) -> None:
    """Change a model's generation config to the settings that the commands use."""
    searches = [name for name, off in _SEARCHES.items() if getattr(generation_config, name, None) not in (None, 0, off)]
    if searches:
        message = f"this command writes one token at a time, and ignores the checkpoint's {listing(searches)}"
        warnings.warn(message, stacklevel=2)
    vars(generation_config).update(_FIXED | _SEARCHES | flags)
    if generation_config.temperature == 0:  # transformers would divide by it.
        vars(generation_config).update(do_sample=False, temperature=None)
    elif generation_config.temperature is not None:  # JSON may hold 1 for 1.0, and transformers takes only a float.
        generation_config.temperature = float(generation_config.temperature)
    if generation_config.repetition_penalty is not None:
        generation_config.repetition_penalty = float(generation_config.repetition_penalty)
