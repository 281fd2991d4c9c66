"""The `mxquant` command. It parses arguments, runs a module of `commands`, and turns errors into one line."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from mxquant.cli.arguments import parsers
from mxquant.cli.messages import Messages


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the collector away from the objects that imports make, for the rest of the process.

    They are never garbage, and scanning them takes a third of the imports' time, and a second more at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status, which is what its `run` returns, or 0 for None."""
    parser, commands = parsers()
    args = parser.parse_args(argv)
    messages = Messages(commands[args.command])
    args.with_flags = messages.with_flags
    # transformers imports parts of torchao that log deprecations here, about which a user can do nothing.
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
    try:
        # Only the chosen command is imported, so `doctor` runs when the others cannot.
        with _without_garbage_collection() if argv is None else contextlib.nullcontext():
            command = importlib.import_module(f"mxquant.cli.commands.{args.command}")
        with warnings.catch_warnings():
            warnings.showwarning = messages.show_warning  # type: ignore[assignment]
            return command.run(args) or 0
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
