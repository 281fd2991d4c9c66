"""`mxquant quantize MODEL OUT`: quantize a transformers model once, and save it with its tokenizer."""

import argparse
import signal
import sys
from pathlib import Path

from mxquant import hf
from mxquant.checkpoint import atomic
from mxquant.cli import options
from mxquant.hf.workflow import PREFIX_SPACES, WRITERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "a model on the Hugging Face Hub, or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write, or a .gguf file")
    parser.add_argument(
        "--format",
        choices=WRITERS,
        help="default: compressed-tensors, which transformers loads without mxquant, if it can express the model",
    )
    parser.add_argument("--dtype", choices=options.DTYPES, default="auto", help="default: the checkpoint's")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in OUT; other files there stay")
    parser.add_argument(
        "--prefix-space",
        choices=PREFIX_SPACES,
        help="for GGUF: whether a SentencePiece tokenizer adds a space before the text and after special tokens",
    )
    options.add_calibration_arguments(parser, "text to calibrate on")
    options.add_format_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.device is not None and not options.calibrates(args):
        raise ValueError("--device has no effect without --gptq; add that, or leave it out")
    if options.calibrates(args):
        options.hide_progress_unless_at_a_terminal()
    saving = {"format": args.format, "overwrite": args.overwrite, "prefix_space": args.prefix_space}
    with atomic.handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)):  # to clean up, as after Ctrl-C
        model = hf.quantize(
            args.model,
            dtype=args.dtype,
            device=args.device,
            trust_remote_code=args.trust_remote_code,
            destination=args.out,
            **saving,
            **options.format_options(args),
            **options.calibration_options(args),
        )
        print(model.quantization_summary, flush=True)
        print(args.with_flags(repr(hf.save(model.cpu(), args.out, **saving))))
    if model.quantization_summary.weights.quantized:
        options.print_advice(args)
