"""Cast and dequantize beside copies, torchao and FBGEMM: python benchmarks/cast.py"""

import functools
from collections.abc import Callable

import torch
from _timing import machine, milliseconds, print_table, race
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32
from torchao.prototype.mx_formats.mx_tensor import MXTensor as TorchaoMXTensor

from mxquant import MXTensor

VARIANTS = {
    "MXFP4": {},
    "MXFP4, stochastic": {"stochastic_casting": True},
    "MXFP4, axis=0": {"axis": 0},
    "MXFP4, searched scales": {"scale_rounding": "search"},
    "NVFP4": {"elem_dtype": "nvfp4"},
    "NVFP4, searched scales": {"elem_dtype": "nvfp4", "scale_rounding": "search"},
    **{name.upper(): {"elem_dtype": name} for name in ("mxfp6", "mxfp8", "mxint8")},
}
CAST, NEW, REUSED = COLUMNS = "Cast", "`dequantize()`", "`dequantize(out=)`"

Contenders = dict[tuple[str, str], Callable[[], object]]  # by row and column


def ours(x: torch.Tensor) -> Contenders:
    used = x.clone()
    contenders: Contenders = {("A plain copy", NEW): x.clone, ("A plain copy", REUSED): lambda: used.copy_(x)}
    for name, options in VARIANTS.items():
        contenders[name, CAST] = cast = functools.partial(MXTensor.from_hp, x, **options)
        contenders[name, NEW] = dequantize = cast().dequantize
        contenders[name, REUSED] = functools.partial(dequantize, out=used)
    return contenders


def peers(x: torch.Tensor) -> Contenders:
    """torchao runs eagerly, since Inductor's CPU backend cannot compile its cast to e8m0 scales."""
    cast = functools.partial(TorchaoMXTensor.to_mx, x, torch.float4_e2m1fn_x2)
    contenders = {
        ("torchao's MXFP4", CAST): cast,
        ("torchao's MXFP4", NEW): functools.partial(cast().dequantize, x.dtype),
    }
    if x.dtype == torch.float32:
        contenders["FBGEMM's MX4, float32 only", CAST] = functools.partial(fp32_to_mx4, x)
        contenders["FBGEMM's MX4, float32 only", NEW] = functools.partial(mx4_to_fp32, fp32_to_mx4(x))
    return contenders


def main(rows: int = 8192) -> None:
    inputs = [torch.randn(rows, 4096).to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    results = [race(ours(x), 15) for x in inputs]
    for x, times in zip(inputs, results, strict=True):
        times |= race(peers(x), 1)  # They take seconds, so they get one round.
    table = (
        [name, *(milliseconds(*(times[name, op] for times in results if (name, op) in times)) for op in COLUMNS)]
        for name in dict.fromkeys(name for name, _ in results[0])
    )
    print_table(["Milliseconds for float32/bfloat16", *COLUMNS], table, "cast")


if __name__ == "__main__":
    print(machine())
    main()
