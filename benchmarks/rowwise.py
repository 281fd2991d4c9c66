"""Row-wise INT8 and FP8 beside `clone()` and FBGEMM's CPU ops: python benchmarks/rowwise.py"""

import functools

import fbgemm_gpu  # noqa: F401 (registers its ops)
import torch
from _timing import machine, milliseconds, print_table, race

from mxquant import wire

# FBGEMM has no row-wise FP8 on a CPU.
CODECS = {
    "`clone()`": (torch.clone, torch.clone),
    "INT8": (wire.float_to_int8_rowwise, wire.int8_rowwise_to_float),
    "FBGEMM's INT8": (
        torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized,
        torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat,
    ),
    "FP8": (wire.float_to_fp8_rowwise, wire.fp8_rowwise_to_float),
}


def measure(x: torch.Tensor) -> list[str]:
    runs = {}
    for name, (encode, decode) in CODECS.items():
        runs[name, "encode"], runs[name, "decode"] = functools.partial(encode, x), functools.partial(decode, encode(x))
    times = race(runs)
    return [milliseconds(times[name, "encode"], times[name, "decode"]) for name in CODECS]


if __name__ == "__main__":
    print(machine())
    values = torch.randn(8192 * 4096)
    columns = {f"Rows of {length}": measure(values.view(-1, length)) for length in (32, 4096)}
    print_table(["Milliseconds to encode/decode", *columns], zip(CODECS, *columns.values(), strict=True), "rowwise")
