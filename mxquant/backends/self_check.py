"""Small casts, dequantizes and products on a GPU, compared with the reference on the CPU."""

import torch
from torch import Tensor

from mxquant import reference
from mxquant.backends import abi
from mxquant.backends.gpu import GpuKernels, product_record
from mxquant.formats import DENSE_DTYPES, SHARED_SCALES, Format, Packed

# The cases, as (format, dtype, stochastic, row length). They launch every block kernel, and so run all the inline PTX,
# which the tests' host build cannot.
CASES = (
    (Format(), torch.bfloat16, False, 1088),
    (Format(scale_rounding="rceil"), torch.bfloat16, True, 96),
    (Format("fp6_e3m2", 64, hadamard=True), torch.float16, True, 100),
    (Format("fp8_e4m3", 32, "row", "nearest"), torch.float32, False, 96),
    (Format("fp4_e2m1", 16, "e4m3", "nearest"), torch.float32, False, 96),
    (Format("fp4_e2m1", 16, "e4m3", "nearest"), torch.float16, False, 96),
    (Format("fp8_e5m2", 64), torch.float16, False, 320),
    (Format("fp6_e2m3", scale_rounding="rceil"), torch.bfloat16, True, 128),
    (Format("int8", hadamard=True), torch.bfloat16, False, 96),
    (Format(scale_rounding="rceil", hadamard=True), torch.float16, True, 96),
    (Format("fp8_e4m3", 16, "e4m3", "ceil"), torch.bfloat16, True, 96),
    (Format(hadamard=True), torch.bfloat16, False, 96),
    (Format("fp8_e4m3", hadamard=True), torch.bfloat16, True, 96),
    (Format("fp4_e2m1", 16, "e4m3", "ceil"), torch.bfloat16, True, 96),
    (Format("int8", 16, "e4m3", "nearest"), torch.bfloat16, False, 96),
    (Format("fp8_e4m3", 32, "tensor", "nearest"), torch.bfloat16, False, 96),
)

# The weight is 3 matrices of 13 rows, and then 2 rows of extreme values that products leave out.
_GROUPS, _OUTPUTS = 3, 13
_ROWS = _GROUPS * _OUTPUTS + 2
_CPU = torch.device("cpu")


def first_fault(kernels: GpuKernels, device: torch.device) -> str | None:
    """The first wrong result, if there is one. This waits for the device, but uses no global generator."""
    for format, dtype, stochastic, length in CASES:
        if op := _wrong_op(kernels, device, format, dtype, stochastic, length):
            return f"{op} is wrong for {format.spec}, {dtype}"
    return None


def float8_fault(kernels: GpuKernels, device: torch.device) -> str | None:
    """What is wrong with the product of float8 activations and weights, which is torch's, if anything."""
    format, sizes = Format("fp8_e4m3", 32, "row", "nearest"), torch.arange(1, _ROWS + 1, device=_CPU).unsqueeze(1)
    x, weight = (_normal(96, 0) * sizes).bfloat16(), _normal(96, 1)[:32] / sizes[:32]
    bias, values = _normal(32, 2)[0].bfloat16(), []
    for operand in x, weight:
        packed = _reference_cast(operand, format)
        values.append(torch.empty_like(operand, dtype=torch.float32))
        reference.dequantize(packed, values[-1])
    out = torch.zeros(_ROWS, 32, dtype=x.dtype, device=device)
    fused = kernels.linear(x.to(device), packed.map_rows(lambda part: part.to(device)), bias.to(device), format, out)
    return None if fused and _near(out, values[0].double() @ values[1].double().T + bias) else "the FP8 matmul is wrong"


def _reference_cast(x: Tensor, format: Format, stochastic: bool = False, seed: Tensor | None = None) -> Packed:
    packed = Packed.empty(x.shape, format, _CPU)
    if format.row_scaled:
        packed.scale.copy_(reference.row_scales(x, format))
    reference.cast(x, packed, stochastic, seed)
    return packed


def _normal(length: int, seed: int) -> Tensor:
    generator = torch.Generator(_CPU).manual_seed(seed)
    return torch.randn(_ROWS, length, generator=generator, dtype=torch.float32, device=_CPU)


def _hard_input(format: Format, dtype: torch.dtype, length: int) -> Tensor:
    x = _normal(length, 0)
    x[0, -32:] *= 10  # A late, large scale makes the tensor-core product rescale its sums.
    x[-1, 3], x[-1, 40], x[-1, 70] = torch.nan, -torch.inf, torch.finfo(dtype).max
    if x.new_tensor(2.0**-126) / 2 > 0:  # Under set_flush_denormal, the reference would flush subnormals.
        x[-2] *= torch.finfo(dtype).tiny
    if format.scale_type in SHARED_SCALES:
        x[-1, 70] = 0  # This value would set the tensor scale, and round all other blocks to zero.
    return x.to(dtype)


def _same(actual: Tensor | None, wanted: Tensor | None) -> bool:
    return actual is None or wanted is None or torch.allclose(actual.cpu(), wanted, 0, 0, equal_nan=True)


def _near(actual: Tensor, wanted: Tensor) -> bool:
    return bool((actual.cpu() - wanted).norm() < 0.01 * wanted.norm())


def _wrong_op(
    kernels: GpuKernels, device: torch.device, format: Format, dtype: torch.dtype, stochastic: bool, length: int
) -> str | None:
    """Casts along columns have kernels of their own, for arrays whose width is a multiple of 8."""
    rows, seed = _hard_input(format, dtype, length), torch.tensor(0x0123456789ABCDEF, device=_CPU)
    for x in rows[_ROWS % 8 :].T.contiguous().T, rows:
        expected, packed = _reference_cast(x, format, stochastic, seed), Packed.empty(x.shape, format, device)
        if not (format.row_scaled and kernels.cast_rows(x.to(device), packed)):
            if format.row_scaled:
                packed.scale.copy_(expected.scale)
            kernels.cast(x.to(device), packed, stochastic, seed.to(device))
        if not all(map(_same, packed[:3], expected[:3])):
            return "cast"

        dense, expected_dense = torch.empty_like(x, device=device), torch.empty_like(x)
        reference.dequantize(expected, expected_dense)
        kernels.dequantize(packed, dense)
        if not _same(dense, expected_dense):
            return "dequantize"
    return _wrong_product(kernels, packed.rows(slice(-2)), expected_dense[:-2])


def _wrong_product(kernels: GpuKernels, weight: Packed, values: Tensor) -> str | None:
    """Tries few rows and many. A product that the kernels leave to torch is not checked."""
    x = _normal(weight.length, 1).to(values.dtype)
    wanted, x = x.double() @ values.double().T, x.to(weight.qdata.device)

    stack = weight.map_rows(lambda part: part.unflatten(0, (_GROUPS, _OUTPUTS)))
    for rows, stack_rows in ((7, 15), (_ROWS, _ROWS)):
        out = x.new_zeros((rows, len(values)))
        if kernels.linear(x[:rows], weight, None, None, out) and not _near(out, wanted[:rows]):
            return "linear"
        out, ends = x.new_zeros((stack_rows, _OUTPUTS)), x.new_tensor([2, 2, stack_rows], dtype=torch.int32)
        by_group = torch.cat([wanted[:2, :_OUTPUTS], wanted[2:stack_rows, -_OUTPUTS:]])
        if kernels.stack_linear(x[:stack_rows], stack, ends, out) and not _near(out, by_group):
            return "the experts' product"
    # These tiles and splits are otherwise used only for large weights.
    call = product_record(weight)
    call.tiling = abi.Tiling(outputs=48, slice_bits=0, stages=2, splits=2)
    for rows in (7, 13):
        out = x.new_zeros((rows, len(values)))
        if kernels.multiply(call, x, None, out, rows, DENSE_DTYPES.index(x.dtype)) and not _near(out, wanted[:rows]):
            return "linear"
    return None
