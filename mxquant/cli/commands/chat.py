"""`mxquant chat`: a conversation, a line of stdin for each turn. The model reads only what its cache lacks."""

import argparse
import contextlib
import copy
import sys
import time
from collections.abc import Iterator
from typing import Any

from transformers import cache_utils

from mxquant.cli.generator import TextGenerator
from mxquant.cli.prompts import Message
from mxquant.hf import MXCache

# What follows a message, to find out how much of its prompt the template will keep.
_NEXT_TURN = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]


def run(args: argparse.Namespace) -> None:
    generator = TextGenerator(args)
    if not generator.tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template; use `mxquant generate` to continue a text")
    generator.introduce()
    history: list[Message] = []
    cache = _ChatCache(generator)
    for line in _turns():
        try:
            messages = _recent(generator, [*history, {"role": "user", "content": line}])
            new_tokens = cache.answer([*generator.opening, *messages])
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nmxquant: {str(error) or 'interrupted'}; this turn is forgotten", file=sys.stderr)
            continue
        answer = generator.tokenizer.decode(new_tokens, skip_special_tokens=True)
        history = [*messages, {"role": "assistant", "content": answer}]


class _ChatCache:
    """The cache between turns. A template may rewrite the last answer, and the cache must then go back to before it.

    Sliding windows and recurrent states cannot drop tokens, so those layers are restored from a snapshot.
    """

    def __init__(self, generator: TextGenerator) -> None:
        self._generator = generator
        self._cache: Any = None
        self._tokens: list[int] = []  # what the cache holds
        self._snapshot: tuple[int, dict[int, Any]] = 0, {}  # a length, and copies of those layers by their index

    def answer(self, messages: list[Message]) -> list[int]:
        generator, start = self._generator, time.perf_counter()
        ids = generator.encode(messages, "the message")
        cache = self._take_cache(_shared_length(self._tokens, ids[:-1]))
        self._snapshot = 0, {}
        layers = _layers(cache) if self._can_continue(cache) else {}
        end = len(ids) + generator.args.max_new_tokens
        if uncroppable := [index for index, layer in layers.items() if not _keeps_all_tokens(layer, end)]:
            kept = _shared_length(ids[:-1], generator.tokenize([*messages, *_NEXT_TURN], "the message"))
            cache = generator.read(ids[:kept], cache)
            self._snapshot = int(cache.get_seq_length()), copy.deepcopy({i: cache.layers[i] for i in uncroppable})
        new_tokens, self._cache = generator.answer(ids, cache, start)
        self._tokens = (ids + new_tokens)[:-1]  # The model has not read the last token that it wrote.
        return new_tokens

    def _can_continue(self, cache: Any) -> bool:
        """Not every unfused recurrent layer can take several tokens at once, and some keep state outside the cache."""
        known: list[type] = [cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer]
        known += [cache_utils.LinearAttentionLayer] if self._generator.fusing.layers else []
        is_plain = type(cache) in (cache_utils.DynamicCache, MXCache)
        return is_plain and all(_class_of(layer) in known for layer in _layers(cache).values())

    def _take_cache(self, shared: int) -> Any:
        """A cache with at most the first `shared` tokens. None is kept, in case the answer is interrupted."""
        cache, self._cache, (saved, copies) = self._cache, None, self._snapshot
        length = len(self._tokens)
        layers = _layers(cache) if shared and self._can_continue(cache) else {}
        if {int(layer.get_seq_length()) for layer in layers.values()} != {length}:
            return self._generator.new_cache()
        if shared < length:
            copies = copies if saved <= shared else {}
            try:
                for index, layer in layers.items():
                    if index in copies:
                        cache.layers[index] = copies[index]
                    else:
                        layer.crop((saved if copies else shared) - length)
            except RuntimeError:  # The layer cannot go back, and no snapshot is early enough.
                return self._generator.new_cache()
        return cache


def _layers(cache: Any) -> dict[int, Any]:
    """By index, without the placeholders for layers that read another layer's keys and values."""
    return {i: layer for i, layer in enumerate(cache.layers) if type(layer) is not cache_utils.DummyLayer}


def _keeps_all_tokens(layer: Any, length: int) -> bool:
    return isinstance(layer, cache_utils.DynamicLayer) and (not layer.is_sliding or length < layer.sliding_window)


def _class_of(layer: Any) -> type:
    return getattr(layer, "plain_class", type(layer))  # A packed layer has a subclass.


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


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
