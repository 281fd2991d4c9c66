"""The README's chart of decoding.py's results."""

from pathlib import Path

import matplotlib.pyplot as plt
from _decoders import INT8, Row
from _timing import machine, rounded

COLORS = {"mxquant": "#d9480f", INT8: "#ffa94d", "ik_llama.cpp": "#6c757d"}


def draw(decoding: list[Row], prompts: list[Row], path: Path) -> None:
    """There is a panel for each context and for the longest prompt, with a group of bars for each model."""
    panels, longest = {}, max(row["Prompt"] for row in prompts)
    for row in decoding:
        panels.setdefault(f"Decoding after {row['Context']:,} tokens", []).append(row)
    panels[f"A prompt of {longest} tokens"] = [row for row in prompts if row["Prompt"] == longest]
    figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
    for axis, (title, rows) in zip(axes.flat, panels.items(), strict=True):
        names = [name for name, cell in rows[0].items() if isinstance(cell, float)]
        height = 0.8 / len(names)
        for index, name in enumerate(names):
            places = [group + (index + 0.5) * height - 0.4 for group in range(len(rows))]
            bars = axis.barh(places, [row[name] for row in rows], height, color=COLORS.get(name, "#adb5bd"), label=name)
            axis.bar_label(bars, fmt=rounded, padding=3, fontsize=8)
        axis.set_yticks(range(len(rows)), [row["Model"] for row in rows])
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.invert_yaxis()
        axis.margins(x=0.12)
        axis.set_xticks([])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(handles=axis.containers, frameon=False, fontsize=9, ncols=4, loc="outside upper center")
    figure.supxlabel(f"Tokens a second on the same MXFP4 bytes. {machine()}", fontsize=9, color="#495057")
    figure.savefig(path, dpi=110)
