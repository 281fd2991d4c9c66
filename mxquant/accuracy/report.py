"""What `compare` returns: figures, a table and a plot."""

import html
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from mxquant._messages import format_bytes
from mxquant._pickling import picklable

_MOST_SERIES = 10  # the number of colours in matplotlib's default cycle
_ROWS_SHOWN = 10
_COLUMNS = "Weight", "Type", "Size", "Weight error", "Output error", "Share"


@picklable
@dataclass(frozen=True)
class Layer:
    """One quantized weight. Errors are relative, in the Frobenius norm."""

    name: str  # of the parameter
    elem_dtype: str
    dense_bytes: int
    quantized_bytes: int
    weight_error: float
    output_error: float | None  # of this layer alone, on the dense model's inputs; None if no batch reached it
    share: float | None  # an estimate of its part in the error at the model's output; None without gradients

    @property
    def module(self) -> str:
        """The qualified name of the weight's module, as a `filter_fn` gets it."""
        return self.name.rpartition(".")[0]


@picklable
@dataclass(frozen=True, repr=False)
class Report:
    """What quantization cost. Print it or show it in a notebook for a table, or call `plot()`."""

    layers: tuple[Layer, ...]  # in the model's order
    dense_bytes: int
    quantized_bytes: int
    output_error: float  # relative, in the Frobenius norm
    kl: float | None  # the mean KL(dense || quantized) in nats, if the output is logits
    top1_agreement: float | None  # how often both give the same class or token the highest logit
    dense_perplexity: float | None  # of a causal language model
    perplexity: float | None

    def worst(self, count: int | None = None) -> list[Layer]:
        """Rank the layers by their `share`, or by their `output_error` if there are no shares.

        Args:
            count: how many to return; by default all.

        Returns:
            The layers, the worst first.

        Raises:
            ValueError: `count` is negative.
        """
        if count is not None and count < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        return sorted(self.layers, key=self._harm, reverse=True)[:count]

    def _harm(self, layer: Layer) -> float:
        return (layer.share if self._has_shares else layer.output_error) or 0.0

    @property
    def _has_shares(self) -> bool:
        return any(layer.share is not None for layer in self.layers)

    def table(self, count: int | None = None) -> str:
        """Format the report as text.

        Args:
            count: how many layers to list; by default all.

        Returns:
            The totals, and then a row for each layer, the worst first.

        Raises:
            ValueError: `count` is negative.
        """
        lines = [f"{name:<17}{value}" for name, value in self._totals()]
        if shown := self.worst(count):
            rows = [_COLUMNS, *map(_cells, shown)]
            first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
            lines += ["", *("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)]
        return "\n".join([*lines, *self._notes(shown)])

    def _totals(self) -> list[tuple[str, str]]:
        totals = [
            ("Size", f"{format_bytes(self.dense_bytes)} -> {format_bytes(self.quantized_bytes)}"),
            ("Output error", _percent(self.output_error)),
        ]
        if self.kl is not None:
            totals += [("KL divergence", f"{self.kl:.4f}"), ("Same top choice", _percent(self.top1_agreement))]
        if self.perplexity is not None:
            totals.append(("Perplexity", f"{self.dense_perplexity:.2f} -> {self.perplexity:.2f}"))
        return totals

    def _notes(self, shown: list[Layer]) -> list[str]:
        if not self.layers:
            return ["No weight is an MXTensor in the quantized model and dense in the other"]
        return [f"and {len(self.layers) - len(shown)} more"] if 0 < len(shown) < len(self.layers) else []

    def __repr__(self) -> str:
        return self.table(_ROWS_SHOWN)

    def _repr_html_(self) -> str:
        """What a notebook shows: the same figures as `repr`, in tables."""
        parts = [f"<table>{''.join(map(_html_row, self._totals()))}</table>"]
        if shown := self.worst(_ROWS_SHOWN):
            body = "\n".join(_html_row(_cells(layer)) for layer in shown)
            parts.append(f"<table><thead>{_html_row(_COLUMNS, 'th')}</thead><tbody>\n{body}\n</tbody></table>")
        return "\n".join([*parts, *(f"<p>{note}</p>" for note in self._notes(shown))])

    def plot(self, ax: Any = None) -> Any:
        """Draw a bar for each layer's part in the error.

        Args:
            ax: the matplotlib axes to draw on; by default those of a new figure.

        Returns:
            The matplotlib figure.

        Raises:
            ImportError: matplotlib is not installed.
        """
        if ax is None:
            ax = pyplot().subplots(figsize=(10, 4), layout="constrained")[1]
        series = defaultdict(list)
        for position, layer in enumerate(self.layers):
            series[_kind(layer)].append(position)
        heights = [100 * self._harm(layer) for layer in self.layers]
        if 1 < len(series) <= _MOST_SERIES:
            for kind, positions in series.items():
                ax.bar(positions, [heights[position] for position in positions], label=kind)
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        else:
            ax.bar(range(len(heights)), heights)
        # The three worst are numbered on their bars and named in the title, where long names cannot collide.
        worst = [layer for layer in self.worst(3) if self._harm(layer)]
        for rank, layer in enumerate(worst, 1):
            position = self.layers.index(layer)
            ax.text(position, heights[position], str(rank), ha="center", va="bottom", fontweight="bold")
        names = (f"{rank}: {layer.name.removesuffix('.weight')}" for rank, layer in enumerate(worst, 1))
        ax.set_title("    ".join(names), fontsize="small", loc="left")
        ax.set_xlabel("Quantized weights, in the model's order")
        ax.set_ylabel("Share of the model's error (%)" if self._has_shares else "Error of the layer's output (%)")
        ax.locator_params(axis="x", integer=True)
        ax.margins(x=0.01, y=0.08)
        ax.spines[["top", "right"]].set_visible(False)
        return ax.figure


def pyplot() -> Any:
    """Import `matplotlib.pyplot`, or say how to install it."""
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ImportError("a plot needs matplotlib; install mxquant with its `plot` extra") from error
    return pyplot


def _kind(layer: Layer) -> str:
    """What a layer is called within its block: `mlp.up_proj` for `model.layers.3.mlp.up_proj.weight`."""
    return re.split(r"(?:^|\.)\d+(?:\.|$)", layer.name.removesuffix(".weight"))[-1] or "other"


def _cells(layer: Layer) -> tuple[str, ...]:
    errors = map(_percent, (layer.weight_error, layer.output_error, layer.share))
    return layer.name, layer.elem_dtype, format_bytes(layer.quantized_bytes), *errors


def _html_row(cells: tuple[str, ...], tag: str = "td") -> str:
    name, *rest = map(html.escape, cells)
    figures = "".join(f"<{tag}>{cell}</{tag}>" for cell in rest)
    return f'<tr><{tag} style="text-align: left">{name}</{tag}>{figures}</tr>'


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
