// What the tiled cast and the row cast share: finding the largest of 16-bit values, and rounding magnitudes to codes.
#pragma once

#include "../common/scales.h"
#include "dense.cuh"

namespace mxq {

// Rounds magnitudes to codes with `fraction` more bits after the point.
struct Encoder {
  float largest;
  uint32_t lowest_binade, binade_step, addend;
  float guard, to_tiny, tiny_guard;
  uint32_t to_top_byte;
  // Goes under the noise, and makes up for the one unit that `guard` can take from e5m2's 2^15.
  uint32_t nudge = 0x80;

  Encoder(const Element& e, int32_t fraction)
      : largest(as_float(e.max_bits())),
        lowest_binade(128 - e.bias),
        binade_step((1 << 23) + (1 << (e.mbits + fraction))),
        addend(((23 - e.mbits - fraction) << 23) - (lowest_binade << (e.mbits + fraction))),
        guard(ldexpf(1, 1 - e.bias - e.mbits + 23 - kNoiseBits)),
        to_tiny(ldexpf(1, e.bias - 127)),
        tiny_guard(-guard * to_tiny),
        to_top_byte(2 << e.mbits) {}

  // `code_position` of a clipped magnitude, with a multiplication in place of its shifts.
  MXQ_DEVICE uint32_t position(float magnitude) const {
    const float m = fminf(magnitude, largest);
    return as_uint(m + as_float(greater(as_uint(m) >> 23, lowest_binade) * binade_step + addend));
  }

  // A shorter way for a clipped 16-bit value under a power of two, which leaves the code in the top byte. Such a value
  // needs rounding only far below the smallest code, and adding `guard` does that. In `to_tiny` times its size, the
  // element's subnormals are float32's, so its bits are the code and its fraction.
  MXQ_DEVICE uint32_t exact_position(float magnitude, float multiplier) const {
    return as_uint(fmaf(fmaf(magnitude, multiplier, guard), to_tiny, tiny_guard)) * to_top_byte;
  }
};

// The bits of the largest magnitude, as float32. float16's bits order as bfloat16's do, with NaN on top.
template <int kCount>
MXQ_DEVICE int32_t amax_of(const Pair* pairs, int32_t dtype) {
  Pair largest = bf16::abs(pairs[0]);
#pragma unroll
  for (int i = 1; i < kCount; ++i) largest = bf16::max(largest, bf16::abs(pairs[i]));
  return magnitude_bits(widen(greater(largest & 0x7FFF, largest >> 16 & 0x7FFF), dtype));
}

// Byte `byte` of each of four words.
MXQ_DEVICE uint32_t gather(const uint32_t (&words)[4], int byte) {
  const uint32_t selector = 0x40 + 0x11 * byte;
  return permute(permute(words[0], words[1], selector), permute(words[2], words[3], selector), 0x5410);
}

// 0xFF in each byte whose value is negative, for the four values of two pairs.
MXQ_DEVICE uint32_t negative_bytes(Pair first, Pair second) { return permute(first, second, 0xFDB9); }

// The largest `value` of the thread block, in every thread. All threads must call it, and only once.
MXQ_DEVICE int32_t block_max(int32_t value) {
  __shared__ int32_t of_warp[kWarps];
  value = reduce_max(value, kWarp);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
#pragma unroll
  for (const int32_t other : of_warp) value = greater(value, other);
  return value;
}

}  // namespace mxq
