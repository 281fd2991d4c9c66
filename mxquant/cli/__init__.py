"""The `mxquant` command. It parses arguments, runs a module of `commands`, and turns errors into one line."""

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence

import mxquant
from mxquant.cli.messages import Messages

COMMANDS = {
    "generate": "quantize a language model and stream its answer to a prompt",
    "chat": "quantize a language model and hold a conversation with it",
    "quantize": "quantize a transformers model and save it in a folder or a GGUF file",
    "eval": "measure what quantization costs a language model, and which layers cause it",
    "doctor": "show versions and backends, and check that the kernels give known answers",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status, which is what its `run` returns, or 0 for None."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="mxquant", description="Microscaling (MX) quantization for PyTorch.")
    parser.add_argument("--version", action="version", version=f"mxquant {mxquant.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # transformers imports parts of torchao that log deprecations here, about which a user can do nothing.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    messages = Messages(parser)
    try:
        for name, summary in COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            if argv[:1] == [name]:  # Only the chosen one is imported, so `doctor` runs when the others cannot.
                module = importlib.import_module(f"mxquant.cli.commands.{name}")
                module.add_arguments(subparser)
                subparser.set_defaults(run=module.run, with_flags=messages.with_flags)
                messages.parser = subparser
        args = parser.parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = messages.show_warning  # type: ignore[assignment]
            return args.run(args) or 0
    except KeyboardInterrupt:
        print("\nmxquant: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except Exception as error:
        if os.environ.get("MXQUANT_TRACEBACK"):
            raise
        messages.show_error(error)
        return 1
