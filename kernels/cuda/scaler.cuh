// Block scales as 16-bit factors, for the tensor-core product.
//
// A weight is a tiny value (see decoder.cuh) times one factor, which has to stay in the dtype's range whatever the
// scale is. So each row of the weight has a gain, a power of two that goes into its factors and comes out of its sums
// at the end. When a scale is too large for the gain, the gain and the sums so far shrink, as in an online softmax.
// bfloat16 starts at the gain that gives true values, and seldom leaves it. float16 starts high and so follows the
// largest scale of the row: a weight is off by about 2^-22 of what that scale can hold, be it 1e-9 or 1e9.
#pragma once

#include "decoder.cuh"
#include "tensor_cores.cuh"

namespace mxq {

struct Scaler {
  // Two scale bytes become bfloat16 as codes do.
  uint32_t selector, multiplier, mask;
  Pair unit, floor;
  int32_t nan;  // the magnitude that a NaN byte turns into
  Pair first_gain, ceiling;
  int32_t top, shrink;  // the largest exponent of a factor; the decoder's

  Scaler(const mxq_format& format, int32_t dtype) : shrink(Decoder(element(format.element), dtype).shrink) {
    const Element e = element(format.element);
    const bool half = dtype == MXQ_FLOAT16;
    top = half ? lesser(15, 29 - e.emax() - e.bias) : 127;
    const int32_t gain = half ? 60 : shrink;
    constexpr Pair kThreeQuarters = 0x00600060;  // as a mantissa
    selector = format.block_size < kPiece ? 0x9180 : 0x8080;
    // e8m0's bytes are exponents, except that byte 0 stands for a subnormal.
    multiplier = 1 << 7, mask = 0x7F807F80, unit = bf16_power(0), floor = 0x00400040, nan = 0x7F80;
    first_gain = bf16_power(gain), ceiling = bf16_power(top) | kThreeQuarters;
    if (format.scale_type == MXQ_SCALE_ROW) {
      mask = 0, floor = bf16_power(0), first_gain = bf16_power(lesser(gain, top));
    } else if (format.scale_type == MXQ_SCALE_E4M3) {
      // All of e4m3 fits under one gain, and only NaN, which reads as 480, is above 448 = 1.75 * 2^8.
      const Decoder bytes(element(kE4M3), MXQ_BFLOAT16);
      multiplier = bytes.multiplier, mask = bytes.mask, unit = bf16_power(bytes.shrink), floor = 0xFF80FF80;
      nan = 0x43F0, first_gain = bf16_power(lesser(gain, top - 8));
      ceiling = bf16_power(lesser(gain + 8, top)) | kThreeQuarters;
    }
  }

  // The scales of the two halves of a piece, whose one or two bytes start at byte `first` of `word`.
  MXQ_DEVICE Pair scales(uint32_t word, uint32_t first) const {
    return bf16::max(bf16::multiply(permute(word, 0, selector + 0x1111 * first) * multiplier & mask, unit), floor);
  }

  // Lowers `gain` to suit scales of magnitudes up to `largest`, and returns what the sums must be multiplied by.
  // The four lanes of a row agree on it, so the whole warp must call this.
  MXQ_DEVICE float lower(Pair& gain, Pair largest) const {
    const int32_t bits = reduce_max(greater(largest & 0xFFFF, largest >> 16), 4);
    const int32_t before = exponent_of(gain), after = greater(lesser(top - exponent_of(bits), before), -126);
    gain = bf16_power(after);
    return as_float(bits >= nan ? kNanBits : greater(127 + after - before, 0) << 23);
  }

  // What turns sums under this gain into true ones.
  MXQ_DEVICE float restore(Pair gain) const { return first_bf16(bf16_power(lesser(shrink - exponent_of(gain), 127))); }

  static MXQ_DEVICE int32_t exponent_of(Pair pair) { return int32_t(pair >> 7 & 0xFF) - 127; }
};

}  // namespace mxq
