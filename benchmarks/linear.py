"""Quantized layers beside dense ones and ggml: python benchmarks/linear.py [PART ...]

The parts are targets, rows, formats, shapes and overhead.
ggml comes from `pip install --no-deps llama-cpp-python`, which builds it for this machine.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import _ggml
import torch
import torch.nn.functional as F
from _timing import machine, print_table, race

from mxquant import Float8Config, MXConfig, quantize_
from mxquant.config import quantize_weight
from mxquant.formats import ELEMENTS

# Layers of a million weights or more, as (outputs, inputs). The output heads are cut to 16384 rows.
SHAPES = {
    "SmolLM2-135M": [(16384, 576)],
    "SmolLM2-360M": [(2560, 960), (960, 2560)],
    "SmolLM2-1.7B": [(2048, 2048), (8192, 2048), (2048, 8192)],
    "gpt-oss": [(512, 2880), (4096, 2880), (2880, 4096), (5760, 2880), (2880, 2880)],
}

# The formats that the CPU kernels multiply as integers.
INTEGER_FORMATS = {
    "MXFP4": MXConfig(),
    "NVFP4": MXConfig(round_scales_to_power_of_2=False),
    "MXFP6": MXConfig(elem_dtype="fp6_e2m3"),
    "MXINT8": MXConfig(elem_dtype="int8"),
}

Row = list[object]


def in_turns(x: torch.Tensor, weights: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    turns = itertools.cycle(weights)
    return lambda: F.linear(x, next(turns))


def uncached(make: Callable[..., torch.Tensor], *args: object) -> list[torch.Tensor]:
    """Enough copies that a weight has left the caches when its turn comes again, as in a model."""
    first = make(*args)
    return [first, *(make(*args) for _ in range((256 << 20) // first.nbytes))]


def few_rows(outputs: int, inputs: int) -> Iterator[Row]:
    dense, large = torch.randn(outputs, inputs) * 0.02, torch.ones(64 << 20)
    weights = {name: uncached(quantize_weight, dense, config) for name, config in INTEGER_FORMATS.items()}
    contenders = {"sum": large.sum}
    for name, count in itertools.product(weights, (1, 4, 8)):
        contenders[f"{name} {count}"] = in_turns(torch.randn(count, inputs), weights[name])
    times, size = race(contenders, 21, 0.015), f"{outputs} x {inputs}"
    bandwidth = large.nbytes / times["sum"]
    shares = (copies[0].nbytes / times[f"{name} 1"] / bandwidth for name, copies in weights.items())
    yield [f"{size}, one row: share of `torch.sum`'s {bandwidth / 1e9:.0f} GB/s", *shares, "0.85; MXFP6 0.7"]
    for count, target in (4, 1.7), (8, 3.2):
        ratios = (times[f"{name} {count}"] / times[f"{name} 1"] for name in weights)
        yield [f"{size}, {count} rows: time over one row", *ratios, f"at most {target}"]


def many_rows() -> Iterator[Row]:
    dense, x = torch.randn(3072, 768) * 0.02, torch.randn(1024, 768)
    cases = {
        "bfloat16": (torch.bfloat16, None, "0.95"),
        "float32": (torch.float32, None, "0.75"),
        "int8": (torch.float32, "int8", "1.35; NVFP4 1.1"),
    }
    contenders = {"float32": in_turns(x, [dense]), "bfloat16": in_turns(x.bfloat16(), [dense.bfloat16()])}
    for (name, config), (case, (dtype, activations, _)) in itertools.product(INTEGER_FORMATS.items(), cases.items()):
        weight = quantize_weight(dense.to(dtype), dataclasses.replace(config, activation_dtype=activations))
        contenders[f"{name} {case}"] = in_turns(x.to(dtype), [weight])
    times = race(contenders, 15)
    best = min("float32", "bfloat16", key=times.__getitem__)
    for case, (*_, target) in cases.items():
        speeds = (times[best] / times[f"{name} {case}"] for name in INTEGER_FORMATS)
        yield [f"3072 x 768, 1024 rows of {case}: speed over dense {best}", *speeds, target]


def targets() -> None:
    """The ratios that the kernels are tuned for. A few rows meet weights that are out of cache."""
    ratios = itertools.chain(few_rows(8192, 2048), few_rows(2560, 960), many_rows())
    print_table(["", *INTEGER_FORMATS, "target"], ratios)


def rows(counts: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 128, 512)) -> None:
    dense = torch.randn(14336, 4096) * 0.02
    configs = {
        "MXFP4": MXConfig(),
        "int8 activations": MXConfig(activation_dtype="int8"),
        "hadamard": MXConfig(hadamard=True),
        "NVFP4": MXConfig(round_scales_to_power_of_2=False),
        "MXFP8": MXConfig(elem_dtype="fp8_e4m3"),
    }
    weights = {name: uncached(quantize_weight, dense, config) for name, config in configs.items()}
    weights["MXFP4, bfloat16"] = uncached(quantize_weight, dense.bfloat16(), MXConfig())
    weights |= {"float32": uncached(dense.clone), "bfloat16": uncached(dense.bfloat16)}
    ggml = _ggml.Ggml() if _ggml.available() else None
    repacked = [ggml.weight(weight) for weight in weights["MXFP4"]] if ggml else []
    results = {}
    for count in counts:
        x = torch.randn(count, 4096)
        contenders = {name: in_turns(x.to(copies[0].dtype), copies) for name, copies in weights.items()}
        if ggml:
            products, expected = [_ggml.Product(ggml, weight, x) for weight in repacked], contenders["MXFP4"]()
            assert (products[0].result(expected) - expected).norm() < 0.02 * expected.norm()
            contenders["ggml"] = functools.partial(lambda turns: next(turns)(), itertools.cycle(products))
        results[count] = race(contenders, 41 if count == 1 else 9 if count <= 32 else 3)
    names = list(results[counts[0]])
    print_table(["14336 x 4096, ms", *counts], ([name, *(results[n][name] * 1e3 for n in counts)] for name in names))


def formats() -> None:
    dense, x = torch.randn(14336, 4096) * 0.02, torch.randn(1, 4096)
    configs = {name: MXConfig(elem_dtype=name) for name in ELEMENTS}
    configs |= {"NVFP4": MXConfig(round_scales_to_power_of_2=False), "FP8 rows": Float8Config()}
    weights = {name: uncached(quantize_weight, dense, config) for name, config in configs.items()}
    times = race({name: in_turns(x, copies) for name, copies in weights.items()}, 41)
    rates = {name: weights[name][0].nbytes / seconds / 1e9 for name, seconds in times.items()}
    print_table(
        ["14336 x 4096, one row", *rates],
        [["GB/s", *rates.values()], ["over MXFP4", *(rate / rates["fp4_e2m1"] for rate in rates.values())]],
    )


def shapes(counts: tuple[int, ...] = (1, 2, 7, 9, 32, 128, 512, 2048)) -> None:
    def speedups() -> Iterator[Row]:
        for model, sizes in SHAPES.items():
            for size in sizes:
                dense = torch.randn(size) * 0.02
                # A single copy, which stays in cache if it fits: that favours the dense weight.
                weights = {"dense": [dense], "packed": [quantize_weight(dense, MXConfig())]}
                inputs = (torch.randn(count, size[1]) for count in counts)
                times = [race({name: in_turns(x, w) for name, w in weights.items()}, 3, 0.005) for x in inputs]
                yield [f"{model}, {size[0]} x {size[1]}", *(t["dense"] / t["packed"] for t in times)]

    print_table(["speed over float32", *counts], speedups())


def overhead() -> None:
    layers = {"dense": torch.nn.Linear(64, 64)}
    layers["quantized"] = copy.deepcopy(layers["dense"])
    quantize_(layers["quantized"], MXConfig())

    def microseconds(grad_mode: bool, input_grad: bool) -> list[float]:
        x = torch.randn(1, 64, requires_grad=input_grad)
        with torch.set_grad_enabled(grad_mode):
            times = race({name: functools.partial(layer, x) for name, layer in layers.items()}, 25)
        return [seconds * 1e6 for seconds in times.values()]

    cases = {"no_grad": (False, False), "gradient for the bias": (True, False), "and for the input": (True, True)}
    print_table(["nn.Linear(64, 64), µs", *layers], ([name, *microseconds(*case)] for name, case in cases.items()))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (targets, rows, formats, shapes, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    print(machine())
    for name in parser.parse_args().parts:
        parts[name]()
