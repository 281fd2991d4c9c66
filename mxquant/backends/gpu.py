"""Calls into the CUDA library, whose products take a workspace, and can read experts' offsets on the device."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mxquant import _torch_private
from mxquant.backends import abi
from mxquant.backends.native import Kernels, dense_record, matrix_record, packed_record
from mxquant.formats import DENSE_DTYPES, Format, Packed

# The library returns the CUDA runtime's errors negated.
OUT_OF_MEMORY = -2
# After one of these, such as an illegal (700) or a misaligned (716) address, every CUDA call of the process fails.
FATAL_ERRORS = frozenset(-error for error in (214, 700, 702, 710, 714, 715, 716, 717, 718, 719))


class GpuKernels(Kernels):
    """The CUDA library as a backend.

    Args:
        place: gives the stream and the device for a call on a tensor.
        all_kernels: False keeps to the basic kernels, with no tiled casts, tensor cores or stacks.
        float8_matmul: whether float8 activations and weights go to torch's FP8 matmul.
    """

    supports_scale_search = False

    def __init__(
        self,
        name: str,
        library: ctypes.CDLL,
        place: Callable[[Tensor], tuple[int | None, int]],
        all_kernels: bool = True,
        float8_matmul: bool = False,
    ) -> None:
        context_at = functools.lru_cache(lambda stream, device: abi.Context(None, stream, device, all_kernels))
        super().__init__(name, library, lambda x: context_at(*place(x)))
        self.place, self.all_kernels, self.float8_matmul = place, all_kernels, float8_matmul

    def basic(self) -> "GpuKernels":
        return GpuKernels(self.name, self.library, self.place, all_kernels=False)

    def with_float8_matmul(self) -> "GpuKernels":
        return GpuKernels(self.name, self.library, self.place, float8_matmul=True)

    @staticmethod
    def is_capturing(x: Tensor) -> bool:
        return x.is_cuda and torch.cuda.is_current_stream_capturing()

    def check(self, status: int) -> None:
        if status in FATAL_ERRORS:
            raise RuntimeError(
                f"mxquant's {self.name} kernels failed: {self.library.mxq_error(status).decode()}. An earlier kernel "
                "has left CUDA unusable in this process. If it was one of mxquant's, restart with "
                f"MXQUANT_BACKEND={'basic' if self.all_kernels else 'reference'} set, and please report it."
            )
        super().check(abi.OUT_OF_MEMORY if status == OUT_OF_MEMORY else status)

    def cast_rows(self, x: Tensor, out: Packed) -> bool:
        """Find the scales of a row-scaled format and round x to nearest, or return False if no kernel does both."""
        if (dense := dense_record(x)) is None:
            return False
        record, share_scale = packed_record(out.format, out.qdata, out.scale, None), out.format.scale_type == "tensor"
        return self._fused(self.library.mxq_cast_rows(self.context(x), dense, record, share_scale))

    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format | None, out: Tensor) -> bool:
        if activations is not None and not self.float8_matmul:
            return False
        x, weight = x.contiguous(), weight.map_rows(Tensor.contiguous)
        bias = None if bias is None else bias.contiguous()
        if activations is not None:
            return self._float8_linear(x, weight, bias, activations, out)
        rows = out.numel() // max(len(weight.qdata), 1)
        return self.multiply(product_record(weight), x, bias, out, rows, DENSE_DTYPES.index(x.dtype))

    def stack_linear(self, x: Tensor, stack: Packed, ends: Tensor | None, out: Tensor) -> bool:
        """`linear` of each group of x's rows with its matrix, as `ops.grouped` defines them. It does not wait."""
        if not (len(stack.qdata) and all(part is None or part.is_contiguous() for part in stack[:3])):
            return False
        call = product_record(stack, len(stack.qdata))
        if ends is not None:
            ends = (ends if ends.dtype == torch.int32 else ends.clamp(0, len(x)).int()).contiguous()
            call.ends = ends.data_ptr()
        rows = out.numel() // max(call.matrix.outputs, 1)
        return self.multiply(call, x.contiguous(), None, out, rows, DENSE_DTYPES.index(x.dtype))

    def multiply(self, weight: abi.Product, x: Tensor, bias: Tensor | None, out: Tensor, rows: int, dtype: int) -> bool:
        """Fill `out` from contiguous operands, or return False if no kernel takes them."""
        call, context = abi.Product.from_buffer_copy(weight), self.context(x)  # Threads may share the weight's record.
        call.x, call.out, call.rows, call.dtype = x.data_ptr(), out.data_ptr(), rows, dtype
        if bias is not None:
            call.matrix.bias = bias.data_ptr(), dtype
        status = self.library.mxq_multiply(context, call)
        if status == abi.NEEDS_WORKSPACE:
            # torch reuses this memory only for later work on the same stream.
            workspace = x.new_empty(call.workspace_bytes, dtype=torch.uint8)
            call.workspace = workspace.data_ptr()
            status = self.library.mxq_multiply(context, call)
        return not status or self._fused(status)

    def _float8_linear(self, x: Tensor, weight: Packed, bias: Tensor | None, activations: Format, out: Tensor) -> bool:
        """The product on FP8 tensor cores, through torch. They do not multiply e5m2 by e5m2."""
        outputs, inputs = weight.qdata.shape
        formats = all(format.row_scaled and format.elem_dtype == "fp8_e4m3" for format in (weight.format, activations))
        aligned = all(part is None or part.data_ptr() % 16 == 0 for part in (weight.qdata, weight.scale, bias, out))
        whole = inputs == weight.length and outputs % 16 == 0 and x.numel() and out.numel()
        if not (formats and aligned and whole and x.dtype == torch.bfloat16):
            return False
        x = x.view(-1, inputs)
        rounded = Packed.empty(x.shape, activations, x.device)
        if not self.cast_rows(x, rounded):
            return False
        codes = rounded.qdata.view(torch.float8_e4m3fn), weight.qdata.view(torch.float8_e4m3fn).T
        scales = rounded.scale, weight.scale.view(1, outputs)
        # torchao accumulates in the fast way too. Its error is far below that of rounding the activations.
        _torch_private.scaled_mm(*codes, *scales, bias, None, x.dtype, True, out=out.view(-1, outputs))
        return True


def product_record(weight: Packed, groups: int = 1) -> abi.Product:
    """Describe a contiguous weight for `GpuKernels.multiply`. The record does not keep it alive."""
    return abi.Product(matrix_record(weight, None), groups=groups)
