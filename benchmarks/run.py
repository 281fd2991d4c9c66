"""Runs the benchmarks behind the manual's CPU figures, each in a process of its own.

    python benchmarks/run.py --write --text wikitext2-valid.txt --llama-bench PATH --llama-bench PATH
    python benchmarks/run.py cast rowwise

A script prints `<!-- table: NAME -->` above each table that the manual has. With --write, that table replaces the one
under the same comment in README.md or docs/. The prose, which names the machine, is left for you to check.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRIPTS = (
    *("decoding", "families", "models", "linear", "linear-avx2", "cast", "fake_quantize", "rowwise"),
    *("all_reduce", "training", "loading", "calibration_time", "encoders", "merging"),
)
# Restricts both mxquant and torch to AVX2.
AVX2 = dict(
    MXQUANT_BACKEND="avx2", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2"
)
TABLE = re.compile(r"^<!-- table: (\S+) -->\n(?:\|.*\n)*", re.MULTILINE)


def write_tables(output: str, root: Path) -> set[str]:
    """Puts the named tables of a script's output into the pages. Returns the names that no page has."""
    tables, placed = {match[1]: match[0] for match in TABLE.finditer(output)}, set()
    for page in [root / "README.md", *root.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        if names := tables.keys() & TABLE.findall(text):
            page.write_text(TABLE.sub(lambda match: tables.get(match[1], match[0]), text), "utf-8")
            placed |= names
    return tables.keys() - placed


def run(name: str, options: argparse.Namespace) -> str | None:
    """Runs one of SCRIPTS and shows its output. Returns what went wrong, if anything did."""
    peers = [f"--llama-bench={path}" for path in options.llama_bench]
    script, *arguments = {
        "decoding": ["decoding", *peers, *([f"--chart={HERE.parent}/docs/speed.png"] if options.write else [])],
        "families": ["families", *peers],
        "linear-avx2": ["linear", "--ratios-only"],
        "merging": ["merging", f"--text={options.text}"],
    }.get(name, [name])
    command, output = [sys.executable, "-u", HERE / f"{script}.py", *arguments], ""
    environment = os.environ | (AVX2 if name == "linear-avx2" else {})
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            output += line
    if process.returncode:
        return f"failed with status {process.returncode}"
    if options.write and (unplaced := write_tables(output, HERE.parent)):
        return f"no page has a table named {' or '.join(sorted(unplaced))}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("scripts", nargs="*", default=SCRIPTS, help=f"by default all of: {', '.join(SCRIPTS)}")
    add("--write", action="store_true", help="replace the manual's tables, and the README's chart")
    add("--llama-bench", action="append", default=[], metavar="PATH", help="llama.cpp's or ik_llama.cpp's; repeatable")
    add("--text", type=Path, metavar="FILE", help="WikiText-2's validation split, for merging")
    options = parser.parse_args()
    if unknown := set(options.scripts) - set(SCRIPTS):
        parser.error(f"unknown script {unknown.pop()!r}; use any of {', '.join(SCRIPTS)}")
    if "merging" in options.scripts and not (options.text and options.text.is_file()):
        parser.error("merging needs --text, with a file that exists")
    if options.write and not options.llama_bench and {"decoding", "families"} & set(options.scripts):
        parser.error("--write needs --llama-bench for decoding and families, whose tables compare with llama.cpp")

    report, has_failed = [], False
    for name in options.scripts:
        print(f"\n# {name}", flush=True)
        start = time.perf_counter()
        problem = run(name, options)
        report.append(f"{name}: {time.perf_counter() - start:.0f} s, {problem or 'done'}")
        print(f"\n{report[-1]}", flush=True)
        has_failed |= problem is not None
    print("\n# All scripts", *report, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
