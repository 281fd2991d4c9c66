"""What `generate` and `chat` share: a packed and fused language model that streams its answers.

Answers go to stdout, and sizes and speeds to stderr.
"""

import argparse
import math
import re
import sys
import time
from typing import Any

import torch
import transformers
from torch import Tensor

from mxquant import MXTensor, hf
from mxquant._messages import format_bytes
from mxquant._torchao import FqnToConfig
from mxquant.cli import options
from mxquant.hf.workflow import SourceModel, check_ids
from mxquant.quantize.summary import bits_per_weight, model_bytes

_HEAD = "int8"  # Each token reads the whole output head, and 8 bits cost it no visible accuracy.
_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python passes on bytes of argv and stdin that it could not decode


class _GivenDtype(argparse.Action):
    """Tells `--dtype float32` from the default, which holds for the CPU only."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option: str | None = None) -> None:
        args.given_dtype = value


def _fastest_dtype(device: torch.device) -> str:
    """A GPU's fast kernels take 16 bits, and bfloat16 needs compute capability 8.0."""
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def add_generator_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    options.add_model_arguments(parser, "a causal language model on the Hugging Face Hub, a folder or a GGUF file")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--max-new-tokens", type=options.positive_int, default=max_new_tokens, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument(
        "--dtype",
        choices=options.DTYPES,
        default="float32",
        action=_GivenDtype,
        help="of activations (default: float32, or on a GPU the 16-bit type that it is fastest in)",
    )
    options.add_format_arguments(parser, _HEAD)
    parser.set_defaults(given_dtype=None)


class TextGenerator:
    """The model that the arguments ask for. A packed checkpoint's layers stay as they are."""

    def __init__(self, args: argparse.Namespace) -> None:
        if not 0 <= args.temperature < math.inf:
            raise ValueError(f"--temperature must be 0 or more, not {args.temperature}")
        options.hide_progress_unless_at_a_terminal()
        source = SourceModel(args.model, device=args.device, trust_remote_code=args.trust_remote_code)
        self.args, self.device, arguments = args, source.device, options.format_options(args)
        if not options.has_budget(args):
            arguments["head"] = args.head or _HEAD
        self.keeps_layers = not options.config_given(args) and source.checkpoint.is_packed
        if self.keeps_layers:
            arguments["config"] = FqnToConfig({})
        dtype = args.given_dtype or _fastest_dtype(self.device)
        self.model = hf.quantize(
            args.model, dtype=dtype, device=self.device, trust_remote_code=args.trust_remote_code, **arguments
        )
        torch.manual_seed(args.seed)
        if not self.model.can_generate():
            raise ValueError(f"{args.model} is a {type(self.model).__name__}, which does not generate text")
        # A checkpoint may ask for a static cache, which neither the kernels nor a later turn of `chat` could extend.
        self.model.generation_config.cache_implementation = None
        self.fusing = hf.fuse_(self.model)
        self.dense_dtype, self.tokenizer = source.checkpoint.dtype, source.tokenizer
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
        if not self.keeps_layers:
            options.print_advice(self.args, "pass --bits 6")

    def tokenize(self, prompt: str | list[dict[str, str]], name: str) -> list[int]:
        """The tokens of plain text, or of chat messages."""
        texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
        if any(map(_UNDECODED.search, texts)):
            raise ValueError(f"{name} is not valid {sys.getfilesystemencoding()} text")
        if isinstance(prompt, str):
            return self.tokenizer(prompt)["input_ids"]
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]

    def encode(self, prompt: str | list[dict[str, str]], name: str) -> list[int]:
        """Like `tokenize`, and raises ValueError if the model cannot take the tokens."""
        ids = self.tokenize(prompt, name)
        if not ids:
            raise ValueError(f"{name} gave no tokens; does {self.args.model} have its tokenizer's files?")
        check_ids(torch.tensor(ids), self.model, self.tokenizer, name)
        if len(ids) >= self.context:
            raise ValueError(f"{name} has {len(ids)} tokens, and the model's context holds {self.context}")
        return ids

    @torch.inference_mode()
    def answer(self, ids: list[int], cache: Any = None) -> tuple[list[int], Any]:
        """Stream what follows `ids`, of which `cache` may hold a part. Returns all the tokens, and their cache."""
        args, tokenizer, inputs = self.args, self.tokenizer, torch.tensor([ids], device=self.device)
        settings: dict[str, Any] = (
            {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
        )
        if cache is not None:
            settings["cache"] = cache
        streamer = _TimedStreamer(transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True))
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(args.max_new_tokens, self.context - len(ids)),
            num_beams=1,
            pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
            streamer=streamer,
            return_dict_in_generate=True,
            **settings,
        )
        print(streamer.report(), file=sys.stderr)
        return output.sequences[0].tolist(), output.cache


class _TimedStreamer:
    """A streamer that notes when the prompt and then each new token arrive."""

    def __init__(self, streamer: Any) -> None:
        self.streamer = streamer
        self.end = streamer.end
        self.times: list[float] = []

    def put(self, ids: Tensor) -> None:
        self.times.append(time.perf_counter())
        self.streamer.put(ids)

    def report(self) -> str:
        start, first, *later = self.times
        if not later:
            return f"1 token after {first - start:.2f} s"
        rate = len(later) / (later[-1] - first)
        return f"{len(later) + 1} tokens: the first after {first - start:.2f} s, then {rate:.1f} tokens/s"
