"""`F.linear` with packed weights, beside dense ones: python benchmarks/linear.py"""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from _timing import machine, print_table, race

from mxquant import MXConfig, backends
from mxquant.config import quantize_weight

# The formats that the CPU kernels multiply as integers.
INTEGER_FORMATS = {
    "MXFP4": MXConfig(),
    "NVFP4": MXConfig(round_scales_to_power_of_2=False),
    "MXFP6": MXConfig(elem_dtype="fp6_e2m3"),
    "MXINT8": MXConfig(elem_dtype="int8"),
}


def in_turns(x: torch.Tensor, weights: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    turns = itertools.cycle(weights)
    return lambda: F.linear(x, next(turns))


def uncached(make: Callable[..., torch.Tensor], *args: object) -> list[torch.Tensor]:
    """Enough copies that a weight has left the caches when its turn comes again, as in a model."""
    first = make(*args)
    return [first, *(make(*args) for _ in range((256 << 20) // first.nbytes))]


def milliseconds(counts: tuple[int, ...] = (1, 2, 4, 8, 32, 128, 512)) -> None:
    dense = torch.randn(14336, 4096) * 0.02
    weights = {"dense float32": uncached(dense.clone), "dense bfloat16": uncached(dense.bfloat16)}
    configs = INTEGER_FORMATS | {
        "MXFP8": MXConfig(elem_dtype="fp8_e4m3"),
        "MXFP4, int8 activations": MXConfig(activation_dtype="int8"),
    }
    weights |= {name: uncached(quantize_weight, dense, config) for name, config in configs.items()}
    weights["MXFP4, bfloat16 activations"] = uncached(quantize_weight, dense.bfloat16(), MXConfig())
    columns = []
    for count in counts:
        x = torch.randn(count, 4096)
        contenders = {name: in_turns(x.to(copies[0].dtype), copies) for name, copies in weights.items()}
        columns.append(race(contenders, 9 if count <= 32 else 5))
    rows = ([name, *(1e3 * times[name] for times in columns)] for name in weights)
    print_table(["Rows of activations", *counts], rows, "linear")


def one_row(outputs: int, inputs: int) -> list[object]:
    dense, x, large = torch.randn(outputs, inputs) * 0.02, torch.randn(1, inputs), torch.ones(64 << 20)
    weights = {name: uncached(quantize_weight, dense, config) for name, config in INTEGER_FORMATS.items()}
    times = race({"sum": large.sum} | {name: in_turns(x, copies) for name, copies in weights.items()}, 21, 0.015)
    shares = (copies[0].nbytes / times[name] / (large.nbytes / times["sum"]) for name, copies in weights.items())
    return [f"{outputs} x {inputs}, one row: share of the bandwidth", *(f"{share:.0%}" for share in shares)]


def many_rows() -> Iterator[list[object]]:
    """Beside the faster of the dense dtypes. Without AVX-512, that is float32 by far."""
    dense, x = torch.randn(3072, 768) * 0.02, torch.randn(1024, 768)
    contenders = {"float32": in_turns(x, [dense])}
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        contenders["bfloat16"] = in_turns(x.bfloat16(), [dense.bfloat16()])
    dtypes = list(contenders)
    cases = {"float32": (torch.float32, None), "bfloat16": (torch.bfloat16, None), "int8": (torch.float32, "int8")}
    for (name, config), (case, (dtype, activations)) in itertools.product(INTEGER_FORMATS.items(), cases.items()):
        weight = quantize_weight(dense.to(dtype), dataclasses.replace(config, activation_dtype=activations))
        contenders[f"{name} {case}"] = in_turns(x.to(dtype), [weight])
    times = race(contenders, 15)
    best = min(dtypes, key=times.__getitem__)
    for case in cases:
        speeds = (f"{times[best] / times[f'{name} {case}']:.2f}" for name in INTEGER_FORMATS)
        yield [f"3072 x 768, 1024 rows of {case}: speed over dense {best}", *speeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratios-only", action="store_true", help="leave out the table of milliseconds")
    options, kernels = parser.parse_args(), backends.default_cpu_backend().name
    print(machine())
    ratios = [one_row(8192, 2048), one_row(2560, 960), *many_rows()]
    print_table([f"`{kernels}` kernels", *INTEGER_FORMATS], ratios, f"linear-{kernels}")
    if not options.ratios_only:
        milliseconds()
