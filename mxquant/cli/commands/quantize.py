"""`mxquant quantize MODEL OUT`: quantize a transformers model once, and save it with its tokenizer."""

import argparse
import signal
import sys

from mxquant import hf
from mxquant.checkpoint import atomic
from mxquant.cli import options, usage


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
        saving["format"] = model.quantization_summary.format
        saved = hf.save(model.cpu(), args.out, **saving)
    print(args.with_flags(repr(saved)))
    print(usage.how_to_open(model, saved, args.trust_remote_code))
