"""The CUDA products of few rows, and a Llama's decoding, beside dense weights. It is a step of on_gpu.py."""

import argparse
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from _gpu import LAYERS, race_on, scaled, set_up
from _gpu_model import Llama
from _timing import print_table, race
from torch import Tensor

from mxquant import MXConfig, MXTensor, backends, ops, quantize_
from mxquant.backends import abi
from mxquant.backends.gpu import GpuKernels, product_record
from mxquant.formats import DENSE_DTYPES, Format, Packed

# What was aimed at, what was measured, and whether that is enough.
Target = tuple[str, float, bool]

FORMATS = {
    "MXFP4": Format(),
    "NVFP4": Format("fp4_e2m1", 16, "e4m3", "nearest"),
    "MXFP4 with Hadamard": Format(hadamard=True),
    "MXFP6": Format("fp6_e2m3"),
    "MXFP8": Format("fp8_e4m3"),
}
# The speed over dense weights that FP4 products of so many rows aim at.
SPEEDUPS = {1: 3, 16: 2, 64: 1.3}
# Experts, how many a token meets, and the outputs and inputs of their gate and up projections.
EXPERTS = {"gpt-oss-20b": (32, 4, 5760, 2880), "Qwen3-30B-A3B": (128, 8, 1536, 2048)}


def captured(step: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def race_in_graphs(like: Tensor, contenders: Mapping[str, Iterable[Callable[[], object]]]) -> dict[str, float]:
    """Seconds a call, where each contender's calls run back to back in a CUDA graph, as a model's layers do."""
    calls = {name: list(steps) for name, steps in contenders.items()}
    runs = {name: lambda steps=steps: [step() for step in steps] for name, steps in calls.items()}
    graphs = {name: captured(run) if like.is_cuda else run for name, run in runs.items()}
    times = race_on(like, graphs, rounds=3, calls=4)
    return {name: time / len(calls[name]) for name, time in times.items()}


def print_times(title: str, times: Mapping[int, Mapping[str, float]]) -> None:
    def cell(column: Mapping[str, float], name: str) -> str:
        return f"{column[name] * 1e6:.1f} ({column['dense'] / column[name]:.2f}x)"

    names = next(iter(times.values()))
    print_table([title, *times], [(name, *(cell(column, name) for column in times.values())) for name in names])


def dense_weights(like: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """A small layer would stay in the L2 cache, as it never does in a model, so calls take turns with many."""
    count = max(2, like.numel() // torch.Size(shape).numel()) if like.is_cuda else 1
    return [like.new_empty(shape).normal_() for _ in range(count)]


def linears(like: Tensor, shape: Sequence[int], batches: Sequence[int]) -> list[Target]:
    dense, title = dense_weights(like, shape), f"{shape[0]} x {shape[1]}"
    packed = {name: [ops.cast(weight, format) for weight in dense] for name, format in FORMATS.items()}
    times = {}
    for rows in batches:
        x = like.new_empty(rows, shape[1]).normal_()
        contenders = {"dense": [functools.partial(F.linear, x, weight) for weight in dense]}
        for name, weights in packed.items():
            contenders[name] = [functools.partial(ops.linear, x, weight) for weight in weights]
        times[rows] = race_in_graphs(like, contenders)
    print_times(f"{title} linear, us for rows", times)
    ratios = {
        (name, rows): times[rows]["dense"] / times[rows][name] for name in ("MXFP4", "NVFP4") for rows in SPEEDUPS
    }
    return [
        (f"{title}, {name}, {rows} rows: {SPEEDUPS[rows]} times dense", ratio, ratio >= SPEEDUPS[rows])
        for (name, rows), ratio in ratios.items()
    ]


def experts(like: Tensor, title: str, count: int, chosen: int, shape: Sequence[int]) -> None:
    """Calls take turns with several routings, which keeps the experts out of the L2 cache."""
    dense, times = like.new_empty(count, *shape).normal_(), {}
    stacks = {"dense": dense, **{name: MXTensor.from_hp(dense, name.lower()) for name in ("MXFP4", "NVFP4")}}

    def in_turn(x: Tensor, stack: Tensor, routes: Sequence[Tensor]) -> Callable[[], Tensor]:
        turns = itertools.cycle(routes)
        return lambda: F.grouped_mm(x, stack, offs=next(turns))

    for tokens in (1, 16, 256, 1024) if like.is_cuda else (1, 16):
        routings = torch.rand(10, tokens, count, device=like.device).topk(chosen).indices
        ends = [routes.flatten().bincount(minlength=count).cumsum(0).int() for routes in routings]
        x = like.new_empty(tokens * chosen, shape[1]).normal_()
        times[tokens] = race_on(like, {name: in_turn(x, stack.mT, ends) for name, stack in stacks.items()})
    print_times(f"{title}'s experts, us for tokens", times)


def llamas(like: Tensor, width: int, batch: int) -> dict[str, Llama]:
    # While the last copy is packed, each layer takes 1.2 GB, and the embeddings and heads 8 in all.
    layers = min(32, max(1, (torch.cuda.mem_get_info()[1] // 2**30 - 11) * 3 // 4)) if like.is_cuda else 1
    with like.device:
        models = {"dense": Llama(width, layers, batch, like.dtype)}
    for name, config in (("MXFP4", MXConfig()), ("NVFP4", MXConfig(round_scales_to_power_of_2=False))):
        models[name] = copy.deepcopy(models["dense"])
        quantize_(models[name], config, lambda _, fqn: fqn.startswith("layers."))
    models["MXFP4, with the head"] = copy.deepcopy(models["MXFP4"])
    quantize_(models["MXFP4, with the head"], MXConfig(), lambda _, fqn: fqn == "lm_head")
    return models


def decoding(like: Tensor, width: int) -> list[Target]:
    """Wall-clock time, since Python's share is a part of what a user waits for."""
    batches = (1, 16)
    models = llamas(like, width, max(batches))

    def finished(step: Callable[[], object]) -> Callable[[], object]:
        return (lambda: (step(), torch.cuda.synchronize())) if like.is_cuda else step

    def measure(way: str, batch: int) -> None:
        ids = torch.zeros(batch, dtype=torch.long, device=like.device)
        steps = {name: functools.partial(model, ids) for name, model in models.items()}
        runs = {name: finished(step if way == "eager" else captured(step)) for name, step in steps.items()}
        rates[way, batch] = {name: batch / time for name, time in race(runs, rounds=5).items()}

    rates: dict[tuple[str, int], dict[str, float]] = {}
    for way, batch in itertools.product(("eager", "CUDA graph") if like.is_cuda else ("eager",), batches):
        measure(way, batch)
    print_table(
        [
            f"Llama, {len(models['dense'].layers)} layers of width {width}, tokens/s",
            *(f"{way}, batch {batch}" for way, batch in rates),
        ],
        [(name, *(column[name] for column in rates.values())) for name in models],
    )
    return [
        (f"{name}, {way}, batch {batch}: decodes twice as fast as dense", ratio := rate / column["dense"], ratio >= 2)
        for (way, batch), column in rates.items()
        for name, rate in column.items()
        if way != "eager" and name != "dense"
    ]


def sweep(like: Tensor, shape: Sequence[int], rows: int, kernels: GpuKernels) -> list[object]:
    """The time of the library's own tiling for an MXFP4 product, and of the fastest of all tilings."""
    weights = [ops.cast(weight, Format()) for weight in dense_weights(like, shape)]
    x, out = like.new_empty(rows, shape[1]).normal_(), like.new_empty(rows, shape[0])

    def multiply(weight: Packed, tiling: tuple[int, ...]) -> bool:
        call = product_record(weight)
        call.tiling = abi.Tiling(*tiling)
        return kernels.multiply(call, x, None, out, rows, DENSE_DTYPES.index(x.dtype))

    def is_plausible(outputs: int, slice_bits: int, _stages: int, splits: int) -> bool:
        return 64 <= outputs << slice_bits <= 256 and 48 <= shape[0] // outputs * splits <= 300

    tilings = [(), *itertools.product((16, 32, 64, 112, 128), (1, 2, 3), (2, 3, 4), (1, 2, 4))]
    contenders = {
        str(tiling): [functools.partial(multiply, weight, tiling) for weight in weights]
        for tiling in tilings
        if (not tiling or is_plausible(*tiling)) and multiply(weights[0], tiling)
    }
    times = race_in_graphs(like, contenders)
    best = min(times, key=times.__getitem__)
    return [f"{shape[0]} x {shape[1]}", rows, times["()"] * 1e6, times[best] * 1e6, best]


def profile(like: Tensor, width: int) -> None:
    """Where one step of decoding spends its time."""
    step = functools.partial(llamas(like, width, 1)["MXFP4"], torch.zeros(1, dtype=torch.long, device=like.device))
    run = captured(step) if like.is_cuda else step
    with torch.profiler.profile() as profiler:
        run()
        if like.is_cuda:
            torch.cuda.synchronize()
    column = "self_device_time_total" if like.is_cuda else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, column))[:12]
    print_table(["kernel", "calls", "us"], [(e.key[:90], e.count, float(getattr(e, column))) for e in events])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="compare the library's launch parameters with all others")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a step of decoding by their time")
    args, like = set_up(parser)
    x, kernels = like.new_empty(args.size, args.size), backends.select(like)
    shapes, (width,) = [list(x.shape), *(scaled(args.size, *shape) for shape in LAYERS)], scaled(args.size, 4096)
    if args.sweep and not isinstance(kernels, GpuKernels):
        print("Only the CUDA kernels have tilings to sweep.")
    elif args.sweep:
        rows = (sweep(x, shape, rows, kernels) for shape in shapes for rows in SPEEDUPS)
        print_table(["MXFP4 linear", "rows", "us", "best us", "its outputs, slice bits, stages and splits"], rows)
    elif args.profile:
        profile(x, width)
    else:
        targets = [target for shape in shapes for target in linears(x, shape, (1, 8, 16, 32, 64, 128, 256))]
        for title, (count, chosen, *shape) in EXPERTS.items():
            experts(x, title, count, chosen, scaled(args.size, *shape))
        targets += decoding(x, width)
        print_table(["target", "measured", "met"], [(text, got, "yes" if met else "NO") for text, got, met in targets])


if __name__ == "__main__":
    main()
