"""The command line uses public names, and its messages name flags."""

import argparse
import ast
import importlib
from pathlib import Path

import pytest

from mxquant import cli
from mxquant.cli.messages import Messages


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("if you trust it, pass trust_remote_code=True", "if you trust it, pass --trust-remote-code"),
        ("it cannot; format='mxquant' can", "it cannot; --format mxquant can"),
        ("raise max_bytes=1000. Or leave out format=, then", "raise --size 1000. Or leave out --format, then"),
        ("(round_scales_to_power_of_2=False)", "(--nvfp4)"),
        ("hidden_act='gelu' in /data/format='x', trust_remote_code=False", None),
    ],
)
def test_arguments_become_flags(text, wanted):
    parser = argparse.ArgumentParser()
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--nvfp4", dest="round_scales_to_power_of_2", action="store_false")
    parser.add_argument("--size", dest="max_bytes")
    parser.add_argument("--format")
    assert Messages(parser).with_flags(text) == (wanted or text)


def test_the_commands_take_only_exported_names_from_hf(hf):
    imports = [
        node
        for file in Path(cli.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mxquant.hf")
    ]
    assert imports
    for node in imports:
        assert node.module in ("mxquant.hf", "mxquant.hf.workflow")
        assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
