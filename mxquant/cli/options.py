"""The options that the subcommands share. Each has the name of the `hf.quantize` argument that it sets."""

import argparse
import math
import re
import sys
from typing import Any

import transformers

from mxquant import MXConfig
from mxquant.formats import BLOCK_SIZES, ELEMENTS, SCALE_RULES
from mxquant.hf.workflow import CALIBRATION_TOKENS, DISTILLING_TOKENS

DTYPES = ("float32", "bfloat16", "float16")
# The fields of MXConfig that a budget chooses itself, with their flags.
_SET_BY_A_BUDGET = {
    "elem_dtype": "--elem-dtype",
    "block_size": "--block-size",
    "scale_rounding": "--scale-rounding",
    "round_scales_to_power_of_2": "--nvfp4",
}
_CONFIG_FIELDS = (*_SET_BY_A_BUDGET, "activation_dtype", "hadamard")


def add_model_arguments(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("model", metavar="MODEL", help=help)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")


def add_format_arguments(parser: argparse.ArgumentParser, head: str = "dense") -> None:
    """A budget, layers to treat apart, and the fields of MXConfig."""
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
        choices=(*ELEMENTS, "dense"),
        metavar="TYPE",
        help=f"the element type of the head and embedding, or dense (default: {head}, or as a budget allows)",
    )
    group.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave layers dense, such as down_proj or 'layers.0.*_proj'; may be repeated",
    )

    group = parser.add_argument_group("format", argument_default=argparse.SUPPRESS)
    elements = ", ".join(ELEMENTS)
    group.add_argument("--elem-dtype", choices=ELEMENTS, metavar="TYPE", help=f"{elements} (default: fp4_e2m1)")
    group.add_argument("--block-size", type=int, choices=BLOCK_SIZES, help="default: 32, or 16 with --nvfp4")
    group.add_argument("--scale-rounding", choices=SCALE_RULES, help="default: even; search has the least error")
    group.add_argument(
        "--nvfp4", dest="round_scales_to_power_of_2", action="store_false", help="e4m3 scales, not powers of two"
    )
    group.add_argument("--activation-dtype", choices=ELEMENTS, metavar="TYPE", help="also quantize each layer's input")
    group.add_argument("--hadamard", action="store_true", help="store blocks rotated")


def add_calibration_arguments(parser: argparse.ArgumentParser, text_help: str) -> None:
    group = parser.add_argument_group("calibration")
    group.add_argument("--gptq", action="store_true", help="choose the rounding from data: slower, far more accurate")
    group.add_argument("--distill", action="store_true", help="also tune against the dense model: slowest, and best")
    group.add_argument("--text", metavar="FILE", help=f"{text_help} (default: text that the model writes itself)")
    usual = f"default: {CALIBRATION_TOKENS}, or {DISTILLING_TOKENS} with --distill"
    group.add_argument("--calibration-tokens", type=positive_int, metavar="N", help=usual)
    group.add_argument("--device", help="where to run the model (default: cpu)")


def has_budget(args: argparse.Namespace) -> bool:
    return args.bits is not None or args.max_bytes is not None


def calibrates(args: argparse.Namespace) -> bool:
    """Whether the options need text to run the model on."""
    return has_budget(args) or getattr(args, "gptq", False) or getattr(args, "distill", False)


def config_given(args: argparse.Namespace) -> bool:
    """Whether an option says how to quantize the layers."""
    return has_budget(args) or any(field in args for field in _CONFIG_FIELDS)


def format_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `hf.quantize` that come from `add_format_arguments`."""
    for field, flag in _SET_BY_A_BUDGET.items():
        if has_budget(args) and field in args:
            raise ValueError(f"--bits and --size choose each layer's format themselves; leave out {flag}")
    config = MXConfig(**{field: getattr(args, field) for field in _CONFIG_FIELDS if field in args})
    return {"config": config, **{name: getattr(args, name) for name in ("bits", "max_bytes", "head", "skip")}}


def calibration_options(args: argparse.Namespace) -> dict[str, Any]:
    """The same for `add_calibration_arguments`, apart from the device."""
    return {name: getattr(args, name) for name in ("gptq", "distill", "text", "calibration_tokens")}


def print_advice(args: argparse.Namespace, better: str = "add --gptq, or --bits 6") -> None:
    """After plain rounding to four bits, say on stderr what would do `better`."""
    if not calibrates(args) and getattr(args, "elem_dtype", "fp4").startswith("fp4"):
        print(f"Plain 4-bit rounding costs accuracy. For better answers, {better}.", file=sys.stderr)


def hide_progress_unless_at_a_terminal() -> None:
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _bits(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 5.5")
    return float(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{0,15}\.?\d{1,15}) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 100MB, 1.5GB or 900MiB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
