"""The calls that the CPU and CUDA libraries share. Callers have checked dtypes, shapes and devices."""

import ctypes
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mxquant import reference
from mxquant.backends import abi
from mxquant.formats import DENSE_DTYPES, ELEMENTS, SCALE_RULES, Format, Packed, parse_format

SCALE_TYPE_CODES = {"e8m0": 0, "e4m3": 1, "row": 2, "tensor": 2, "float16": 3, "float32": 4}


@functools.cache
def format_record(spec: str) -> abi.Format:
    """The cache never drops a record, so its address stays valid."""
    format = parse_format(spec)
    return abi.Format(
        list(ELEMENTS).index(format.elem_dtype),
        format.block_size,
        SCALE_TYPE_CODES[format.scale_type],
        SCALE_RULES.index(format.scale_rounding),
        format.hadamard,
        format.reciprocal,
        format.fbgemm,
        format.interleaved,
        format.rowwise,
        format.fixed_scale or 0.0,
        format.q5_0,
    )


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def packed_record(format: Format, qdata: Tensor, scale: Tensor, tensor_scale: Tensor | None) -> abi.Packed:
    record = ctypes.addressof(format_record(format.spec))
    return abi.Packed(record, qdata.data_ptr(), scale.data_ptr(), address(tensor_scale))


def matrix_record(weight: Packed, activations: Format | None) -> abi.Matrix:
    """Describe a contiguous [..., outputs, inputs] weight. The record does not keep it alive."""
    qdata, scale, tensor_scale, format, inputs = weight
    rounding = activations and ctypes.addressof(format_record(activations.spec))
    record = packed_record(format, qdata, scale, tensor_scale)
    return abi.Matrix(record, activations=rounding, inputs=inputs, outputs=qdata.shape[-2])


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
        if (out.format.q5_0 or out.format.scale_rounding == "search") and not self.supports_scale_search:
            return reference.cast(x, out, stochastic, seed, signs, first_index)
        if (dense := dense_record(x)) is None:
            x = x.contiguous()
            dense = dense_record(x)
        signs = None if signs is None else signs.contiguous()
        rounding = abi.Rounding(address(seed), address(signs), first_index, stochastic)
        record = packed_record(out.format, out.qdata, out.scale, out.tensor_scale)
        self.check(self.library.mxq_cast(self.context(x), dense, record, rounding))

    def dequantize(self, packed: Packed, out: Tensor) -> None:
        """`reference.dequantize`, for an `out` that `dense_record` can describe."""
        qdata, scale, tensor_scale, format, _ = packed.map_rows(Tensor.contiguous)
        record = packed_record(format, qdata, scale, tensor_scale)
        self.check(self.library.mxq_dequantize(self.context(out), record, dense_record(out)))

    def _fused(self, status: int) -> bool:
        """False if the library has no kernel for the call. Raises for any other failure."""
        if status != abi.NOT_FUSED:
            self.check(status)
        return status != abi.NOT_FUSED
