"""Calls into the CPU library, which has kernels that the CUDA library lacks."""

import ctypes
import itertools
import math

from torch import Tensor

from mxquant.backends import abi
from mxquant.backends.native import SCALE_TYPE_CODES, Kernels, address, format_record, matrix_record, packed_record
from mxquant.custom_format import ROUNDINGS, CustomFormat
from mxquant.formats import DENSE_DTYPES, SCALE_RULES, Format, Packed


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


class CpuKernels(Kernels):
    """One instruction set of the CPU library as a backend."""

    def fake_quantize(self, x: Tensor, format: CustomFormat, axis: int, seed: Tensor | None, out: Tensor) -> None:
        """`reference.fake_quantize`, for contiguous `out` and an `axis` that is not negative."""
        if x.numel() == 0:
            return
        length, after = x.shape[axis], math.prod(x.shape[axis + 1 :])
        rows, columns = format.tile(length)
        if rows > 1 and axis < x.dim() - 2:  # The kernel's tiles lie in the last two dimensions.
            moved = out.new_empty(out.movedim(axis, -1).shape)
            self.fake_quantize(x.movedim(axis, -1), format, x.dim() - 1, seed, moved)
            out.copy_(moved.movedim(-1, axis))
            return
        if transposed := (axis < x.dim() - 1 if rows > 1 else after > 1):
            matrix, block = (length, after), (columns, rows)
        elif rows == 1 and length % columns == 0:  # Short rows are faster as one long row.
            matrix, block = (1, x.numel()), (1, columns)
        else:
            matrix, block = (x.shape[-2] if rows > 1 else 1, length), (rows, columns)
        x, element = x.contiguous(), format.element
        dense = abi.Dense(x.data_ptr(), x.numel() // math.prod(matrix), *matrix, DENSE_DTYPES.index(x.dtype))
        rules = SCALE_RULES.index(format.scale_rounding), ROUNDINGS.index(format.rounding)
        bits = element.ebits, element.mbits, element.bias, element.max_code, element.twos_complement
        record = abi.CustomFormat(*block, transposed, *bits, SCALE_TYPE_CODES[format.scale_type], *rules)
        self.check(self.library.mxq_fake_quantize(self.context(x), dense, out.data_ptr(), record, address(seed)))

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None, out: Tensor) -> bool:
        """Fill the contiguous `out`, or return False if the library does not fuse this case."""
        qdata, scale, tensor_scale, format, inputs = weight.map_rows(Tensor.contiguous)
        x, bias = x.contiguous(), None if bias is None else bias.contiguous()
        outputs = qdata.shape[0]
        status = self.library.mxq_linear(
            self.context(x),
            packed_record(format, qdata, scale, tensor_scale),
            None if activations is None else ctypes.addressof(format_record(activations.spec)),
            x.data_ptr(),
            address(bias),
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
        if not all(part is None or part.is_contiguous() for part in stack[:3]):
            return False
        x, bounds = x.contiguous(), (ctypes.c_int64 * (2 * len(ranges)))(*itertools.chain.from_iterable(ranges))
        matrix, dtype = matrix_record(stack, activations), DENSE_DTYPES.index(x.dtype)
        buffers = x.data_ptr(), out.data_ptr(), bounds
        return self._fused(self.library.mxq_grouped_linear(self.context(x), matrix, *buffers, len(ranges), dtype))

    def round_block(self, format: Format, *arrays: Tensor) -> None:
        """`accuracy.gptq.blocks.round_block`, with its arguments."""
        (size, outputs), candidates = arrays[0].shape, len(arrays[3])
        job = abi.BlockRounding(*map(Tensor.data_ptr, arrays), outputs, size, candidates, format_record(format.spec))
        self.check(self.library.mxq_round_block(self.context(arrays[0]), job))
