"""Whole models through `generate`, in turns with builds of llama.cpp on the same bytes.

    python benchmarks/decoding.py --files FOLDER --llama-bench llama.cpp/build/bin/llama-bench [MODEL ...]

A model is a name on the Hub or a folder, with dense weights and a tokenizer.
"""

import argparse
import contextlib
import copy
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from _decoders import Files, bytes_a_token
from _llama import LlamaBench
from _timing import machine, print_table

from mxquant import engine, hf

MODELS = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
PARTS = ("prompts", "decoding", "loop", "cache", "batches")
TOKENS = 32  # decoded for each sample
LIMIT, INT8 = "memory's limit", "int8 activations"

Contenders = dict[Any, Callable[[], list[float]]]  # Each gives some samples.
Rates = dict[Any, float]


def in_turns(contenders: Contenders, seconds: float, peers: Contenders | None = None) -> Rates:
    """Each one's median. Ours run before and after each turn of the peers, which are keyed by name and setting."""
    samples, start, rounds = defaultdict(list), time.perf_counter(), 0
    while rounds < (2 if peers else 3) or time.perf_counter() - start < seconds:
        for name, run in ((peers or {}) | contenders if rounds else contenders).items():
            samples[name] += run()
        rounds += 1
    rates: Rates = {}
    for key, values in samples.items():
        name = key[0] if isinstance(key, tuple) else key
        rates[name] = max(rates.get(name, 0), statistics.median(values))  # the better setting
    return rates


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


def python_milliseconds(model: Any, ids: torch.Tensor) -> float:
    """The time a token between the end of one native call and the start of the next."""
    gaps = native_calls(model, ids, TOKENS + 1)[1:-2]
    return 1000 * (sum(gaps[1::2]) - sum(gaps[::2])) / TOKENS


def repacked(cache: Any, config: Any, format: str) -> hf.MXCache:
    """An MXCache with the contents of a DynamicCache, which saves reading a long prompt again."""
    packed = hf.MXCache(config, format)
    for index, layer in enumerate(copy.deepcopy(cache).layers):
        if hasattr(packed.layers[index], "format"):
            packed.update(layer.keys, layer.values, index)
            packed.layers[index].cumulative_length = layer.get_seq_length()
            layer.reset()
        else:
            packed.layers[index] = layer
    return packed


def limit_rate(large: torch.Tensor, nbytes: float) -> float:
    start = time.perf_counter()
    large.sum()
    return large.nbytes / (time.perf_counter() - start) / nbytes


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            os.sched_setaffinity(other.pid, [max(os.sched_getaffinity(0))])
            yield
        finally:
            other.kill()


class Measurements:
    """One model's. There is a method for each of PARTS, which yields rows: a case, our figure, and those to beat."""

    def __init__(self, files: Files, peers: dict[str, LlamaBench], options: argparse.Namespace) -> None:
        self.files, self.peers, self.options, self.seconds = files, peers, options, options.seconds
        self.model, self.int8 = files.fused("mxfp4"), files.fused("mxfp4-int8-activations")
        text = inspect.getdoc(argparse) + inspect.getsource(argparse)[:40000]
        self.text = torch.tensor([files.tokenizer(text, verbose=False).input_ids])
        self._filled = transformers.DynamicCache(config=self.model.config)

    def _peers(self, method: Callable[..., list[float]], *args: int) -> Contenders:
        pairs = [(name, peer, setting) for name, peer in self.peers.items() for setting in peer.settings]
        return {(name, each): partial(method, peer, self.files.gguf(), each, *args) for name, peer, each in pairs}

    def _context(self, tokens: int) -> tuple[torch.Tensor, Any]:
        """The text's first tokens, and a cache of all but the last. Contexts must come in rising order."""
        if len(new := self.text[0, self._filled.get_seq_length() : tokens - 1]):
            self.int8(new.unsqueeze(0), cache=self._filled, logits_to_keep=1)
        return self.text[:, :tokens], self._filled

    def prompts(self) -> Iterator[tuple[str, float, Rates]]:
        for tokens in self.options.prompts:
            repeats, models = 5 if tokens < 128 else 1, {"": self.model, f", {INT8}": self.int8}
            ours = {name: repeated(repeats, prompt_rate, each, self.text[:, :tokens]) for name, each in models.items()}
            rates = in_turns(ours, self.seconds, self._peers(LlamaBench.prompt, tokens, repeats))
            for name in ours:
                yield f"prompt of {tokens}{name}", rates[name], {peer: rates[peer] for peer in self.peers}

    def decoding(self) -> Iterator[tuple[str, float, Rates]]:
        large = torch.ones(128 << 20)
        for context in sorted(self.options.contexts):
            ids, cache = self._context(context)
            limit = repeated(5, limit_rate, large, bytes_a_token(self.model, cache))
            ours = {"mxquant": repeated(2, decoding_rate, self.model, ids, cache), LIMIT: limit}
            rates = in_turns(ours, self.seconds, self._peers(LlamaBench.decoding, context, TOKENS, 2))
            yield f"decoding after {context}", rates.pop("mxquant"), rates

    def loop(self) -> Iterator[tuple[str, float, Rates]]:
        ids = self.text[:, :16]
        greedy = repeated(1, decoding_rate, self.model, ids)
        yield "Python, ms a token", statistics.median(python_milliseconds(self.model, ids) for _ in range(3)), {}
        top_p = repeated(1, decoding_rate, self.model, ids, do_sample=True, top_p=0.9, top_k=0)
        rates = in_turns({"greedy": greedy, "top-p": top_p}, self.seconds / 2)
        yield "top-p sampling over greedy", rates["top-p"] / rates["greedy"], {}
        with busy_core():
            busy = statistics.median(greedy() + greedy())
        yield "with one core busy over greedy", busy / rates["greedy"], {}

    def cache(self) -> Iterator[tuple[str, float, Rates]]:
        def log_probabilities(cache: Any) -> torch.Tensor:
            return self.model(self.text[:, :256], cache=cache).logits.log_softmax(-1)

        ids, default = self._context(max(self.options.cache_context, *self.options.contexts))
        caches, exact = {"default": default}, log_probabilities(None)
        for format in self.options.cache_formats:
            cache = hf.MXCache(self.model.config, format)
            rounded = log_probabilities(cache)
            values = sum(2 * layer.keys.numel() for layer in cache.layers if hasattr(layer, "format"))
            yield f"{format} cache, bytes a value", cache.nbytes / values, {}
            caches[format] = repacked(default, self.model.config, format)
            yield f"{format} cache, KL", float((exact.exp() * (exact - rounded)).sum(-1).mean()), {}
        rates = in_turns(
            {name: repeated(1, decoding_rate, self.model, ids, each) for name, each in caches.items()}, self.seconds / 2
        )
        for format in self.options.cache_formats:
            yield f"{format} cache over the default, after {ids.shape[1]}", rates[format] / rates["default"], {}

    def batches(self) -> Iterator[tuple[str, float, Rates]]:
        """Several tokens from one read of the weights, in MXINT8."""
        model, ids, tokenizer = self.files.fused("mxint8"), self.text[0, : 8 * 16].view(8, 16), self.files.tokenizer
        rates = in_turns({n: repeated(1, decoding_rate, model, ids[:n]) for n in (1, 8)}, self.seconds / 2)
        yield "MXINT8, eight sequences over one", rates[8] / rates[1], {}
        requests = {
            "a repeated prompt": f"Repeat this text exactly:\n\n{inspect.getdoc(statistics.NormalDist.overlap)}",
            "free text": "Write a long story about a lighthouse keeper.",
        }
        for case, request in requests.items() if tokenizer.chat_template else ():
            chat = [{"role": "user", "content": request}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
            rate = partial(repeated, 1, decoding_rate, model, ids, tokens=64)
            rates = in_turns({"plain": rate(), "lookup": rate(prompt_lookup_num_tokens=7)}, self.seconds / 2)
            yield f"MXINT8, prompt lookup over plain, {case}", rates["lookup"] / rates["plain"], {}


def cell_for(rates: Rates) -> str:
    figures = "/".join(f"{float(f'{rate:.3g}'):g}" for name, rate in rates.items() if name != LIMIT)
    return figures + (f" ({rates['mxquant'] / rates[LIMIT]:.2f})" if LIMIT in rates else "")


@torch.inference_mode()
def main(options: argparse.Namespace) -> None:
    peers: dict[str, LlamaBench] = {}
    for peer in map(LlamaBench, options.llama_bench):
        peers[peer.program if peer.name in peers else peer.name] = peer
    others, results = [*peers, LIMIT], defaultdict(dict)

    def rows(files: Files) -> Iterator[list[object]]:
        measurements = Measurements(files, peers, options)
        for part in (part for part in PARTS if part in options.parts):
            if part != "batches" or files.source == MODELS[1] or options.models is not MODELS:
                for case, ours, rates in getattr(measurements, part)():
                    results[case][files.name] = {"mxquant": ours} | {n: rates[n] for n in others if n in rates}
                    pairs = ((rates[name], ours / rates[name]) if name in rates else ("", "") for name in others)
                    yield [case, ours, *(cell for pair in pairs for cell in pair)]

    with tempfile.TemporaryDirectory() as scratch:
        for files in (Files(source, options.files or Path(scratch)) for source in options.models):
            header = [f"{files.name}, tokens/s", "mxquant", *(cell for name in others for cell in (name, "ratio"))]
            print_table(header, rows(files))
    names = [Path(source).name for source in options.models]
    cells = ([case, *(cell_for(row.get(name, {})) for name in names)] for case, row in results.items())
    print_table(["/".join(["mxquant", *peers]) + f" (share of the {LIMIT})", *names], cells)
    if options.chart:
        from _chart import draw

        draw(results, options.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help='by default four, with "batches" for SmolLM2-360M only')
    add("--llama-bench", action="append", default=[], metavar="PATH", help="llama.cpp's or ik_llama.cpp's; repeatable")
    add("--files", type=Path, metavar="FOLDER", help="keeps the packed models and GGUF files for the next run")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--prompts", type=int, nargs="+", default=(16, 512))
    add("--contexts", type=int, nargs="+", default=(16, 512, 2048))
    add("--cache-context", type=int, default=4096)
    add("--cache-formats", nargs="+", default=("mxint8",))
    add("--seconds", type=float, default=6, help="for each row, at least")
    add("--chart", type=Path, metavar="PNG", help="draws the README's chart")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(machine())
    main(parser.parse_args())
