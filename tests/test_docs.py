"""The manual's examples work. `python tests/test_docs.py PAGE` runs one page's, in the current folder.

```python   Runs. A page's blocks share a namespace, and run on two ranks if one calls `init_process_group`.
```sh       Its `mxquant` commands run between them, unless `ONLY_PARSED` matches. Other commands are left out.
```py       Is only compiled. It is for a signature, or for code that needs hardware which CI lacks.
"""

import ast
import contextlib
import gc
import importlib
import importlib.util
import itertools
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parents[1]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# A placeholder such as MODEL, input that the reader supplies, minutes of work, or a model of 360M parameters or more.
ONLY_PARSED = re.compile(
    r"[A-Z_]+|chat|-|eval|--(gptq|distill|bits|size|text)(=.*)?|smol\.gguf|.*/.*-(360M|[\d.]+[bB])\b.*"
)


def blocks(page, *languages):
    """The language and code of each fenced block. Blank lines in front give the code its line numbers in the page."""
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        if match[1] in languages or not languages:
            yield match[1], "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


def commands(script):
    """The arguments of each `mxquant` command in a shell script, up to any redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        if "mxquant " in line:
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for _, group in itertools.groupby(lexer, lambda word: set(word) <= set("();<>|&")):
                words = list(itertools.dropwhile(re.compile(r"\w+=").match, group))
                if words[:1] == ["mxquant"]:
                    yield words[1:]


def run_command(argv, only_parse):
    from mxquant import cli

    with contextlib.ExitStack() as stack:
        if only_parse:
            stack.enter_context(mock.patch(f"mxquant.cli.commands.{argv[0]}.run", return_value=0))
        try:
            status = cli.main(argv)
        except SystemExit as exit:  # argparse's, which would end the page early with 0 after --help
            status = exit.code
    assert status == 0, f"mxquant {shlex.join(argv)} exited with {status}"


def run_page(page):
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page, "python", "sh"):
        if language == "python":
            exec(compile(code, page, "exec"), namespace)
        else:
            only_parse = False  # It holds to the end of the block, since later commands may read this one's output.
            for argv in commands(code):
                only_parse = only_parse or any(map(ONLY_PARSED.fullmatch, argv))
                run_command(argv, only_parse)


def run_in_new_process(page, folder):
    launcher = []
    if any("init_process_group(" in code for _, code in blocks(page, "python")):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": paths, "MPLBACKEND": "agg", "MXQUANT_TRACEBACK": "1"}
    settings["GLOO_SOCKET_IFNAME"] = importlib.import_module("ranks").LOOPBACK
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *launcher, __file__, page]
    return subprocess.run(command, cwd=folder, env=os.environ | settings, timeout=1200, **pipes)


def imported_packages(page):
    for _, code in blocks(page, "python"):
        for node in ast.walk(ast.parse(code, page)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                yield from (name.partition(".")[0] for name in names)


def has_examples(page):
    return any(blocks(page, "python")) or any(any(commands(code)) for _, code in blocks(page, "sh"))


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, missing):
    for package in {"transformers", *imported_packages(page)}:
        if importlib.util.find_spec(package) is None:
            missing(f"{package} is not installed")
    result = run_in_new_process(page, tmp_path)
    assert result.returncode == 0, result.stdout[-8000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_escapes_under_another_name_and_the_rest_compile(page):
    assert {language for language, _ in blocks(page)} <= {"python", "py", "sh", "json", "text", ""}
    for _, code in blocks(page, "py"):
        compile(re.sub(r"(?<=[(\s])[*/],", "", code), page, "exec")  # Without its markers, a signature is a call.


@pytest.mark.parametrize(
    "block, error",
    [
        ("```python\nx = 1\n```\n- A list:\n  ```python\n  x / 0\n  ```", ZeroDivisionError),
        ("```sh\ncd somewhere && A=b mxquant doctor \\\n  --no-such-flag > log\n```", AssertionError),
        ("```sh\nmxquant doctor --help\nmxquant doctor PLACEHOLDER  # it's only parsed\n```", AssertionError),
    ],
    ids=["python", "flag", "parsed"],
)
def test_a_wrong_example_fails(tmp_path, block, error):
    (page := tmp_path / "page.md").write_text(f"# Page\n\n{block}\n")
    with pytest.raises(error):
        run_page(page)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # At the default, collections take a fifth of the time of the imports.
    run_page(Path(sys.argv[1]))
