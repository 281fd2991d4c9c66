"""`mxquant eval MODEL [QUANTIZED]`: print what quantization costs a language model."""

import argparse
import sys
from pathlib import Path

from mxquant.accuracy.report import pyplot
from mxquant.cli import options
from mxquant.hf.workflow import SourceModel, evaluate


def _check_plot(path: Path) -> None:
    """Raise now if the plot could not be saved after the long evaluation."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot {path}: there is no folder {path.parent}")
    pyplot().switch_backend("agg")


def run(args: argparse.Namespace) -> None:
    calibrates = args.gptq or args.distill or args.calibration_tokens
    if args.quantized and (calibrates or args.head or args.skip or options.config_given(args)):
        raise ValueError(
            f"{args.quantized} is scored as it is; leave out either it, or the calibration and format options"
        )
    if args.plot:
        _check_plot(args.plot)
    options.hide_progress_unless_at_a_terminal()
    source = SourceModel(args.model, args.dtype, args.device, args.trust_remote_code)
    arguments = options.format_options(args) | options.calibration_options(args)
    report, tokens, text, summary = evaluate(source, args.quantized, args.tokens, **arguments)
    if summary and summary.chosen_formats:
        print(summary.choices(), file=sys.stderr)
    print(f"Scored on {tokens} tokens of {text}")
    print(report.table(args.layers), flush=True)
    if args.plot:
        report.plot().savefig(args.plot, dpi=150)
