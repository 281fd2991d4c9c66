"""`fake_quantize` with custom formats, beside `clone()`, gfloat and torchao: python benchmarks/fake_quantize.py"""

import functools

import gfloat
import numpy as np
import torch
from _timing import machine, print_table, race
from gfloat.formats import format_info_ocp_e2m1
from torchao.prototype.mx_formats.mx_tensor import MXTensor as TorchaoMXTensor

from mxquant import CustomFormat, fake_quantize

MXFP4 = CustomFormat("e2m1")
CASES = {
    "e2m1, blocks of 32": (MXFP4, -1),
    "e2m1, blocks of 32, axis=0": (MXFP4, 0),
    "int4, blocks of 8": (CustomFormat("int4", 8), -1),
    "int8, whole rows, float32 scales": (CustomFormat("int8", None, "float32"), -1),
    "e2m1, 16 x 16 tiles, e4m3 scales": (CustomFormat("e2m1", (16, 16), "e4m3"), -1),
    "e2m1, blocks of 32, stochastic": (CustomFormat("e2m1", rounding="stochastic"), -1),
    "e2m1, blocks of 16, searched e4m3 scales": (CustomFormat("e2m1", 16, "e4m3", "search"), -1),
}


def with_gfloat(x: torch.Tensor) -> torch.Tensor:
    """MXFP4 by gfloat's array function. Its own `quantize_block` loops over values in Python, which is far slower."""
    blocks = x.float().numpy().reshape(-1, 32)
    exponents = np.frexp(np.abs(blocks).max(1, keepdims=True))[1] - 1 - format_info_ocp_e2m1.emax
    rounded = gfloat.round_ndarray(format_info_ocp_e2m1, np.ldexp(blocks, -exponents), sat=True)
    return torch.from_numpy(np.ldexp(rounded, exponents)).view(x.shape).to(x.dtype)


def with_torchao(x: torch.Tensor) -> torch.Tensor:
    return TorchaoMXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(x.dtype)


PEERS = {"torchao, e2m1, blocks of 32": with_torchao, "gfloat, e2m1, blocks of 32": with_gfloat}


def measure(x: torch.Tensor) -> dict[str, float]:
    for name, peer in PEERS.items():
        assert torch.equal(peer(x[:64]), fake_quantize(x[:64], MXFP4)), f"{name} gives other values"
    ours = {name: functools.partial(fake_quantize, x, format, axis=axis) for name, (format, axis) in CASES.items()}
    copies = {"`clone()`": x.clone, "`copy_` into used memory": functools.partial(x.clone().copy_, x)}
    return race(copies | ours)


def main(size: int = 4096) -> None:
    inputs = [torch.randn(size, size, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    results = [measure(x) for x in inputs]
    # The peers come last: the memory that they free stays with malloc, and would spare later calls their page faults.
    for x, times in zip(inputs, results, strict=True):
        times |= race({name: functools.partial(peer, x) for name, peer in PEERS.items()}, 1)
    rows = ([name, *(1e3 * times[name] for times in results)] for name in results[0])
    print_table(["Milliseconds", "float32", "bfloat16"], rows, "fake_quantize")


if __name__ == "__main__":
    print(machine())
    main()
