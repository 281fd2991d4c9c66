"""The README's chart of decoding.py's results."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from _timing import machine

CASES = ("decoding after 16", "decoding after 512", "decoding after 2048", "prompt of 512")


def draw(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    """`results` has the rates by case, model and contender. Each panel has a group of bars for each model."""
    colors = {"mxquant": "#d9480f", "int8 activations": "#ffa94d", "ik_llama.cpp": "#6c757d"}
    figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
    for axis, title in zip(axes.flat, CASES, strict=True):
        int8 = results.get(f"{title}, int8 activations", {})
        cases = {
            re.sub("-instruct", "", model, flags=re.I): {"mxquant": rates["mxquant"]}
            | ({"int8 activations": int8[model]["mxquant"]} if int8 else {})
            | {name: rate for name, rate in rates.items() if "llama" in name}
            for model, rates in results[title].items()
        }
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
        axis.set_title(f"{title.capitalize()} tokens", loc="left", fontsize=10, fontweight="bold")
        axis.invert_yaxis()
        axis.margins(x=0.12)
        axis.set_xticks([])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Tokens a second on the same MXFP4 bytes. {machine()}", fontsize=9, color="#495057")
    figure.savefig(path, dpi=110)
