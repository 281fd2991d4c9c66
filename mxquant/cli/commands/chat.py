"""`mxquant chat`: a conversation, a line of stdin for each turn. The model reads only what its cache lacks."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from mxquant.cli.generator import TextGenerator
from mxquant.cli.prompts import Message


def run(args: argparse.Namespace) -> None:
    generator = TextGenerator(args)
    if not generator.tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template; use `mxquant generate` to continue a text")
    generator.introduce()
    history: list[Message] = []
    tokens: list[int] = []
    cache = None
    for line in _turns():
        try:
            messages = _recent(generator, [*history, {"role": "user", "content": line}])
            ids = generator.encode([*generator.opening, *messages], "the message")
            reusable, cache = _reusable(cache, tokens, ids), None  # An interrupted answer leaves it half written.
            new_tokens, cache = generator.answer(ids, reusable)
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nmxquant: {str(error) or 'interrupted'}; this turn is forgotten", file=sys.stderr)
            continue
        tokens, answer = ids + new_tokens, generator.tokenizer.decode(new_tokens, skip_special_tokens=True)
        history = [*messages, {"role": "assistant", "content": answer}]


def _recent(generator: TextGenerator, messages: list[Message]) -> list[Message]:
    """The messages without as many of the oldest exchanges as it takes to leave space for an answer."""
    limit, dropped = generator.context - min(generator.args.max_new_tokens, generator.context / 2), 0
    while len(messages) > 1 and len(generator.tokenize([*generator.opening, *messages], "the message")) > limit:
        messages, dropped = messages[2:], dropped + 1
    if dropped:
        turns = "turn is" if dropped == 1 else f"{dropped} turns are"
        print(f"The context of {generator.context} tokens is full, so the oldest {turns} forgotten.", file=sys.stderr)
    return messages


def _turns() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        print("Stop an answer with Ctrl-C, and end with Ctrl-D.", file=sys.stderr)
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if terminal else "").removeprefix("\ufeff").removesuffix("\r")).strip():
                yield line


def _reusable(cache: Any, cached: list[int], ids: list[int]) -> Any:
    """The cache, cut back to what `cached` and `ids` start with: a template may rewrite the earlier turns.

    None means that the model must read the whole conversation again. Only a plain KV cache is reused: not every
    recurrent layer can continue from its state by several tokens at once, and some keep that state outside the cache.
    """
    length = len(cached) - 1  # The model has not read the last token that it wrote.
    if type(cache) is not DynamicCache or not all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.get_seq_length() == length
        for layer in cache.layers
    ):
        return None
    pairs = zip(cached[:length], ids[:-1], strict=False)
    shared = next((i for i, (old, new) in enumerate(pairs) if old != new), min(length, len(ids) - 1))
    try:
        if shared < length:
            cache.crop(shared - length)
    except RuntimeError:  # A sliding window that has moved on cannot go back.
        return None
    return cache if shared else None
