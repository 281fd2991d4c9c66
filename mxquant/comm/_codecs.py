"""Codecs with TorchRec's interface. Each writes self-contained rows, so encoded data can be cut and joined by rows."""

import abc
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mxquant import ops
from mxquant._pickling import picklable
from mxquant.formats import (
    BLOCK_SIZES,
    DENSE_DTYPES,
    ELEMENTS,
    Format,
    Packed,
    check_choice,
    check_dense,
    element_name,
    named_scale_type,
)
from mxquant.wire import _rowwise
from mxquant.wire._arguments import check_encoded
from mxquant.wire._rowwise_reference import ROW_FORMATS


@picklable
@dataclass
class QuantizationContext:
    """State that a codec and its caller share during one collective. It is never sent.

    Attributes:
        row_dim: if positive, it replaces the codec's `row_dim` or `block_size`.
        row_dim_quant: the length of an encoded row, set by `encode`.
        padded_dim_sum_per_rank: each rank's columns after padding, set by `padded_size`.
    """

    row_dim: int = -1
    row_dim_quant: int = -1
    padded_dim_sum_per_rank: list[int] | None = None


class Codec(abc.ABC):
    """Turns each row of values into a row of `quantized_dtype`. The collectives use the underscored methods too."""

    row_dim: int  # the number of values in a row, unless a context overrides it
    stochastic_casting = False

    @abc.abstractmethod
    def _width(self, row_dim: int) -> int:
        """The length of an encoded row."""

    @abc.abstractmethod
    def _encode_rows(self, rows: Tensor, seed: Tensor | None) -> Tensor: ...

    @abc.abstractmethod
    def _decode_rows(self, rows: Tensor, row_dim: int, dtype: torch.dtype) -> Tensor: ...

    def _draw_seed(self, device: torch.device) -> Tensor | None:
        return ops.draw_seed(device) if self.stochastic_casting else None

    def _row_dim(self, ctx: QuantizationContext | None) -> int:
        if ctx is not None and not isinstance(ctx.row_dim, numbers.Integral):
            raise TypeError(f"the context's row_dim={ctx.row_dim!r} is not an integer; use -1 for the codec's own")
        return ctx.row_dim if ctx is not None and ctx.row_dim > 0 else self.row_dim

    def _row_count(self, length: int, row_dim: int) -> int:
        if length < 0 or length % row_dim:
            raise ValueError(
                f"{self} encodes whole rows of {row_dim} values, and {length} is not a multiple of that; pad the "
                "input, or under TorchRec choose a batch size that makes each rank's share a multiple"
            )
        return length // row_dim

    @property
    def quantized_dtype(self) -> torch.dtype:
        """The dtype of what `encode` returns."""
        return torch.uint8

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Encode a tensor of any shape, whose elements fill whole rows, as a flat one.

        Args:
            input_tensor: float32, bfloat16 or float16 values.
            ctx: a context, whose positive `row_dim` replaces the codec's. Its `row_dim_quant` is set.

        Returns:
            A flat tensor of `quantized_dtype`.

        Raises:
            TypeError: `input_tensor` is not a dense tensor of those dtypes.
            ValueError: its elements do not fill whole rows.
        """
        check_dense("input_tensor", input_tensor)
        row_dim = self._row_dim(ctx)
        rows = input_tensor.detach().reshape(self._row_count(input_tensor.numel(), row_dim), row_dim)
        encoded = self._encode_rows(rows, self._draw_seed(rows.device))
        if ctx is not None:
            ctx.row_dim_quant = self._width(row_dim)
        return encoded.view(-1)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Decode whole encoded rows into a new, flat float32 tensor.

        Args:
            input_tensor: results of `encode`, which may have been cut and joined between rows.
            ctx: a context, whose positive `row_dim` replaces the codec's.

        Raises:
            TypeError: `input_tensor` is not a tensor of `quantized_dtype`.
            ValueError: it does not hold whole rows.
        """
        check_encoded("input_tensor", input_tensor, self.quantized_dtype)
        row_dim, length = self._row_dim(ctx), input_tensor.numel()
        width = self._width(row_dim)
        if length % width:
            raise ValueError(
                f"{length} bytes are not whole rows: {self} encodes each {row_dim} values as {width} bytes"
            )
        return self._decode_rows(input_tensor.reshape(length // width, width), row_dim, torch.float32).view(-1)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """Return the length of what `encode` gives for `input_len` values.

        Args:
            input_len: a number of values.
            ctx: a context, whose positive `row_dim` replaces the codec's.

        Raises:
            ValueError: the values do not fill whole rows.
        """
        row_dim = self._row_dim(ctx)
        return self._row_count(input_len, row_dim) * self._width(row_dim)

    def create_context(self) -> QuantizationContext:
        """Return a context with `row_dim` -1. A positive one makes TorchRec use private parts of FBGEMM's codec."""
        return QuantizationContext()

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: Sequence[int], my_rank: int, qcomm_ctx: QuantizationContext | None
    ) -> tuple[int, int]:
        """Work out the padding that makes each line of a [batch, columns] input fill whole rows.

        Args:
            input_tensor: this rank's input. A 1-D one is not padded.
            dim_per_rank: the columns of each rank.
            my_rank: this rank's index in `dim_per_rank`.
            qcomm_ctx: receives the padded columns of every rank. Without one, nothing is padded.

        Returns:
            This rank's columns after padding, and how many of them are padding.

        Raises:
            ValueError: `input_tensor` does not have the shape that `dim_per_rank` gives it.
        """
        if input_tensor.dim() == 1 or qcomm_ctx is None:
            return input_tensor.shape[-1], 0
        columns = dim_per_rank[my_rank]
        if input_tensor.dim() != 2 or input_tensor.shape[1] != columns:
            raise ValueError(
                f"input_tensor has shape {tuple(input_tensor.shape)}, but dim_per_rank gives rank {my_rank} "
                f"a shape of [batch, {columns}]"
            )
        row_dim = self._row_dim(qcomm_ctx)
        padded = qcomm_ctx.padded_dim_sum_per_rank = [dim + -dim % row_dim for dim in dim_per_rank]
        return padded[my_rank], padded[my_rank] - columns


@picklable
@dataclass(frozen=True)
class MXCodec(Codec):
    """MX blocks, each followed by its scale byte. With the defaults, the bytes are those of FBGEMM's MX4 codec.

    Scales follow the `even` rule for 4-bit elements, and `rceil`, which never clips, for wider ones.

    Args:
        elem_dtype: an MX format's name, or the element type by name or as a torch dtype.
        block_size: the values that share a scale: 16, 32, 64, 128 or 256.
        stochastic_casting: whether to round without bias, under scales that never clip.

    Raises:
        ValueError: an argument is not supported.
    """

    elem_dtype: str | torch.dtype = "fp4_e2m1"
    block_size: int = 32
    stochastic_casting: bool = False

    def __post_init__(self) -> None:
        if named_scale_type(self.elem_dtype) == "e4m3":
            raise ValueError(
                f"elem_dtype={self.elem_dtype!r} needs a tensor scale, which a codec's blocks do not carry"
            )
        object.__setattr__(self, "elem_dtype", element_name(self.elem_dtype))
        check_choice("block_size", self.block_size, BLOCK_SIZES)
        check_choice("stochastic_casting", self.stochastic_casting, (False, True))

    @property
    def row_dim(self) -> int:  # type: ignore[override]
        return self.block_size

    def _format(self, row_dim: int) -> Format:
        check_choice("the context's row_dim", row_dim, BLOCK_SIZES)
        name = str(self.elem_dtype)
        # The even rule may clip a block's maximum for a finer scale, which lowers the error of 4-bit elements only.
        rule = "even" if ELEMENTS[name].bits == 4 and not self.stochastic_casting else "rceil"
        return Format(name, row_dim, "e8m0", rule, fbgemm=name == "fp4_e2m1", interleaved=True)

    def _width(self, row_dim: int) -> int:
        return self._format(row_dim).block_bytes

    def _encode_rows(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        return ops.cast(rows, self._format(rows.shape[1]), seed is not None, seed=seed).qdata

    def _decode_rows(self, rows: Tensor, row_dim: int, dtype: torch.dtype) -> Tensor:
        return ops.dequantize(Packed(rows, rows[:, :0], None, self._format(row_dim), row_dim), dtype)


@dataclass(frozen=True)
class _RowwiseCodec(Codec):
    row_dim: int = 32
    _format = "int8_cuda"  # the key in ROW_FORMATS, which Fp8Codec overrides

    def __post_init__(self) -> None:
        if type(self.row_dim) is not int or self.row_dim <= 0:
            raise ValueError(f"row_dim={self.row_dim!r} is not supported; use a positive integer")

    def _width(self, row_dim: int) -> int:
        return ROW_FORMATS[self._format].width(row_dim)

    def _encode_rows(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        return _rowwise.encode(rows, self._format)

    def _decode_rows(self, rows: Tensor, row_dim: int, dtype: torch.dtype) -> Tensor:
        return torch.ops.mxquant.decode_rows.default(rows, self._format, row_dim, dtype)


@picklable
@dataclass(frozen=True)
class Int8Codec(_RowwiseCodec):
    """Rows of `wire.float_to_int8_rowwise`, in its "cuda" variant: the other shrinks gradients near 1e-9.

    Args:
        row_dim: the values that share a scale.

    Raises:
        ValueError: an argument is not supported.
    """


@picklable
@dataclass(frozen=True)
class Fp8Codec(_RowwiseCodec):
    """Rows of `wire.float_to_fp8_rowwise`.

    Args:
        row_dim: the values that share a scale.
        forward: False trades a mantissa bit for range, which suits gradients.

    Raises:
        ValueError: an argument is not supported.
    """

    forward: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _rowwise.fp8_format(self.forward)

    @property
    def _format(self) -> str:  # type: ignore[override]
        return _rowwise.fp8_format(self.forward)


def saturate(values: Tensor, dtype: torch.dtype, source: Tensor) -> Tensor:
    """Cast float32 `values` to `dtype`, clamping to its finite range except where `source` is infinite."""
    limit = torch.finfo(dtype).max
    return torch.where(source.isinf(), values, values.clamp(-limit, limit)).to(dtype)


@picklable
@dataclass(frozen=True)
class CastCodec(Codec):
    """A cast to float16, bfloat16 or float32, of values that are first multiplied by `loss_scale`.

    Finite values saturate, and Inf and NaN pass. Unlike the other codecs, this one passes gradients, keeps shapes, and
    gives values that can be added up. TorchRec's reduce-scatter needs the last two.

    Args:
        dtype: the dtype that is sent.
        loss_scale: a positive factor that `encode` applies and `decode` removes.

    Raises:
        ValueError: an argument is not supported.
    """

    dtype: torch.dtype
    loss_scale: float | None = None
    row_dim = 1

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, DENSE_DTYPES)
        if (scale := self.loss_scale) is None:
            return
        # The scale is applied in float32, where a factor of 0 or Inf would turn zeros into NaN.
        limits = torch.finfo(torch.float32)
        is_number = isinstance(scale, numbers.Real) and not isinstance(scale, bool)
        if not (is_number and limits.tiny <= float(scale) <= limits.max):
            raise ValueError(f"loss_scale={scale!r} is not supported; use None or a positive number in float32's range")
        # Ranks compare their codecs as text, in which 4 and 4.0 differ.
        object.__setattr__(self, "loss_scale", float(scale))

    @property
    def quantized_dtype(self) -> torch.dtype:
        """The dtype of what `encode` returns."""
        return self.dtype

    def _width(self, row_dim: int) -> int:
        return row_dim

    def _encode_rows(self, rows: Tensor, seed: Tensor | None) -> Tensor:
        values = rows.float() if self.loss_scale is None else rows.float() * self.loss_scale
        return saturate(values, self.dtype, rows)

    def _decode_rows(self, rows: Tensor, row_dim: int, dtype: torch.dtype) -> Tensor:
        if self.loss_scale is not None:
            return saturate(rows.float() / self.loss_scale, dtype, rows)
        if dtype in (self.dtype, torch.float32):
            return rows.to(dtype, copy=True)
        return saturate(rows.float(), dtype, rows)

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Like `Codec.encode`, but for any number of elements, and the result keeps the input's shape."""
        check_dense("input_tensor", input_tensor)
        if ctx is not None:
            ctx.row_dim_quant = self._row_dim(ctx)
        return self._encode_rows(input_tensor.contiguous(), None)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Like `Codec.decode`, but the result keeps the input's shape."""
        check_dense("input_tensor", input_tensor)
        check_encoded("input_tensor", torch.atleast_1d(input_tensor), self.dtype)
        return self._decode_rows(input_tensor.contiguous(), 1, torch.float32)

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """Return `input_len`, whatever the context. Raises ValueError if it is negative."""
        return self._row_count(input_len, 1)


def check_codec(codec: object) -> None:
    """Raise TypeError unless `codec` is one of this module's."""
    if not isinstance(codec, Codec):
        raise TypeError(
            f"codec must be an instance of mxquant.comm's MXCodec, Int8Codec, Fp8Codec or CastCodec, not {codec!r}"
        )
