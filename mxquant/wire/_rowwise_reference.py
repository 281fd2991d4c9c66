"""FBGEMM's row-wise formats in plain torch: the kernels' specification, and the fallback on other devices.

A row is a byte for each value, zero padding, and two float32: INT8's scale and bias, or FP8's multiplier and a zero.
"""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mxquant import reference
from mxquant.formats import Element

TRAILER_BYTES = 8


@dataclass(frozen=True)
class RowFormat:
    """One row-wise layout."""

    alignment: int  # the codes are padded to a multiple of this
    epsilon: float  # keeps a constant row's multiplier finite
    element: Element | None = None  # INT8 has none

    def width(self, length: int) -> int:
        """The bytes in a row of `length` values."""
        return (length + self.alignment - 1) // self.alignment * self.alignment + TRAILER_BYTES


# In the order of mxq_row_format in kernels/mxquant.h.
ROW_FORMATS = {
    "int8_cpu": RowFormat(1, 1e-8),
    "int8_cuda": RowFormat(4, 1e-20),
    "fp8_forward": RowFormat(4, 1e-20, Element("hfp8_e4m3", 4, 3, 15, 0x77)),
    "fp8_backward": RowFormat(4, 1e-20, Element("hfp8_e5m2", 5, 2, 31, 0x7B)),
}


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's least and greatest value. -0 counts as below 0, so that the order of a row does not matter."""
    if x.shape[-1] == 0:
        x = F.pad(x, (0, 1))
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    negative = x.signbit()
    low = torch.where(negative.any(-1, keepdim=True), -low.abs(), low)
    return low, torch.where(negative.all(-1, keepdim=True), high, high.abs())


def _fused_multiply_add(codes: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """codes * scale + bias with one rounding to float32."""
    if codes.is_mps:  # which has no float64
        return _fused_multiply_add(codes.cpu(), scale.cpu(), bias.cpu()).to(codes.device)
    product, bias = codes.double() * scale.double(), bias.double()
    total = product + bias
    share = total - product
    lost = (product - (total - share)) + (bias - share)
    # An inexact sum is rounded to odd, so that the rounding to float32 never sees a false tie.
    inexact_even = (lost != 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(inexact_even, total.nextafter(lost * torch.inf), total).float()


def encode(x: Tensor, out: Tensor, format: RowFormat) -> None:
    """Encode the rows of x into `out`. A row that is not finite gets zero codes, a NaN and a zero."""
    finite = x.isfinite().all(-1, keepdim=True)
    x = torch.where(finite, x.float(), 0.0)
    low, high = _extremes(x)
    # The constants are tensors because torch would multiply by a Python number's reciprocal.
    if format.element is None:
        levels = x.new_full((), 255)
        # If high - low overflows float32, the row is halved first.
        shrink = torch.where((high - low).isinf(), 0.5, 1.0).to(x.dtype)
        span = high * shrink - low * shrink
        codes = ((x * shrink - low * shrink) * (levels / (span + format.epsilon))).round().to(torch.uint8)
        scale, bias = span / levels / shrink, low
    else:
        scale = x.new_full((), format.element.max) / (torch.maximum(high, -low) + format.epsilon)
        codes, bias = reference.encode(x * scale, format.element), torch.zeros_like(scale)
    trailer = torch.cat([torch.where(finite, scale, torch.nan), bias], -1).contiguous().view(torch.uint8)
    padding = out.shape[-1] - TRAILER_BYTES - x.shape[-1]
    out.copy_(torch.cat([F.pad(codes, (0, padding)), trailer], -1))


def decode(q: Tensor, out: Tensor, format: RowFormat) -> None:
    """Decode into `out`, saturating to its dtype. A row with an invalid scale or bias becomes NaN."""
    codes = q[..., : out.shape[-1]]
    trailer = q[..., -TRAILER_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    scale, bias = trailer[..., :1], trailer[..., 1:]
    if format.element is None:
        values, valid = _fused_multiply_add(codes, scale, bias), scale.isfinite() & bias.isfinite()
    else:
        # FBGEMM decodes codes above max_code as finite values, though its encoder never writes them.
        element = dataclasses.replace(format.element, max_code=0x7F)
        values, valid = reference.decode(codes, element) / scale, scale.isfinite() & (scale != 0)
    limit = torch.finfo(out.dtype).max
    out.copy_(torch.where(valid, values.clamp(-limit, limit), torch.nan))
