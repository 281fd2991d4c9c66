"""The CUDA casts beside a device copy, and with --torchao beside torchao's. It is a step of on_gpu.py."""

import argparse
import functools
import logging
from collections.abc import Iterator

import torch
from _gpu import race_on, set_up
from _timing import print_table
from torch import Tensor

from mxquant import comm, ops
from mxquant.formats import NAMED_FORMATS, Format

# Each case's format, dtype and axis.
CASES = {
    **{name.upper(): (format, torch.bfloat16, -1) for name, format in NAMED_FORMATS.items()},
    "MXFP4, Hadamard": (Format(hadamard=True), torch.bfloat16, -1),
    "MXFP4, blocks of 128": (Format(block_size=128), torch.bfloat16, -1),
    "Float8, row scales": (Format("fp8_e4m3", 32, "row", "nearest"), torch.bfloat16, -1),
    "MXFP4, float16": (Format(), torch.float16, -1),
    "MXFP4, float32": (Format(), torch.float32, -1),
    **{
        f"{name.upper()}, along columns": (NAMED_FORMATS[name], torch.bfloat16, 0)
        for name in ("mxfp4", "mxfp8", "nvfp4")
    },
}


def casts(x: Tensor, format: Format, axis: int) -> list[str]:
    """Bandwidth counts the bytes read and written. NVFP4's cast reads its input twice."""
    packed, twin = ops.cast(x.movedim(axis, -1), format), torch.empty_like(x)
    contenders = {
        "copy": lambda: twin.copy_(x),
        "cast": lambda: ops.cast(x.movedim(axis, -1), format),
        "stochastic": lambda: ops.cast(x.movedim(axis, -1), format, True),
        "dequantize": lambda: ops.dequantize(packed, x.dtype, axis),
    }
    if format.row_scaled:  # `Float8Config` has no stochastic rounding.
        del contenders["stochastic"]
    times = race_on(x, contenders)

    def with_share(op: str, passes: int) -> str:
        moved = passes * x.nbytes + packed.qdata.nbytes + packed.scale.nbytes
        return f"{times[op] * 1e6:.0f} ({moved / times[op] / (2 * x.nbytes / times['copy']):.0%})"

    noisy = times.get("stochastic")
    return [
        f"{times['copy'] * 1e6:.0f}",
        with_share("cast", 2 if format.scale_type == "e4m3" else 1),
        f"{noisy * 1e6:.0f} ({noisy / times['cast']:.2f}x)" if noisy else "",
        with_share("dequantize", 1),
    ]


def codecs(x: Tensor) -> Iterator[list[object]]:
    copy = functools.partial(torch.empty_like(x).copy_, x)
    for codec in (comm.MXCodec(), comm.Int8Codec(), comm.Fp8Codec()):
        encode, decode = functools.partial(codec.encode, x), functools.partial(codec.decode, codec.encode(x))
        times = race_on(x, {"copy": copy, "encode": encode, "decode": decode})
        yield [type(codec).__name__, *(time * 1e6 for time in times.values())]


def torchao(x: Tensor) -> Iterator[list[object]]:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    logging.disable(logging.CRITICAL)
    fp4 = torch.float4_e2m1fn_x2
    scale, qdata = to_mx(x, fp4, 32)
    for way, wrap in (("eager", lambda function: function), ("compiled", torch.compile)):
        cast = functools.partial(wrap(to_mx), x, fp4, 32)
        dequantize = functools.partial(wrap(to_dtype), qdata, scale, fp4, 32, x.dtype)
        yield [way, *(time * 1e6 for time in race_on(x, {"cast": cast, "dequantize": dequantize}).values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torchao", action="store_true", help="also time torchao, whose compiling takes a while")
    args, _ = set_up(parser)
    x = torch.randn(args.size, args.size, device=args.device)
    print_table(
        ["microseconds", "copy", "cast (of a copy's bandwidth)", "stochastic (of nearest's time)", "dequantize"],
        ([name, *casts(x.to(dtype), format, axis)] for name, (format, dtype, axis) in CASES.items()),
    )
    print_table(["codec, float32, microseconds", "copy", "encode", "decode"], codecs(x))
    if args.torchao:
        print_table(["torchao's MXFP4, microseconds", "cast", "dequantize"], torchao(x.bfloat16()))


if __name__ == "__main__":
    main()
