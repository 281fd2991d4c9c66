"""Calls into a kernel library with tensors. Callers have checked dtypes, shapes and devices."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mxquant import reference
from mxquant.backends import abi
from mxquant.custom_format import ROUNDINGS, CustomFormat
from mxquant.formats import DENSE_DTYPES, ELEMENTS, SCALE_RULES, Format, Packed, parse_format

_SCALE_TYPES = {"e8m0": 0, "e4m3": 1, "row": 2, "tensor": 2, "float16": 3, "float32": 4}


@functools.cache
def _format_record(spec: str) -> abi.Format:
    """Cached for good, so its address stays valid."""
    format = parse_format(spec)
    return abi.Format(
        list(ELEMENTS).index(format.elem_dtype),
        format.block_size,
        _SCALE_TYPES[format.scale_type],
        SCALE_RULES.index(format.scale_rounding),
        format.hadamard,
        format.reciprocal,
        format.fbgemm,
        format.interleaved,
        format.rowwise,
        format.fixed_scale or 0.0,
    )


def _address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def packed_record(format: Format, qdata: Tensor, scale: Tensor, tensor_scale: Tensor | None) -> abi.Packed:
    record = ctypes.addressof(_format_record(format.spec))
    return abi.Packed(record, qdata.data_ptr(), scale.data_ptr(), _address(tensor_scale))


def matrix_record(weight: Packed, activations: Format | None) -> abi.Matrix:
    """Describe a contiguous [..., outputs, inputs] weight. The record does not keep it alive."""
    qdata, scale, tensor_scale, format, inputs = weight
    rounding = activations and ctypes.addressof(_format_record(activations.spec))
    record = packed_record(format, qdata, scale, tensor_scale)
    return abi.Matrix(record, activations=rounding, inputs=inputs, outputs=qdata.shape[-2])


def has_kernel(format: Format, activations: Format | None) -> bool:
    """Whether the CPU library multiplies weights of this format by itself, whatever the input's values."""
    if activations is None:
        return not format.interleaved
    simple = not (activations.row_scaled or activations.reciprocal or activations.rowwise or activations.interleaved)
    direct = activations.scale_rounding not in ("stochastic", "search")
    aligned = (activations.block_size, activations.hadamard) == (format.block_size, format.hadamard)
    return simple and direct and aligned and not format.interleaved


def fuses(format: Format, activations: Format | None) -> bool:
    """`has_kernel` for a fused decoder, where a token's result must not depend on the others through a tensor scale."""
    independent = activations is None or activations.scale_type == "e8m0" or activations.fixed_scale is not None
    return has_kernel(format, activations) and independent


def dense_record(x: Tensor) -> abi.Dense | None:
    """Describe x if it is contiguous, or a contiguous tensor with one dimension moved last."""
    *leading, length = x.shape
    for axis in range(len(leading), -1, -1):
        if (x if axis == len(leading) else x.movedim(-1, axis)).is_contiguous():
            outer, inner = math.prod(leading[:axis]), math.prod(leading[axis:])
            return abi.Dense(x.data_ptr(), outer, length, inner, DENSE_DTYPES.index(x.dtype))
    return None


class Kernels:
    """A backend that runs in a library. `context` says where a call on a given tensor is to run."""

    supports_scale_search = True

    def __init__(self, name: str, library: ctypes.CDLL, context: Callable[[Tensor], abi.Context]) -> None:
        self.name = name
        self.library = library
        self.context = context
        self.runs_layers = hasattr(library, "mxq_run_ops")  # the engine's programs
        self.supports_layer_calls = hasattr(library, "mxq_layer_linear")
        self.supports_grouped_linear = hasattr(library, "mxq_grouped_linear")
        self.supports_block_rounding = hasattr(library, "mxq_round_block")

    def check(self, status: int) -> None:
        if status:
            error = torch.OutOfMemoryError if status == abi.OUT_OF_MEMORY else RuntimeError
            raise error(f"mxquant's {self.name} kernels failed: {self.library.mxq_error(status).decode()}")

    def cast(
        self,
        x: Tensor,
        out: Packed,
        stochastic: bool = False,
        seed: Tensor | None = None,
        signs: Tensor | None = None,
        first_index: int = 0,
    ) -> None:
        """`reference.cast`, for contiguous `out`."""
        if out.format.q5_0 or (out.format.scale_rounding == "search" and not self.supports_scale_search):
            return reference.cast(x, out, stochastic, seed, signs, first_index)
        if (dense := dense_record(x)) is None:
            x = x.contiguous()
            dense = dense_record(x)
        signs = None if signs is None else signs.contiguous()
        rounding = abi.Rounding(_address(seed), _address(signs), first_index, stochastic)
        record = packed_record(out.format, out.qdata, out.scale, out.tensor_scale)
        self.check(self.library.mxq_cast(self.context(x), dense, record, rounding))

    def dequantize(self, packed: Packed, out: Tensor) -> None:
        """`reference.dequantize`, for an `out` that `dense_record` can describe."""
        qdata, scale, tensor_scale, format, _ = packed.map_rows(Tensor.contiguous)
        record = packed_record(format, qdata, scale, tensor_scale)
        self.check(self.library.mxq_dequantize(self.context(out), record, dense_record(out)))

    def fake_quantize(self, x: Tensor, format: CustomFormat, axis: int, seed: Tensor | None, out: Tensor) -> None:
        """`reference.fake_quantize`, for contiguous `out` and an `axis` that is not negative."""
        if not hasattr(self.library, "mxq_fake_quantize") or x.numel() == 0:
            return reference.fake_quantize(x, format, axis, seed, out)
        length, after = x.shape[axis], math.prod(x.shape[axis + 1 :])
        rows, columns = format.tile(length)
        if rows > 1 and axis < x.dim() - 2:  # The kernel's tiles lie in the last two dimensions.
            moved = out.new_empty(out.movedim(axis, -1).shape)
            self.fake_quantize(x.movedim(axis, -1), format, x.dim() - 1, seed, moved)
            out.copy_(moved.movedim(-1, axis))
            return None
        if transposed := (axis < x.dim() - 1 if rows > 1 else after > 1):
            matrix, block = (length, after), (columns, rows)
        elif rows == 1 and length % columns == 0:  # Short rows are faster as one long row.
            matrix, block = (1, x.numel()), (1, columns)
        else:
            matrix, block = (x.shape[-2] if rows > 1 else 1, length), (rows, columns)
        x, e = x.contiguous(), format.element
        dense = abi.Dense(x.data_ptr(), x.numel() // math.prod(matrix), *matrix, DENSE_DTYPES.index(x.dtype))
        rules = SCALE_RULES.index(format.scale_rounding), ROUNDINGS.index(format.rounding)
        element = e.ebits, e.mbits, e.bias, e.max_code, e.twos_complement
        record = abi.CustomFormat(*block, transposed, *element, _SCALE_TYPES[format.scale_type], *rules)
        return self.check(
            self.library.mxq_fake_quantize(self.context(x), dense, out.data_ptr(), record, _address(seed))
        )

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None, out: Tensor) -> bool:
        """Fill the contiguous `out`, or return False if the library does not fuse this case."""
        qdata, scale, tensor_scale, format, inputs = weight.map_rows(Tensor.contiguous)
        x, bias = x.contiguous(), None if bias is None else bias.contiguous()
        outputs = qdata.shape[0]
        status = self.library.mxq_linear(
            self.context(x),
            packed_record(format, qdata, scale, tensor_scale),
            None if activations is None else ctypes.addressof(_format_record(activations.spec)),
            x.data_ptr(),
            _address(bias),
            out.data_ptr(),
            out.numel() // max(outputs, 1),
            inputs,
            outputs,
            DENSE_DTYPES.index(x.dtype),
        )
        return self._fused(status)

    def grouped_linear(
        self, x: Tensor, stack: Packed, activations: Format | None, ranges: list[tuple[int, int]], out: Tensor
    ) -> bool:
        """`linear` of each range of x's rows with its matrix of a stack. Other rows of `out` are not written."""
        if not (self.supports_grouped_linear and all(part is None or part.is_contiguous() for part in stack[:3])):
            return False
        x, bounds = x.contiguous(), (ctypes.c_int64 * (2 * len(ranges)))(*itertools.chain.from_iterable(ranges))
        matrix, dtype = matrix_record(stack, activations), DENSE_DTYPES.index(x.dtype)
        return self._fused(
            self.library.mxq_grouped_linear(
                self.context(x), matrix, x.data_ptr(), out.data_ptr(), bounds, len(ranges), dtype
            )
        )

    def round_block(self, format: Format, *arrays: Tensor) -> None:
        """`accuracy.gptq.blocks.round_block`, with its arguments."""
        (size, outputs), candidates = arrays[0].shape, len(arrays[3])
        element = _format_record(format.spec).element
        job = abi.BlockRounding(*map(Tensor.data_ptr, arrays), outputs, size, candidates, element, format.element.max)
        self.check(self.library.mxq_round_block(self.context(arrays[0]), job))

    def _fused(self, status: int) -> bool:
        if status != abi.NOT_FUSED:
            self.check(status)
        return status != abi.NOT_FUSED
