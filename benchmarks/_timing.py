"""Timing contenders in turns, so that a noisy machine treats them alike, and printing the results."""

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 9, seconds: float = 0.02) -> dict[str, float]:
    """Median seconds a call. In each round, each contender runs for `seconds`, and at least once."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    order, shuffle = list(contenders.items()), random.Random(0).shuffle
    for _ in range(rounds):
        shuffle(order)  # whoever follows a slow contender finds the caches cold
        for name, run in order:
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or not calls:
                run()
                calls += 1
            samples[name].append(elapsed / calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def machine() -> str:
    from mxquant import backends

    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = model[1] if (model := re.search(r"model name\s*: (.*)", info)) else platform.processor()
    if re.search(r"AuthenticAMD\s+cpu family\s*: 26\n", info):  # A virtual machine may say only "AMD EPYC".
        name += " (Zen 5)"
    return (
        f"{name}, {torch.get_num_threads()} threads, "
        f"{backends.default_cpu_backend().name} kernels, torch {torch.__version__}"
    )


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def rounded(cell: object) -> str:
    """A float keeps three significant digits."""
    return f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell)


def milliseconds(*seconds: float) -> str:
    return "/".join(rounded(1e3 * each) for each in seconds)


def print_table(header: Iterable[object], rows: Iterable[Iterable[object]], name: str | None = None) -> None:
    """Markdown. Rows appear as they are measured. run.py puts a table that has a name into the manual."""
    header = [str(title) for title in header]
    print(f"\n<!-- table: {name} -->" if name else "")
    print(f"|{'|'.join(header)}|\n|{'---|' * len(header)}")
    for row in rows:
        print(f"|{'|'.join(map(rounded, row))}|", flush=True)


def print_rows(name: str, rows: list[dict[str, object]]) -> None:
    """`print_table` for rows that hold their cells by the titles of their columns."""
    if rows:
        print_table(rows[0], (row.values() for row in rows), name)
