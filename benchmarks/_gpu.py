"""What the GPU benchmarks share: their options, their shapes and their timer."""

import argparse
import statistics
from collections.abc import Callable, Mapping

import torch
from _timing import race
from torch import Tensor

from mxquant import backends

Contenders = Mapping[str, Callable[[], object]]

# The outputs and inputs of the layers of Llama 3 8B.
LAYERS = ((4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336))
# The size of the square matrix for which the targets hold. At another, all other shapes shrink or grow with it.
FULL_SIZE = 16384


def set_up(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Tensor]:
    """Parse the arguments, select the device, and return an empty tensor on it in its fastest 16-bit dtype."""
    parser.add_argument("--size", type=int, default=FULL_SIZE, help="of the largest matrix; the others shrink with it")
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu only tries this script out")
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    dtype = torch.float16 if on_gpu and torch.cuda.get_device_capability(args.device) < (8, 0) else torch.bfloat16
    like = torch.empty(0, dtype=dtype, device=args.device)
    if backends.select(like) is backends.REFERENCE:
        parser.error("the kernels are not in use; `mxquant doctor` says why")
    if on_gpu:
        torch.cuda.set_device(like.device)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'No GPU'}, torch {torch.__version__}, {dtype}")
    return args, like


def scaled(size: int, *lengths: int) -> list[int]:
    """Lengths that are given for `FULL_SIZE`, at `--size`."""
    return [max(1, length * size // FULL_SIZE // 64) * 64 for length in lengths]


def race_on(like: Tensor, contenders: Contenders, rounds: int = 5, calls: int = 10) -> dict[str, float]:
    """Median seconds of device time a call. The calls queue up behind a spin, which keeps Python's time out."""
    if not like.is_cuda:
        return race(contenders, rounds=1, seconds=0)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(10_000_000)
            start.record()
            for _ in range(calls):
                run()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) / 1e3 / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
