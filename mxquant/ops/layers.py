"""A linear layer's direct call of its kernel. Dispatching and describing the weight cost more than a small product."""

import ctypes
import math

import torch
from torch import Tensor

from mxquant import backends
from mxquant._torch_private import is_plain
from mxquant.backends import cpu, gpu, native
from mxquant.formats import DENSE_DTYPES, Format, Packed
from mxquant.ops.products import linear_into, rows_for_torch_matmul

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DENSE_DTYPES)}


class Layer:
    """A weight, checked and described to the current backend once. Use it only for as long as `describes` holds."""

    def __init__(self, weight: Packed, activations: Format | None) -> None:
        weight.check()
        self._weight, self._activations, self._device = weight, activations, weight.qdata.device
        self._qdata, self._scale, self._tensor_scale = weight[:3]
        parts = [part for part in weight[:3] if isinstance(part, Tensor)]
        usable = weight.qdata.dim() == 2 and weight.length and all(is_plain(x) and x.is_contiguous() for x in parts)
        kernels = self._backend = backends.select(weight.qdata) if usable else None
        self._parts = parts if usable else []
        self._addresses = list(map(Tensor.data_ptr, self._parts))
        self._inputs = -1  # No input has that many features, so `multiply` refuses them all.
        self._gpu: gpu.GpuKernels | None = None
        self._rows_for_torch_matmul = math.inf
        if isinstance(kernels, gpu.GpuKernels):
            self._gpu, self._product = kernels, gpu.product_record(weight)
            self._outputs, self._inputs = weight.shape
        elif isinstance(kernels, cpu.CpuKernels) and cpu.has_kernel(weight.format, activations):
            self._context = kernels.context(weight.qdata)
            self._matrix = ctypes.byref(native.matrix_record(weight, activations))
            self._run, self._check = kernels.library.mxq_layer_linear, kernels.check
            self._rows_for_torch_matmul = rows_for_torch_matmul(weight.format, activations)
            self._outputs, self._inputs = weight.shape

    def describes(self, qdata: Tensor, scale: Tensor, tensor_scale: Tensor | None) -> bool:
        return (
            qdata is self._qdata
            and scale is self._scale
            and tensor_scale is self._tensor_scale
            and [*map(Tensor.data_ptr, self._parts)] == self._addresses
            and (self._backend is None or self._backend is backends.select(qdata))
        )

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """The product, which autograd does not record; or None for operands that are left to the op, bad ones too."""
        try:
            shape, dtype = [*x.shape], x.dtype
            code, address = _DTYPE_CODES[dtype], (x := x.contiguous()).data_ptr()
            # A tensor that is empty, or zero without any memory, has no address.
            if shape[-1] != self._inputs or not address or x.device != self._device or x.is_neg():
                return None
            shape[-1], bias_address = self._outputs, None
            if bias is not None:
                fits = bias.dtype is dtype and bias.shape == (self._outputs,) and bias.device == self._device
                if not fits or bias.is_neg() or not (bias_address := (bias := bias.contiguous()).data_ptr()):
                    return None
        except (KeyError, IndexError, RuntimeError):  # another dtype, no dimensions, or no strides
            return None
        rows = x.numel() // self._inputs
        if rows >= self._rows_for_torch_matmul and dtype is torch.bfloat16:
            return None
        out = x.new_empty(*shape)
        if self._gpu is None:
            if status := self._run(self._context, self._matrix, address, bias_address, out.data_ptr(), rows, code):
                self._check(status)
        elif self._activations is not None or not self._gpu.multiply(self._product, x, bias, out, rows, code):
            linear_into(out, x.detach(), self._weight, None if bias is None else bias.detach(), self._activations)
        return out
