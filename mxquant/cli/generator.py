"""What `generate` and `chat` share: a packed and fused language model that streams its answers.

Answers go to stdout, and sizes and speeds to stderr.
"""

import argparse
import contextlib
import math
import sys
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from mxquant import MXTensor, hf
from mxquant._messages import format_bytes
from mxquant.cli import options, settings
from mxquant.cli.arguments import GENERATION_HEAD
from mxquant.cli.cuda_graphs import cuda_graph_decoding
from mxquant.cli.messages import printable
from mxquant.cli.prompts import Message, PromptTokenizer
from mxquant.hf.workflow import SourceModel, check_ids, config_for_generating
from mxquant.quantize.summary import bits_per_weight, model_bytes

_LONGEST_DRAFT = 7


def _fastest_dtype(device: torch.device) -> str:
    """A GPU's fast kernels take 16 bits, and bfloat16 needs compute capability 8.0."""
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def _add_end_token(generation_config: Any, token: int | None) -> None:
    """Some chat models keep their base model's config, and only the tokenizer names the token that ends a turn."""
    ends = generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    if token is not None and token not in ends:
        generation_config.eos_token_id = [*ends, token]


class TextGenerator:
    """The model that the arguments ask for. A packed checkpoint's layers stay as they are."""

    def __init__(self, args: argparse.Namespace) -> None:
        flags = settings.from_flags(args)
        options.hide_progress_unless_at_a_terminal()
        source = SourceModel(args.model, device=args.device, trust_remote_code=args.trust_remote_code)
        self.args, self.device, arguments = args, source.device, options.format_options(args)
        if not options.has_budget(args):
            arguments["head"] = args.head or GENERATION_HEAD
        if options.keeps_default_weights(args):
            arguments["config"] = config_for_generating(source, getattr(args, "activation_dtype", None))
        dtype = args.dtype or _fastest_dtype(self.device)
        arguments |= source.location.options  # so that the weights come from the same revision as the tokenizer
        self.model = hf.quantize(
            args.model,
            gptq=False,
            dtype=dtype,
            device=self.device,
            trust_remote_code=args.trust_remote_code,
            **arguments,
        )
        torch.manual_seed(args.seed)
        if not self.model.can_generate():
            raise ValueError(f"{args.model} is a {type(self.model).__name__}, which does not generate text")
        settings.apply(self.model.generation_config, flags)
        self.fusing = hf.fuse_(self.model)
        # transformers' own prompt lookup would slow ordinary text down.
        if hasattr(self.model.generate, "has_loop") and self.model.generate.has_loop():
            self.model.generation_config.prompt_lookup_num_tokens = _LONGEST_DRAFT
        self.dense_dtype, self.tokenizer = source.checkpoint.dtype, source.tokenizer
        if self.tokenizer.chat_template:
            _add_end_token(self.model.generation_config, self.tokenizer.eos_token_id)
        self.tokenize = PromptTokenizer(self.tokenizer)
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self.opening = [] if args.system is None else [{"role": "system", "content": args.system}]

    def introduce(self) -> None:
        weights = [weight for weight in self.model.parameters() if isinstance(weight, MXTensor)]
        dense = sum(weight.numel() for weight in self.model.parameters()) * self.dense_dtype.itemsize
        name = str(self.dense_dtype).removeprefix("torch.")
        sizes = f"{format_bytes(model_bytes(self.model))} ({name}: {format_bytes(dense)})"
        print(f"{sizes}, with {len(weights)} weights at {bits_per_weight(weights):.2f} bits a value", file=sys.stderr)
        print(self.fusing, file=sys.stderr)
        if self.model.quantization_summary.chosen_formats:
            print(self.model.quantization_summary.choices(), file=sys.stderr)

    def encode(self, prompt: str | list[Message], name: str) -> list[int]:
        """The prompt's tokens. Raises ValueError if the model cannot take them."""
        ids = self.tokenize(prompt, name)
        if not ids:
            raise ValueError(f"{name} gave no tokens; does {self.args.model} have its tokenizer's files?")
        check_ids(torch.tensor(ids), self.model, self.tokenizer, name)
        if len(ids) >= self.context:
            raise ValueError(f"{name} has {len(ids)} tokens, and the model's context holds {self.context}")
        return ids

    def new_cache(self) -> Any:
        """An empty cache, or None to leave the choice to `generate`."""
        if self.args.cache:
            return hf.MXCache(self.model.config, self.args.cache)
        return transformers.DynamicCache(config=self.model.config) if self.fusing.layers else None

    @torch.inference_mode()
    def read(self, ids: list[int], cache: Any) -> Any:
        """The cache, which holds the start of `ids`, extended to all of them. A model may return a new one."""
        if (count := len(ids) - int(cache.get_seq_length())) <= 0:
            return cache
        arguments = {"next_sequence_length": count, "cache": cache, "use_cache": True, "logits_to_keep": 1}
        inputs = self.model.prepare_inputs_for_generation(torch.tensor([ids], device=self.device), **arguments)
        return self.model(**inputs).cache

    @torch.inference_mode()
    def answer(self, ids: list[int], cache: Any, start: float) -> tuple[list[int], Any]:
        """Stream what follows `ids`, of which `cache` may hold a part. Returns the new tokens, and the cache.

        `start` is the `time.perf_counter()` from which the wait for the first token counts.
        """
        tokenizer, inputs = self.tokenizer, torch.tensor([ids], device=self.device)
        streamer = _Streamer(tokenizer)
        with (
            cuda_graph_decoding(self.model, len(ids)) if cache is None else contextlib.nullcontext({"cache": cache})
        ) as cache_arguments:
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(self.args.max_new_tokens, self.context - len(ids)),
                pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
                tokenizer=tokenizer,  # for `stop_strings`
                streamer=streamer,
                **cache_arguments,
            )
        print(streamer.report(start), file=sys.stderr)
        return output.sequences[0, 1 - len(streamer.times) :].tolist(), output.cache


class _Streamer(transformers.TextStreamer):
    """Prints the answer as text, and notes when the prompt and then each new token arrive."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self._held = ""  # a carriage return that may turn out to be half of a line end

    def put(self, ids: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(ids)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        text = self._held + text
        self._held = "\r" if text.endswith("\r") and not stream_end else ""
        super().on_finalized_text(printable(text.removesuffix(self._held)), stream_end)

    def report(self, start: float) -> str:
        _, first, *later = self.times
        if not later:
            return f"1 token after {first - start:.2f} s"
        rate = len(later) / (later[-1] - first)
        return f"{len(later) + 1} tokens: the first after {first - start:.2f} s, then {rate:.1f} tokens/s"
