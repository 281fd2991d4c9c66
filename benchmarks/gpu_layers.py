"""Whole layers on a GPU: Python's time for a call, thousands of rows beside dense weights, and float8 beside torchao.

It is a step of on_gpu.py.
"""

import argparse
import copy
import functools
import logging
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from _gpu import FULL_SIZE, LAYERS, race_on, scaled, set_up
from _timing import print_table
from torch import Tensor, nn

from mxquant import Float8Config, MXConfig, MXTensor, backends, ops, quantize_

CONFIGS = {
    "MXFP4": MXConfig(),
    "NVFP4": MXConfig(round_scales_to_power_of_2=False),
    "MXFP4, Hadamard": MXConfig(hadamard=True),
    "MXFP6": MXConfig(elem_dtype="fp6_e2m3"),
    "MXFP8": MXConfig(elem_dtype="fp8_e4m3"),
    "MXINT8": MXConfig(elem_dtype="int8"),
    "Float8": Float8Config(),
}
Shapes = list[list[int]]


def dense_layer(like: Tensor, outputs: int, inputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False, device=like.device, dtype=like.dtype)


def packed(layer: nn.Module, config: object, quantize: Callable[..., object] = quantize_) -> nn.Module:
    quantize(layer := copy.deepcopy(layer), config)
    return layer


def host_time(run: Callable[[], object], calls: int = 200) -> float:
    """Microseconds a call, at best. So few calls fit the GPU's queue, so that none of them waits."""
    times = []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return min(times)


def host_times(like: Tensor) -> Iterator[list[object]]:
    dense, x = dense_layer(like, 4096, 4096), like.new_ones(1, 4096)
    layer = packed(dense, MXConfig())

    def row(title: str, module: nn.Module) -> list[object]:
        calls = functools.partial(F.linear, x, module.weight), functools.partial(module, x)
        return [title, *map(host_time, calls)]

    yield row("dense", dense)
    yield row("MXFP4", layer)
    # The call still crosses into C with its arguments, to a function that does nothing.
    library = backends.select(x).library
    nothing = library["mxq_abi_version"]
    nothing.argtypes, nothing.restype = library.mxq_multiply.argtypes, None
    with mock.patch.object(library, "mxq_multiply", nothing):
        yield row("MXFP4 without the launch", layer)


def many_rows(like: Tensor, shapes: Shapes, rows: int) -> Iterator[list[object]]:
    for outputs, inputs in shapes:
        dense, x = dense_layer(like, outputs, inputs), like.new_empty(rows, inputs).normal_()
        layers = {"dense": dense, **{name: packed(dense, config) for name, config in CONFIGS.items()}}
        times = race_on(like, {name: functools.partial(layer, x) for name, layer in layers.items()})
        grad, weight = dense(x), layers["MXFP4"].weight.packed
        back = race_on(
            like,
            {
                "dense": functools.partial(torch.mm, grad, dense.weight),
                "MXFP4": functools.partial(ops.matmul, grad, weight),
            },
        )
        speeds = [f"{times['dense'] / times[name]:.2f}" for name in CONFIGS]
        yield [f"{outputs} x {inputs}", times["dense"] * 1e6, *speeds, f"{back['dense'] / back['MXFP4']:.2f}"]


def experts(like: Tensor, count: int, outputs: int, inputs: int) -> Iterator[list[object]]:
    dense = like.new_empty(count, outputs, inputs).normal_()
    stacks = {"dense": dense.mT, "MXFP4": MXTensor.from_hp(dense).mT}
    for rows in (128, 256, 512, 2048):
        x, ends = like.new_empty(count * rows, inputs).normal_(), torch.arange(1, count + 1, device=like.device) * rows
        runs = {name: functools.partial(F.grouped_mm, x, stack, offs=ends.int()) for name, stack in stacks.items()}
        times = race_on(like, runs)
        yield [f"{count} of {outputs} x {inputs}", rows, times["dense"] * 1e6, f"{times['dense'] / times['MXFP4']:.2f}"]


def float8(like: Tensor, shapes: Shapes, compiled: bool) -> Iterator[list[object]]:
    from torchao import quantization as ao

    theirs = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    for outputs, inputs in shapes:
        dense = dense_layer(like, outputs, inputs)
        layers = {"dense": dense, "mxquant": packed(dense, Float8Config(quantize_activations=True))}
        layers["torchao"] = packed(dense, theirs, ao.quantize_)
        if compiled:
            torch.compiler.reset()
            layers["compiled"] = torch.compile(layers["torchao"], dynamic=False)
        for rows in (1, 2048):
            x = like.new_empty(rows, inputs).normal_()
            times = race_on(like, {name: functools.partial(layer, x) for name, layer in layers.items()})
            yield [f"{outputs} x {inputs}", rows, *(seconds * 1e6 for seconds in times.values())]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torchao's float8 under torch.compile")
    args, like = set_up(parser)
    logging.disable(logging.WARNING)
    shapes = [scaled(args.size, *shape) for shape in ((FULL_SIZE, FULL_SIZE), *LAYERS)]
    if like.is_cuda:
        print_table(["host microseconds, 4096 x 4096", "F.linear", "module"], host_times(like))
    header = ["speed over dense at 2048 rows", "dense, us", *CONFIGS, "MXFP4 backward"]
    print_table(header, many_rows(like, shapes, 2048))
    header = ["experts", "rows for each", "dense, us", "MXFP4's speed over dense"]
    print_table(header, experts(like.bfloat16(), 32, *scaled(args.size, 5760, 2880)))
    if like.is_cuda and torch.cuda.get_device_capability() >= (8, 9):
        header = ["float8 activations, us", "rows", "dense", "mxquant", "torchao", *["torchao compiled"] * args.compile]
        print_table(header, float8(like, shapes, args.compile))


if __name__ == "__main__":
    main()
