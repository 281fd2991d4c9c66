"""Print every table of CPU speed and memory in the manual, and draw the README's chart.

    python benchmarks/run.py --text wikitext2-valid.txt

Each script runs in a process of its own. See docs/performance.md for what they need.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import decoding
import matplotlib.pyplot as plt
from _timing import machine

HERE = Path(__file__).resolve().parent
CHART = HERE.parent / "docs" / "speed.png"
# Each page's scripts, with their arguments.
SCRIPTS = {
    "performance.md": ["cast.py", "linear.py", "models.py", "scaling.py"],
    "api.md": ["memory.py"],
    "checkpoints.md": ["loading.py"],
    "distributed.md": ["all_reduce.py"],
    "fbgemm.md": ["rowwise.py"],
    "training.md": ["training.py --text TEXT --seeds 0", "training.py --text TEXT --seeds 0 --width 512"],
}


def draw(panels: dict[str, dict[str, dict[str, float]]]) -> None:
    """Each panel has a group of bars for each model."""
    colors = {"mxquant": "#d9480f", "int8 activations": "#ffa94d"}
    figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
    for axis, (title, cases) in zip(axes.flat, panels.items(), strict=True):
        names = list(next(iter(cases.values())))
        height = 0.8 / len(names)
        for index, name in enumerate(names):
            places = [case + (index + 0.5) * height - 0.4 for case in range(len(cases))]
            values = [bars[name] for bars in cases.values()]
            bars = axis.barh(places, values, height, color=colors.get(name, "#adb5bd"), label=name)
            axis.bar_label(bars, fmt=lambda value: f"{value:.{0 if value >= 100 else 1}f}", padding=3, fontsize=8)
        if len(names) > 1:
            axis.legend(frameon=False, fontsize=8, loc="lower right")
        axis.set_yticks(range(len(cases)), list(cases))
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.invert_yaxis()
        axis.margins(x=0.12)
        axis.set_xticks([])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Tokens a second on the same MXFP4 bytes. {machine()}", fontsize=9, color="#495057")
    figure.savefig(CHART, dpi=110)


def chart(results: dict[str, dict[str, decoding.Rates]]) -> None:
    cases = [f"decoding after {context}" for context in decoding.CONTEXTS] + [f"prompt of {decoding.PROMPT}"]
    short = {name: re.sub("-instruct", "", name, flags=re.I) for name in results}
    draw({f"{case.capitalize()} tokens": {short[name]: results[name][case] for name in results} for case in cases})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="a file of prose, to time training steps on")
    text, failed = parser.parse_args().text, []
    print(machine())
    for page, commands in SCRIPTS.items():
        for command in commands:
            print(f"\n# {page}: {command}", flush=True)
            script, *arguments = (text if word == "TEXT" else word for word in command.split())
            if subprocess.run([sys.executable, HERE / script, *arguments]).returncode:
                failed.append(command)
    print("\n# performance.md: decoding.py")
    chart(decoding.main())
    if failed:
        print(f"\nFailed: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
