"""FBGEMM's row-wise INT8 and FP8: the public functions, and the two ops behind them."""

from collections.abc import Callable

import torch
from torch import Tensor

from mxquant import backends, ops
from mxquant.backends.native import Kernels, dense_record
from mxquant.formats import DENSE_DTYPES, check_choice
from mxquant.wire import _rowwise_reference
from mxquant.wire._arguments import check_encoded, check_rows, dense_dtype
from mxquant.wire._rowwise_reference import ROW_FORMATS, TRAILER_BYTES


def float_to_int8_rowwise(x: Tensor, *, variant: str = "cpu") -> Tensor:
    """Encode each row as a byte a value, then a float32 scale and bias.

    Args:
        x: the values, in rows along the last dimension.
        variant: the FBGEMM op whose bytes are written, on whichever device x is. "cuda" pads the codes to a multiple
            of 4 and keeps rows as small as 1e-18; "cpu" does not pad, and shrinks rows that span less than 1e-6.

    Returns:
        uint8 rows.

    Raises:
        TypeError: `x` is not a dense float32, bfloat16 or float16 tensor.
        ValueError: it has 0 dimensions, or `variant` is not supported.
    """
    check_choice("variant", variant, ("cpu", "cuda"))
    return encode(x, f"int8_{variant}")


def int8_rowwise_to_float(q: Tensor, output_dtype: int | torch.dtype = 0) -> Tensor:
    """Decode rows of either variant of `float_to_int8_rowwise`.

    Args:
        q: the encoded rows.
        output_dtype: float32, float16 or bfloat16, as a torch dtype, an FBGEMM SparseType or its number (0, 1 or 5).

    Returns:
        The rows of values, with their padding.

    Raises:
        TypeError: `q` is not a uint8 tensor.
        ValueError: an option is not supported, or no encoded row has that length.
    """
    return _decode_all(q, "int8_cpu", output_dtype)


def float_to_fp8_rowwise(x: Tensor, forward: bool = True) -> Tensor:
    """Encode each row as a byte a value, padded to a multiple of 4, then a float32 multiplier and a float32 zero.

    Args:
        x: the values, in rows along the last dimension.
        forward: True for 4 exponent bits; False for 5, which suits gradients.

    Returns:
        uint8 rows.

    Raises:
        TypeError: `x` is not a dense float32, bfloat16 or float16 tensor.
        ValueError: it has 0 dimensions, or `forward` is not a bool.
    """
    return encode(x, fp8_format(forward))


def fp8_rowwise_to_float(q: Tensor, forward: bool = True, output_dtype: int | torch.dtype = 0) -> Tensor:
    """Decode rows of `float_to_fp8_rowwise`.

    Args:
        q: the encoded rows.
        forward: as given to `float_to_fp8_rowwise`.
        output_dtype: float32, float16 or bfloat16, as a torch dtype, an FBGEMM SparseType or its number (0, 1 or 5).

    Returns:
        The rows of values, with their padding.

    Raises:
        TypeError: `q` is not a uint8 tensor.
        ValueError: an option is not supported, or no encoded row has that length.
    """
    return _decode_all(q, fp8_format(forward), output_dtype)


def fp8_format(forward: bool) -> str:
    """The key in `ROW_FORMATS` of the FP8 format that `forward` selects."""
    check_choice("forward", forward, (True, False))
    return "fp8_forward" if forward else "fp8_backward"


def encode(x: Tensor, format: str) -> Tensor:
    """Encode the rows of x in one of `ROW_FORMATS`."""
    check_rows("x", x)
    return torch.ops.mxquant.encode_rows.default(x.detach(), format)


def _decode_all(q: Tensor, format: str, output_dtype: int | torch.dtype) -> Tensor:
    check_encoded("q", q)
    length, alignment = q.shape[-1] - TRAILER_BYTES, ROW_FORMATS[format].alignment
    if length < 0 or length % alignment:
        codes = "codes" if alignment == 1 else f"a multiple of {alignment} codes"
        raise ValueError(f"q has rows of {q.shape[-1]} bytes, but a row holds {codes} and then {TRAILER_BYTES} bytes")
    return torch.ops.mxquant.decode_rows.default(q, format, length, dense_dtype(output_dtype))


def _launch(backend: Kernels, kernel: Callable[..., int], dense: Tensor, q: Tensor, format: str) -> None:
    backend.check(kernel(backend.context(dense), dense_record(dense), q.data_ptr(), list(ROW_FORMATS).index(format)))


def _encoded_output(x: Tensor, format: str) -> Tensor:
    check_rows("x", x)
    check_choice("format", format, ROW_FORMATS)
    return x.new_empty((*x.shape[:-1], ROW_FORMATS[format].width(x.shape[-1])), dtype=torch.uint8)


def _encode(x: Tensor, format: str) -> Tensor:
    out = _encoded_output(x, format)
    if isinstance(backend := backends.select(x), Kernels):
        _launch(backend, backend.library.mxq_encode_rows, x.contiguous(), out, format)
    else:
        _rowwise_reference.encode(x, out, ROW_FORMATS[format])
    return out


def _dense_output(q: Tensor, format: str, length: int, dtype: torch.dtype) -> Tensor:
    check_encoded("q", q)
    check_choice("format", format, ROW_FORMATS)
    check_choice("output_dtype", dtype, DENSE_DTYPES)
    if length < 0 or q.shape[-1] != ROW_FORMATS[format].width(length):
        raise ValueError(f"rows of {q.shape[-1]} bytes do not hold {length} {format} values")
    return q.new_empty((*q.shape[:-1], length), dtype=dtype)


def _decode(q: Tensor, format: str, length: int, dtype: torch.dtype) -> Tensor:
    out = _dense_output(q, format, length, dtype)
    if isinstance(backend := backends.select(q), Kernels):
        _launch(backend, backend.library.mxq_decode_rows, out, q.contiguous(), format)
    else:
        _rowwise_reference.decode(q, out, ROW_FORMATS[format])
    return out


ops.define("encode_rows(Tensor x, str format) -> Tensor", _encode, _encoded_output)
ops.define("decode_rows(Tensor q, str format, SymInt length, ScalarType dtype) -> Tensor", _decode, _dense_output)
