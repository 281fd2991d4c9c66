"""Language models through `generate`, in turns with builds of llama.cpp on the same bytes.

    python benchmarks/decoding.py [MODEL ...] --llama-bench llama.cpp/build/bin/llama-bench

A model is a name on the Hub or a folder, with dense weights and a tokenizer. Rates are in tokens a second.
"""

import argparse
import contextlib
import copy
import inspect
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from _decoders import INT8, TOKENS, Comparison, Row, decoding_rate, fused, in_turns, native_calls, pack_head_, repeated
from _llama import LlamaBench
from _timing import machine, print_rows, quiet_transformers

from mxquant import hf

MODELS = (
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")),
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
PARTS = ("prompts", "decoding", "options", "caches", "batches")
PROMPTS, CONTEXTS, CACHE_CONTEXT = (16, 512), (16, 512, 2048), 4096


def load(source: str, format: str) -> Any:
    return pack_head_(hf.load(source, format, dtype="float32"))


def python_milliseconds(model: Any, ids: torch.Tensor, **options: Any) -> float:
    """The time a token between the end of one native call and the start of the next."""
    gaps = native_calls(model, ids, TOKENS + 1, **options)[1:-2]
    return 1000 * (sum(gaps[1::2]) - sum(gaps[::2])) / TOKENS


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            os.sched_setaffinity(other.pid, [max(os.sched_getaffinity(0))])
            yield
        finally:
            other.kill()


def generation_options(comparison: Comparison) -> Row:
    model, ids = comparison.model, comparison.text[:, :16]
    streamers = {"none": None, "idle": SimpleNamespace(put=lambda tokens: None, end=lambda: None)}
    python = in_turns({k: repeated(1, python_milliseconds, model, ids, streamer=s) for k, s in streamers.items()}, 0)
    greedy = repeated(1, decoding_rate, model, ids)
    top_p = repeated(1, decoding_rate, model, ids, do_sample=True, top_p=0.9, top_k=0)
    rates = in_turns({"greedy": greedy, "top-p": top_p}, comparison.seconds / 2)
    with busy_core():
        busy = statistics.median(greedy() + greedy())
    return {
        "Model": comparison.name,
        "`hf.fuse_`, seconds": comparison.fusing_seconds,
        "Python, ms per token": python["none"],
        "The same with your own streamer": python["idle"],
        "Speed with top-p sampling": f"{rates['top-p'] / rates['greedy']:.0%}",
        "Speed with one core busy": f"{busy / rates['greedy']:.0%}",
    }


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


def cache_formats(comparison: Comparison, formats: list[str]) -> Iterator[Row]:
    def log_probabilities(cache: Any) -> torch.Tensor:
        return model(ids[:, :256], cache=cache).logits.log_softmax(-1)

    model, (ids, default) = comparison.model, comparison.context(CACHE_CONTEXT)
    caches = {"default": default} | {format: repacked(default, model.config, format) for format in formats}
    runs = {name: repeated(1, decoding_rate, model, ids, cache) for name, cache in caches.items()}
    rates, exact = in_turns(runs, comparison.seconds), log_probabilities(None)
    for format in formats:
        approximate = log_probabilities(cache := hf.MXCache(model.config, format))
        values = sum(2 * layer.keys.numel() for layer in cache.layers if hasattr(layer, "format"))
        yield {
            "Model": comparison.name,
            "Cache": format.upper(),
            "Bytes per value": cache.nbytes / values,
            "KL divergence": f"{(exact.exp() * (exact - approximate)).sum(-1).mean():.4f}",
            "Speed over the default": f"{rates[format] / rates['default']:.2f}",
        }


def batches(comparison: Comparison, model: Any) -> Iterator[Row]:
    """The ways to get several tokens from one read of the weights."""

    def row(case: str, plain: Any, several: Any) -> Row:
        rates = in_turns({"plain": plain, "several": several}, comparison.seconds)
        return {title: case, "Speed over one plain sequence": f"{rates['several'] / rates['plain']:.2f}"}

    title, tokenizer, ids = f"{comparison.name} in MXINT8", comparison.tokenizer, comparison.text[0, :128].view(8, 16)
    yield row("A batch of eight sequences", *(repeated(1, decoding_rate, model, ids[:count]) for count in (1, 8)))
    passage = inspect.getdoc(statistics.NormalDist.overlap)
    requests = {
        "Prompt lookup, when the answer repeats the prompt": f"Repeat this text exactly:\n\n{passage}",
        "Prompt lookup, on free text": "Write a long story about a lighthouse keeper.",
    }
    for case, request in requests.items() if tokenizer.chat_template else ():
        chat = [{"role": "user", "content": request}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        rate = partial(repeated, 1, decoding_rate, model, ids, tokens=64)
        yield row(case, rate(), rate(prompt_lookup_num_tokens=7))


def measure(source: str, peers: list[LlamaBench], gguf: Path, options: argparse.Namespace) -> dict[str, list[Row]]:
    """One model's rows of each table. The manual's tables have all cache formats and the batches for one model."""
    name = re.sub("-instruct", "", Path(source).name, flags=re.IGNORECASE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    comparison = Comparison(name, load(source, "mxfp4"), tokenizer, peers, gguf, options.seconds)
    in_full = source == MODELS[1] or options.models is not MODELS
    parts = {
        "prompts": lambda: map(comparison.prompt, PROMPTS),
        "decoding": lambda: map(comparison.decoding, CONTEXTS),
        "options": lambda: [generation_options(comparison)],
        "caches": lambda: cache_formats(comparison, ["mxint8", "mxfp8", "nvfp4"] if in_full else ["mxint8"]),
        "batches": lambda: batches(comparison, fused(load(source, "mxint8"))) if in_full else [],
    }
    return {part: list(rows()) for part, rows in parts.items() if part in options.parts}


def summary(tables: dict[str, list[Row]], peers: list[LlamaBench]) -> Iterator[Row]:
    """The README's table, with the range of our speed over each peer's."""
    short, long = ([row for row in tables["prompts"] if row["Prompt"] == tokens] for tokens in PROMPTS)
    for case, rows, ours in (
        (f"Decoding, after {CONTEXTS[0]} to {CONTEXTS[-1]:,} tokens", tables["decoding"], "mxquant"),
        (f"A prompt of {PROMPTS[1]} tokens", long, "mxquant"),
        ("The same with int8 activations, which both peers always use", long, INT8),
        (f"A prompt of {PROMPTS[0]} tokens", short, "mxquant"),
    ):
        ratios = {peer.name: [row[ours] / row[peer.name] for row in rows] for peer in peers}
        ranges = {f"Over {name}": f"{min(each):.1f} to {max(each):.1f}" for name, each in ratios.items()}
        yield {"Speed-up of `model.generate` after `hf.fuse_`, in four models": case} | ranges


@torch.inference_mode()
def main(options: argparse.Namespace) -> None:
    peers, tables = list(map(LlamaBench, options.llama_bench)), defaultdict(list)
    for peer in peers[1:]:
        peer.name = peer.program if peer.name == peers[0].name else peer.name
    try:
        with tempfile.TemporaryDirectory() as folder:
            for source in options.models:
                for part, rows in measure(source, peers, Path(folder, "model.gguf"), options).items():
                    tables[part] += rows
    finally:  # An error in one model does not lose the earlier ones' figures.
        for part, rows in tables.items():
            print_rows(part, rows)
    if tables["prompts"] and tables["decoding"]:
        if peers and options.models is MODELS:
            print_rows("summary", list(summary(tables, peers)))
        if options.chart:
            from _chart import draw

            draw(tables["decoding"], tables["prompts"], options.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=MODELS, help="by default the manual's four")
    add("--llama-bench", action="append", default=[], metavar="PATH", help="llama.cpp's or ik_llama.cpp's; repeatable")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--seconds", type=float, default=5, help="for each row, at least")
    add("--chart", type=Path, metavar="PNG", help="draws the README's chart")
    quiet_transformers()
    print(machine())
    main(parser.parse_args())
