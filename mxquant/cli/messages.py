"""Text as the command prints it: without terminal escapes, and with flags in place of Python arguments."""

import argparse
import re
import sys
from typing import Any

_HF_EXTRA = ("transformers", "accelerate", "huggingface_hub", "gguf")
# The library's messages write an argument as `name=value`, or as `name=` for any value.
_ARGUMENT = re.compile(r"""(?<![^\s(])([a-z]\w*)=(True|False|'[^']*'|"[^"]*"|\d[\d.]*(?<!\.)|(?![^\s,;]))""")
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line ends


def printable(text: str) -> str:
    """The text with each control character spelt out, as in `\\x1b`, so that a terminal cannot act on it."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Messages:
    """Formats messages for the command whose arguments `parser` has."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self.parser = parser

    def with_flags(self, text: str) -> str:
        """For example, `format='gguf'` becomes `--format gguf`, and `overwrite=True` becomes `--overwrite`."""
        flags = [action for action in self.parser._actions if action.option_strings]

        def as_flag(match: re.Match[str]) -> str:
            for action in (action for action in flags if action.dest == match[1]):
                if action.nargs != 0:
                    return " ".join(filter(None, [action.option_strings[0], match[2].strip("'\"")]))
                if match[2] == repr(action.const):
                    return action.option_strings[0]
            return match[0]

        return printable(_ARGUMENT.sub(as_flag, text))

    def show_warning(self, message: Warning | str, *_: Any) -> None:
        """Stands in for `warnings.showwarning`."""
        print(f"mxquant: warning: {self.with_flags(str(message))}", file=sys.stderr)

    def show_error(self, error: Exception) -> None:
        text = self.with_flags(" ".join(str(error).split()))
        if isinstance(error, ModuleNotFoundError) and error.name in _HF_EXTRA:
            text = f"this command needs {error.name}; install mxquant with its `hf` extra"
        elif not text or not isinstance(error, OSError | ValueError | TypeError | ImportError):
            text = f"{type(error).__name__}: {text} (set MXQUANT_TRACEBACK=1 for the traceback)"
        print(f"mxquant: error: {text}", file=sys.stderr)
