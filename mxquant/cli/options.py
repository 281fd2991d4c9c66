"""What the commands share: turning parsed options into the arguments of `hf.quantize`."""

import argparse
import sys
from typing import Any

import transformers

from mxquant import MXConfig
from mxquant.hf.workflow import Calibration, FormatOptions

# The fields of MXConfig that a budget chooses itself, with their flags.
_SET_BY_A_BUDGET = {
    "elem_dtype": "--elem-dtype",
    "block_size": "--block-size",
    "scale_rounding": "--scale-rounding",
    "round_scales_to_power_of_2": "--nvfp4",
}
_CONFIG_FIELDS = (*_SET_BY_A_BUDGET, "activation_dtype", "hadamard")


def has_budget(args: argparse.Namespace) -> bool:
    return args.bits is not None or args.max_bytes is not None


def calibrates(args: argparse.Namespace) -> bool:
    """Whether the options need text to run the model on."""
    options = FormatOptions(**format_options(args))
    return Calibration.checked(options, args.gptq, args.distill, None).needs_text(options)


def config_given(args: argparse.Namespace) -> bool:
    """Whether an option says how to quantize the layers."""
    return has_budget(args) or any(field in args for field in _CONFIG_FIELDS)


def keeps_default_weights(args: argparse.Namespace) -> bool:
    """Whether the options say nothing about the layers' weights."""
    return not has_budget(args) and all(field == "activation_dtype" for field in _CONFIG_FIELDS if field in args)


def format_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `hf.quantize` that come from the size and format options."""
    for field, flag in _SET_BY_A_BUDGET.items():
        if has_budget(args) and field in args:
            raise ValueError(f"--bits and --size choose each layer's format themselves; leave out {flag}")
    fields = {field: getattr(args, field) for field in _CONFIG_FIELDS if field in args}
    config = MXConfig(**fields) if fields else None
    return {"config": config, **{name: getattr(args, name) for name in ("bits", "max_bytes", "head", "skip")}}


def calibration_options(args: argparse.Namespace) -> dict[str, Any]:
    """The same for the calibration options, apart from the device."""
    return {name: getattr(args, name) for name in ("gptq", "distill", "text", "calibration_tokens")}


def hide_progress_unless_at_a_terminal() -> None:
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
