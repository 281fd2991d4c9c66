"""Calls into the CUDA library, whose products take a workspace, and stacks with their offsets on the device."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from mxquant.backends import abi
from mxquant.backends.native import Kernels, matrix_record
from mxquant.formats import DENSE_DTYPES, Format, Packed


class GpuKernels(Kernels):
    """Without `all_kernels` it keeps to the basic ones: no tiled casts, tensor cores or stacks."""

    supports_scale_search = False

    def __init__(
        self,
        name: str,
        library: ctypes.CDLL,
        place: Callable[[Tensor], tuple[int | None, int]],
        all_kernels: bool = True,
    ) -> None:
        """`place` gives the stream and the device for a call on a tensor."""
        super().__init__(name, library, lambda x: abi.Context(None, *place(x), all_kernels))
        self.place, self.all_kernels = place, all_kernels

    def basic(self) -> "GpuKernels":
        return GpuKernels(self.name, self.library, self.place, all_kernels=False)

    @staticmethod
    def is_capturing(x: Tensor) -> bool:
        return x.is_cuda and torch.cuda.is_current_stream_capturing()

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None, out: Tensor) -> bool:
        if activations is not None:
            return False
        bias = None if bias is None else bias.contiguous()
        return self._multiply(x.contiguous(), weight.map_rows(Tensor.contiguous), bias, 1, None, out)

    def stack_linear(self, x: Tensor, stack: Packed, ends: Tensor | None, out: Tensor) -> bool:
        """`linear` of each group of x's rows with its matrix, as `ops.grouped` defines them. It does not wait."""
        if not (len(stack.qdata) and all(part is None or part.is_contiguous() for part in stack[:3])):
            return False
        if ends is not None:
            ends = (ends if ends.dtype == torch.int32 else ends.clamp(0, len(x)).int()).contiguous()
        return self._multiply(x.contiguous(), stack, None, len(stack.qdata), ends, out)

    def _multiply(
        self, x: Tensor, weight: Packed, bias: Tensor | None, groups: int, ends: Tensor | None, out: Tensor
    ) -> bool:
        matrix, context, dtype = matrix_record(weight, None), self.context(x), DENSE_DTYPES.index(x.dtype)
        rows = out.numel() // max(matrix.outputs, 1)
        call = abi.Product(matrix, x.data_ptr(), out.data_ptr(), rows, groups, dtype=dtype)
        if bias is not None:
            call.matrix.bias = abi.Values(bias.data_ptr(), dtype)
        if ends is not None:
            call.ends = ends.data_ptr()
        status = self.library.mxq_multiply(context, call)
        if status == abi.NEEDS_WORKSPACE:
            # torch reuses this memory only for later work on the same stream.
            workspace = x.new_empty(call.workspace_bytes, dtype=torch.uint8)
            call.workspace = workspace.data_ptr()
            status = self.library.mxq_multiply(context, call)
        return self._fused(status)
