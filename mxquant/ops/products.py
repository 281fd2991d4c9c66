"""The matrix product ops, and plain functions that call them. What no kernel fuses runs over dequantized tiles."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mxquant import backends
from mxquant.backends.gpu import GpuKernels
from mxquant.formats import Format, Packed, check_dense, parse_format
from mxquant.ops.casts import cast, dequantize, unrotated
from mxquant.ops.registry import PACKED, check_operand, define

# The most weights that an unfused matmul expands at once. Torch's bfloat16 matmul and GPUs need larger tiles: on a
# GPU, every layer of an 8B Llama is one tile.
_CPU_TILE, _CPU_BFLOAT16_TILE, _DEVICE_TILE = 1 << 20, 1 << 22, 1 << 26

# What torch's bfloat16 matmul runs on. ATEN_CPU_CAPABILITY can keep torch from using what the processor has.
_CAPABILITIES = torch.cpu.get_capabilities() if torch.backends.cpu.get_cpu_capability() == "AVX512" else {}
HAS_AMX = bool(_CAPABILITIES.get("amx_bf16"))
HAS_BFLOAT16_DOT = HAS_AMX or bool(_CAPABILITIES.get("avx512_bf16"))


def linear(x: Tensor, weight: Packed, bias: Tensor | None = None, activations: Format | None = None) -> Tensor:
    """`x @ weight.T + bias` for a 2-D weight, in x's dtype. With `activations`, x is first rounded to that format."""
    return torch.ops.mxquant.linear.default(x, *weight.fields, bias, activations and activations.spec)


def matmul(x: Tensor, weight: Packed) -> Tensor:
    """`x @ weight` for a 2-D weight, in x's dtype: the product that sums across blocks, as linear's backward does."""
    return torch.ops.mxquant.matmul.default(x, *weight.fields)


def _product_output(x: Tensor, weight: Packed, transposed: bool, bias: Tensor | None = None) -> Tensor:
    check_dense("the input", x)
    qdata, shape = weight.qdata, x.shape
    if qdata.dim() != 2:
        raise ValueError(f"the weight must have 2 dimensions, not shape {weight.shape}")
    inputs, outputs = (weight.length, qdata.shape[0]) if transposed else (qdata.shape[0], weight.length)
    *leading, width = shape or (None,)
    if width != inputs:
        raise ValueError(f"the input has shape {tuple(shape)}, but the weight takes {inputs} features")
    if x.device != qdata.device:
        raise ValueError(f"the input is on {x.device}, but the weight is on {qdata.device}")
    check_operand("bias", bias, x.dtype, (outputs,), x)
    return x.new_empty(*leading, outputs)  # parsed faster than a tuple


def _gpu_tile_rows(length: int) -> int:
    """How many rows of `length` values a GPU expands at once.

    It is a power of two, at least 128. cuBLAS needs aligned rows for its fast kernels, and other multiples of 128 leave
    more of its last wave of thread blocks idle.
    """
    return 1 << max(128, _DEVICE_TILE // max(1, length)).bit_length() - 1


def _dense_tiles(weight: Packed, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Runs of the weight's rows, and their values. Each run overwrites the one before."""
    rows, backend = weight.shape[0], backends.select(weight.qdata)
    if weight.qdata.is_cpu and not isinstance(backend, GpuKernels):
        step = max(1, (_CPU_BFLOAT16_TILE if dtype == torch.bfloat16 else _CPU_TILE) // max(1, weight.length))
    else:
        step = _gpu_tile_rows(weight.length)
    buffer = weight.qdata.new_empty((min(rows, step), weight.length), dtype=dtype)
    for start in range(0, rows, step):
        run = slice(start, start + step)
        part, tile = (weight, buffer) if rows <= step else (weight.rows(run), buffer[: rows - start])
        backend.dequantize(part, tile)
        yield run, tile


def rows_for_torch_matmul(format: Format, activations: Format | None) -> float:
    """The fewest bfloat16 rows for which torch's matmul over dequantized tiles beats the CPU kernels; or infinity."""
    # An element times an e4m3 scale needs four more bits than the element, and bfloat16 has eight.
    nvfp = format.scale_type == "e4m3" and format.element.mbits <= 3 and not (format.hadamard or format.rowwise)
    if not HAS_BFLOAT16_DOT or activations is not None or not (nvfp or _is_exact_in_bfloat16(format)):
        return math.inf
    # The kernels multiply elements with up to two exponent bits as integers, which is twice as fast as float32.
    return 64 if HAS_AMX or format.element.ebits > 2 else 256


def _split_tensor_scale(weight: Packed) -> tuple[Packed, float]:
    """The weight under a tensor scale that is a power of two, and the factor from 1/2 to 1 that this leaves out."""
    if weight.tensor_scale is None:
        return weight, 1.0
    factor, exponent = torch.frexp(1 / weight.tensor_scale if weight.format.reciprocal else weight.tensor_scale)
    scale, format = torch.exp2(exponent.float()), dataclasses.replace(weight.format, reciprocal=False)
    return weight._replace(tensor_scale=scale, format=format), factor.item()


def _is_exact_in_bfloat16(format: Format) -> bool:
    return format.scale_type == "e8m0" and not format.hadamard


def _working_dtype(x: Tensor, weight: Packed) -> torch.dtype:
    """bfloat16 on a GPU if the weight's values are exact in it, as under power-of-two scales; otherwise float32."""
    exact = x.dtype == torch.bfloat16 and _is_exact_in_bfloat16(weight.format)
    return x.dtype if exact and not x.is_cpu else torch.float32


def rounded_operands(x: Tensor, weight: Packed, activations: Format) -> tuple[Tensor, Packed]:
    """x rounded to `activations`, and the weight that it then multiplies. For Hadamard formats both stay rotated."""
    if (activations.hadamard, activations.block_size) != (weight.format.hadamard, weight.format.block_size):
        raise ValueError(f"activations in {activations.spec} do not line up with weights in {weight.format.spec}")
    rounded = cast(x, activations)
    if activations.hadamard:
        rounded, weight = unrotated(rounded), unrotated(weight)
    # Tensor cores need 16-bit values, but rotated ones can leave float16's range.
    narrow = isinstance(backends.select(x), GpuKernels) and not (activations.hadamard and x.dtype == torch.float16)
    return dequantize(rounded, x.dtype if narrow else torch.float32), weight


def _as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x.unsqueeze(0)


def _linear_in_own_dtype(out: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, factor: float = 1.0) -> None:
    """A dequantize and a matmul for each tile, with no conversion or copy around them. Autocast leaves `out=` alone."""
    for rows, tile in _dense_tiles(weight, x.dtype):
        if bias is not None:
            torch.addmm(bias[rows], x, tile.T, alpha=factor, out=out[:, rows])
        elif factor != 1:
            out[:, rows].addmm_(x, tile.T, beta=0, alpha=factor)
        else:
            torch.mm(x, tile.T, out=out[:, rows])


def _matmul_in_own_dtype(out: Tensor, x: Tensor, weight: Packed) -> None:
    """Each tile adds its share to `out`, whose old contents the first one ignores."""
    for rows, tile in _dense_tiles(weight, x.dtype):
        out.addmm_(x[:, rows], tile, beta=1 if rows.start else 0)


def linear_into(out: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None) -> None:
    """`linear` for operands that have been checked and need no gradient, into a contiguous `out`."""
    backend = backends.select(x)
    rows = x.numel() // weight.length if weight.length else 0
    on_cpu = x.is_cpu and not isinstance(backend, GpuKernels)
    if on_cpu and x.dtype == torch.bfloat16 and rows >= rows_for_torch_matmul(weight.format, activations):
        weight, factor = _split_tensor_scale(weight)
        return _linear_in_own_dtype(_as_matrix(out), _as_matrix(x), weight, bias, factor)
    if backend.linear(x, weight, bias, activations, out):
        return
    if activations is not None:
        x, weight = rounded_operands(x, weight, activations)
        result = out if x.dtype == out.dtype else torch.empty_like(out, dtype=x.dtype)
        linear_into(result, x, weight, None if bias is None else bias.to(x.dtype), None)
        if result is not out:
            out.copy_(result)
        return
    if isinstance(backend, GpuKernels):
        return _linear_in_own_dtype(_as_matrix(out), _as_matrix(x), weight, bias)
    dtype = _working_dtype(x, weight)
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        for run, tile in _dense_tiles(weight, dtype):
            out[..., run] = torch.nn.functional.linear(x, tile, None if bias is None else bias[run])


def _checked_linear(x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None) -> Tensor:
    out = _product_output(x, weight, True, bias)
    linear_into(out, x, weight, bias, activations)
    return out


def _matmul(x: Tensor, weight: Packed) -> Tensor:
    out = _product_output(x, weight, False)
    if isinstance(backends.select(x), GpuKernels) and x.numel():
        _matmul_in_own_dtype(_as_matrix(out), _as_matrix(x), weight)
        return out
    total, dtype = out.float().zero_(), _working_dtype(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        for rows, tile in _dense_tiles(weight, dtype):
            total += x[..., rows].to(dtype) @ tile
    return total.to(x.dtype)


define(
    f"linear(Tensor x, {PACKED}, Tensor? bias, str? activations) -> Tensor",
    lambda x, *args: _checked_linear(x, Packed.checked(*args[:5]), args[5], args[6] and parse_format(args[6])),
    lambda x, *args: _product_output(x, Packed.checked(*args[:5]), True, args[5]),
)
define(
    f"matmul(Tensor x, {PACKED}) -> Tensor",
    lambda x, *args: _matmul(x, Packed.checked(*args)),
    lambda x, *args: _product_output(x, Packed.checked(*args), False),
)
