"""The arguments of every command. An option has the name of the `hf.quantize` argument that it sets.

This file imports neither transformers nor torchao, which take seconds, so that help and argument errors come quickly.
"""

import argparse
import math
import re
from pathlib import Path

import mxquant
from mxquant._messages import parse_bytes
from mxquant.formats import BLOCK_SIZES, FORMAT_AND_ELEMENT_NAMES, SCALE_RULES, WEIGHT_FORMAT_NAMES

_DTYPES = ("float32", "bfloat16", "float16")
GENERATION_HEAD = "int8"  # Each token reads the whole output head, and 8 bits cost it no visible accuracy.
# These repeat tables of `mxquant.hf`, and a test keeps them equal.
OUTPUT_FORMATS = ("gguf", "compressed-tensors", "mxquant", "gpt-oss")
PREFIX_SPACES = ("always", "never")
CACHE_FORMATS = ("mxint8", "mxfp8", "nvfp4")


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command by name."""
    parser = argparse.ArgumentParser(prog="mxquant", description="Microscaling (MX) quantization for PyTorch.")
    parser.add_argument("--version", action="version", version=f"mxquant {mxquant.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    _generate(command("generate", "quantize a language model and stream its answer to a prompt"))
    _chat(command("chat", "quantize a language model and hold a conversation with it"))
    _quantize(command("quantize", "quantize a transformers model and save it in a folder or a GGUF file"))
    _eval(
        command("eval", "measure what quantization costs a language model or text encoder, and which layers cause it")
    )
    command("doctor", "show versions and backends, and check that the kernels give known answers")
    return parser, commands.choices


def _add_model_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("model", metavar="MODEL", help=help)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")


def _add_format_arguments(parser: argparse.ArgumentParser, generates: bool = False) -> None:
    """A budget, layers to treat apart, and the fields of MXConfig."""
    head = GENERATION_HEAD if generates else "dense, but int8 for GGUF or an encoder when no format is named"
    group = parser.add_argument_group("size")
    budget = group.add_mutually_exclusive_group()
    budget.add_argument("--bits", type=_bits, metavar="B", help="mix formats for the least error at B bits a weight")
    budget.add_argument(
        "--size",
        dest="max_bytes",
        type=_size,
        metavar="SIZE",
        help="the same, for weights of SIZE in all, such as 100MB",
    )
    group.add_argument(
        "--head",
        choices=(*WEIGHT_FORMAT_NAMES, "dense"),
        metavar="TYPE",
        help=f"the element type of the head and embedding, or dense (default: {head}; a budget chooses it)",
    )
    group.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave layers dense, such as down_proj or 'layers.0.*_proj'; may be repeated",
    )

    about = "Any of these names one format for all layers, which is MXFP4 apart from what they change."
    if generates:
        about += " --activation-dtype alone keeps the default weights, unless those are NVFP4."
    group = parser.add_argument_group("format", about, argument_default=argparse.SUPPRESS)
    group.add_argument("--elem-dtype", choices=WEIGHT_FORMAT_NAMES, metavar="TYPE", help=", ".join(WEIGHT_FORMAT_NAMES))
    group.add_argument("--block-size", type=int, choices=BLOCK_SIZES, help="default: 32, or 16 with --nvfp4")
    group.add_argument("--scale-rounding", choices=SCALE_RULES, help="default: even; search has the least error")
    group.add_argument(
        "--nvfp4", dest="round_scales_to_power_of_2", action="store_false", help="e4m3 scales, not powers of two"
    )
    group.add_argument(
        "--activation-dtype", choices=FORMAT_AND_ELEMENT_NAMES, metavar="TYPE", help="also quantize each layer's input"
    )
    group.add_argument("--hadamard", action="store_true", help="store blocks rotated")


def _add_calibration_arguments(parser: argparse.ArgumentParser, text_help: str) -> None:
    group = parser.add_argument_group("calibration")
    gptq = group.add_mutually_exclusive_group()
    gptq.add_argument(
        "--gptq",
        action="store_true",
        default=None,
        help="choose the rounding from data; the default for a language model, unless a format option is given",
    )
    gptq.add_argument(
        "--no-gptq", dest="gptq", action="store_false", default=None, help="only round: quick, and far less accurate"
    )
    group.add_argument("--distill", action="store_true", help="also tune against the dense model: slowest, and best")
    group.add_argument("--text", metavar="FILE", help=f"{text_help} (default: text that the model writes itself)")
    usual = "default: 16 times the hidden size, up to 16384; twice as many with --distill"
    group.add_argument("--calibration-tokens", type=_positive_int, metavar="N", help=usual)
    group.add_argument("--device", help="where to run the model (default: cpu)")


def _add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "By default these follow the checkpoint's generation_config.json.")
    group.add_argument("--temperature", type=float, metavar="T", help="sample at this temperature; 0 is greedy")
    group.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    group.add_argument("--repetition-penalty", type=float, metavar="R", help="over 1 discourages repeated tokens")
    group.add_argument("--seed", type=int, default=0, help="default: %(default)s")


def _add_generator_arguments(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    _add_model_arguments(parser, "a causal language model on the Hugging Face Hub, a folder or a GGUF file")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--max-new-tokens", type=_positive_int, default=max_new_tokens, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument(
        "--dtype",
        choices=_DTYPES,
        help="of activations (default: float32, or on a GPU the 16-bit type that it is fastest in)",
    )
    parser.add_argument("--cache", choices=CACHE_FORMATS, help="pack the KV cache in this format (default: 16 bits)")
    _add_sampling_arguments(parser)
    _add_format_arguments(parser, generates=True)


def _generate(parser: argparse.ArgumentParser) -> None:
    _add_generator_arguments(parser, max_new_tokens=128)
    parser.add_argument("prompt", help="or - to read it from stdin")
    parser.add_argument("--raw", action="store_true", help="continue the prompt without the model's chat template")


def _chat(parser: argparse.ArgumentParser) -> None:
    _add_generator_arguments(parser, max_new_tokens=512)


def _quantize(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, "a model on the Hugging Face Hub, or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write, or a .gguf file")
    parser.add_argument(
        "--format",
        choices=OUTPUT_FORMATS,
        help="the checkpoint's format; for the weights' format, see --elem-dtype (default: compressed-tensors, which "
        "vLLM and transformers load, if it can express the model)",
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="auto", help="default: the checkpoint's")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in OUT; other files there stay")
    parser.add_argument(
        "--prefix-space",
        choices=PREFIX_SPACES,
        help="for GGUF: whether a SentencePiece tokenizer adds a space before the text and after special tokens",
    )
    _add_calibration_arguments(parser, "text to calibrate on")
    _add_format_arguments(parser)


def _eval(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, "a dense language model or text encoder on the Hub, or a folder")
    parser.add_argument(
        "quantized", metavar="QUANTIZED", nargs="?", help="a quantized copy of it (default: make one, by the options)"
    )
    parser.add_argument("--tokens", type=_positive_int, default=4096, metavar="N", help="to score (default: 4096)")
    parser.add_argument("--layers", type=_positive_int, default=10, metavar="N", help="to list (default: the worst 10)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw each layer's share, as .png, .svg or .pdf")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="of activations")
    _add_calibration_arguments(parser, "text to score; if the options calibrate, they do so on its first half")
    _add_format_arguments(parser)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _bits(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 5.5")
    return float(text)


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
