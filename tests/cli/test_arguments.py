"""The parser, which runs before transformers and torchao are imported."""

import subprocess
import sys

import pytest

from mxquant.cli import arguments


def test_choices_are_those_of_the_library():
    formats = pytest.importorskip("mxquant.hf.formats")
    assert tuple(formats.WRITERS) == arguments.OUTPUT_FORMATS
    assert formats.gguf.PREFIX_SPACES == arguments.PREFIX_SPACES
    assert pytest.importorskip("mxquant.hf.fusing.cache_formats").MX_FORMATS == arguments.CACHE_FORMATS


@pytest.mark.processes
def test_help_and_argument_errors_import_no_slow_library():
    program = """
import contextlib, sys
from mxquant.cli import main
for argv in ["generate", "--help"], ["quantize", "a", "b", "--size", "large"]:
    with contextlib.suppress(SystemExit):
        main(argv)
print("imported:", sorted({"torchao", "transformers", "torch._dynamo"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: mxquant generate")
    assert result.stdout.endswith("imported: []\n")
    assert "'large' is not a size" in result.stderr
