"""benchmarks/run.py, which writes the manual's tables."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = "Before.\n\n<!-- table: cast -->\n|a|\n|---|\n{}\nBetween.\n\n<!-- table: rowwise -->\n|b|\n|---|\n|old|\n"


def test_a_failed_script_keeps_its_table_and_the_next_one_replaces_its_own(tmp_path):
    for folder in "benchmarks", "docs":
        (tmp_path / folder).mkdir()
    run = shutil.copy(ROOT / "benchmarks" / "run.py", tmp_path / "benchmarks")
    (tmp_path / "benchmarks" / "rowwise.py").write_text(r"print('<!-- table: rowwise -->\n|b|'); 1 / 0")
    (tmp_path / "benchmarks" / "cast.py").write_text(r"print('A machine\n<!-- table: cast -->\n|a|\n|---|\n|new|')")
    (tmp_path / "README.md").write_text("No tables.\n")
    (page := tmp_path / "docs" / "page.md").write_text(old := PAGE.format("|old|\n|older|\n"))

    for options, expected in ([], old), (["--write"], PAGE.format("|new|\n")):
        result = subprocess.run([sys.executable, run, "rowwise", "cast", *options], capture_output=True, text=True)
        assert result.returncode == 1
        assert re.search(r"rowwise: \d+ s, failed with status 1\ncast: \d+ s, done\n$", result.stdout)
        assert page.read_text() == expected


def test_each_named_table_stands_once_and_directly_under_its_comment():
    pattern = runpy.run_path(str(ROOT / "benchmarks" / "run.py"))["TABLE"]
    text = "".join(page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    names = [match[1] for match in pattern.finditer(text) if "|---|" in match[0]]
    assert len(set(names)) == text.count("<!-- table:") > 0
