"""Timing a packed language model through `generate`, in turns with builds of llama.cpp on the same bytes."""

import argparse
import copy
import inspect
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from _llama import LlamaBench
from _timing import rounded
from torch import nn

from mxquant import MXConfig, MXTensor, engine, hf, quantize_
from mxquant.tensor import wrap

TOKENS = 32  # decoded for each sample
INT8, SHARE = "mxquant, int8 activations", "mxquant's share of the bandwidth"

Contenders = dict[Any, Callable[[], list[float]]]  # Each gives some samples.
Row = dict[str, Any]  # A table's cells, by the titles of their columns.


def pack_head_(model: nn.Module) -> nn.Module:
    quantize_(model, "mxint8", lambda _, fqn: fqn.endswith(("lm_head", "embed_tokens")))
    return model


def fused(model: nn.Module) -> nn.Module:
    if (summary := hf.fuse_(model)).reason:
        raise RuntimeError(summary)
    return model


def with_int8_activations(model: nn.Module) -> nn.Module:
    """A model over the same memory, whose decoder layers round their inputs to int8."""
    shared, int8 = {id(weight): weight for weight in model.parameters()}, MXConfig(activation_dtype="int8")
    for weight in model.get_decoder().layers.parameters():
        if isinstance(weight, MXTensor):
            rounding = wrap(weight.packed, weight.dtype, weight.axis, int8.activation_format)
            shared[id(weight)] = nn.Parameter(rounding, requires_grad=False)
    return copy.deepcopy(model, shared)


def bytes_a_token(model: nn.Module, cache: transformers.Cache) -> float:
    """What decoding reads: the KV cache as it is stored, and the weights but for embeddings and unchosen experts."""
    total, config = 0.0, model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    for module in [*model.get_decoder().modules(), model.get_output_embeddings()]:
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            is_stack = chosen and weight.dim() == 3 and not isinstance(module, nn.Conv1d)
            total += weight.nbytes * (chosen / len(weight) if is_stack else 1)
    stored = (vars(layer).get(name) for layer in cache.layers for name in ("keys", "values"))
    return total + sum(rows.nbytes for rows in stored if isinstance(rows, torch.Tensor))


def in_turns(ours: Contenders, seconds: float, peers: Contenders | None = None) -> dict[Any, float]:
    """Each one's median. Ours run before and after each turn of the peers."""
    samples, start, rounds = defaultdict(list), time.perf_counter(), 0
    while rounds < (2 if peers else 3) or time.perf_counter() - start < seconds:
        for name, run in ((peers or {}) | ours if rounds else ours).items():
            samples[name] += run()
        rounds += 1
    return {name: statistics.median(values) for name, values in samples.items()}


def repeated(count: int, sample: Callable[..., float], *args: Any, **kwargs: Any) -> Callable[[], list[float]]:
    return lambda: [sample(*args, **kwargs) for _ in range(count)]


def generate(model: Any, ids: torch.Tensor, tokens: int, **options: Any) -> Any:
    options = {"do_sample": False, "max_new_tokens": tokens, "eos_token_id": None, "pad_token_id": 0} | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def prompt_rate(model: Any, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    generate(model, ids, 1)
    return ids.numel() / (time.perf_counter() - start)


def native_calls(model: Any, ids: torch.Tensor, tokens: int, **options: Any) -> list[float]:
    """The times at which each native call of the decoding loop starts and ends."""
    times, run = [], engine.Runner.run

    def timed(runner: engine.Runner, step: Any, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        run(runner, step, *args, **kwargs)
        if step.position >= ids.shape[1]:
            times.extend([start, time.perf_counter()])

    with mock.patch.object(engine.Runner, "run", timed):
        generate(model, ids, tokens + 1, **options)
    if not times:
        raise RuntimeError(f"the decoding loop did not run: {hf.fuse_(model)}")
    return [*times, time.perf_counter()]


def decoding_rate(model: Any, ids: torch.Tensor, cache: Any = None, tokens: int = TOKENS, **options: Any) -> float:
    """Tokens a second, from the first new one until `generate` returns. `cache` holds all but the last of `ids`."""
    times = native_calls(model, ids, tokens, cache=copy.deepcopy(cache), **options)
    return len(ids) * tokens / (times[-1] - times[0])


def bandwidth(large: torch.Tensor) -> float:
    start = time.perf_counter()
    large.sum()
    return large.nbytes / (time.perf_counter() - start)


class Comparison:
    """Fuses a model, and writes it to `gguf` for the peers. Each case runs for at least `seconds`."""

    def __init__(self, name: str, model: Any, tokenizer: Any, peers: list[LlamaBench], gguf: Path, seconds: float):
        self.name, self.tokenizer, self.peers, self.gguf, self.seconds = name, tokenizer, peers, gguf, seconds
        if peers:
            gguf.unlink(missing_ok=True)
            hf.save(model, gguf, tokenizer=tokenizer)
            os.sync()  # or the disk is still being written during the runs
        int8, start = with_int8_activations(model), time.perf_counter()
        self.model = fused(model)
        self.fusing_seconds = time.perf_counter() - start
        self.int8 = fused(int8)
        self.text = torch.tensor([tokenizer(inspect.getsource(argparse)[:40000], verbose=False).input_ids])
        self._filled = transformers.DynamicCache(config=model.config)

    def context(self, tokens: int) -> tuple[torch.Tensor, Any]:
        """The text's first tokens, and a cache of all but the last. Contexts must come in rising order."""
        if len(new := self.text[0, self._filled.get_seq_length() : tokens - 1]):
            self.int8(new.unsqueeze(0), cache=self._filled, logits_to_keep=1)
        return self.text[:, :tokens], self._filled

    def prompt(self, tokens: int) -> Row:
        repeats, models = 7 if tokens < 128 else 1, {"mxquant": self.model, INT8: self.int8}
        ours = {name: repeated(repeats, prompt_rate, model, self.text[:, :tokens]) for name, model in models.items()}
        return {"Model": self.name, "Prompt": tokens} | self._race(ours, LlamaBench.prompt, tokens, repeats)

    def decoding(self, context: int, tokens: int = TOKENS) -> Row:
        (ids, cache), large = self.context(context), torch.ones(128 << 20)
        decoding = repeated(2, decoding_rate, self.model, ids, cache, tokens)
        ours = {"mxquant": decoding, SHARE: repeated(5, bandwidth, large)}
        rates = self._race(ours, LlamaBench.decoding, context, tokens, 3)
        share = rates["mxquant"] * bytes_a_token(self.model, cache) / rates.pop(SHARE)
        return {"Model": self.name, "Context": context} | rates | {SHARE: f"{share:.0%}"}

    def _race(self, ours: Contenders, method: Callable[..., list[float]], tokens: int, *args: int) -> Row:
        peers = {peer.name: partial(method, peer, self.gguf, tokens, *args) for peer in self.peers}
        rates = in_turns(ours, self.seconds, peers)
        progress = ", ".join(f"{name} {rounded(rate)}" for name, rate in rates.items() if name != SHARE)
        print(f"{self.name}, {method.__name__}, {tokens} tokens: {progress}", file=sys.stderr)
        return rates
