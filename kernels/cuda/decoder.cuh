// Codes to pairs of 16-bit floats. Only their width is a constant, so one kernel serves all elements of that width.
#pragma once

#include "tiles.cuh"

namespace mxq {

// The codes of a piece, as a little-endian stream of bits.
template <int kBits>
struct PieceCodes {
  uint32_t words[kBits];

  // A piece is aligned to 16 bytes, except that every other piece of 6-bit codes starts 8 bytes later.
  static MXQ_DEVICE PieceCodes at(const uint8_t* from) {
    if constexpr (kBits == 4) {
      const uint4 a = load<uint4>(from);
      return {{a.x, a.y, a.z, a.w}};
    } else if constexpr (kBits == 8) {
      const uint4 a = load<uint4>(from), b = load<uint4>(from + 16);
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    } else {
      const uint32_t late = reinterpret_cast<uintptr_t>(from) & 8;
      const uint4 a = load<uint4>(from + late);
      const uint2 b = load<uint2>(from + 16 - 2 * late);
      return {{a.x, a.y, a.z, a.w, b.x, b.y}};
    }
  }

  // What `at(from)` loaded, put in order. This is a step of its own because it waits for the loads.
  MXQ_DEVICE PieceCodes in_order(const uint8_t* from) const {
    const bool late = kBits == 6 && reinterpret_cast<uintptr_t>(from) & 8;
    PieceCodes codes;
#pragma unroll
    for (int i = 0; i < kBits; ++i) codes.words[i] = late ? words[(i + kBits - 2) % kBits] : words[i];
    return codes;
  }

  // The stream moves left by 0 to 6 bits to put code i at the top of a byte. These say which byte, and give its word.
  static MXQ_DEVICE constexpr int byte_of(int i) { return ((i + 1) * kBits - 1) / 8; }

  MXQ_DEVICE uint32_t word_of(int i) const {
    const int word = byte_of(i) / 4, shift = -(i + 1) * kBits & 7;
    const bool straddles = i * kBits / 32 != word;
    return words[word] << shift | (straddles ? words[word - 1] >> (32 - shift) : 0);
  }
};

// 2^exponent in bfloat16, twice.
MXQ_INLINE constexpr Pair bf16_power(int32_t exponent) { return uint32_t(127 + exponent) * 0x00800080; }

// A code at the top of a byte is sign-extended to a half, moved to where the element's subnormals are the dtype's, and
// masked. For e2m1 in bfloat16, `seem....` becomes `s000000e em000000`. Such a "tiny" value is exact, and too small by
// 2^shrink. int8 takes the same steps as the unsigned number code + 128, and `offset` takes the 128 away again.
struct Decoder {
  uint32_t multiplier, mask, flip;
  Pair offset;  // tiny; -0 for floats
  int32_t shrink;
  uint32_t overflow, infinity;  // what carries a byte that is not finite into its sign bit; the dtype's exponent bits

  Decoder(const Element& e, int32_t dtype) {
    constexpr uint32_t kBoth = 0x00010001, kSigns = 0x8000 * kBoth;
    const int32_t mbits = dtype == MXQ_FLOAT16 ? 10 : 7, bias = dtype == MXQ_FLOAT16 ? 15 : 127;
    if (e.twos_complement) {
      multiplier = 1 << (mbits - 7), mask = 0xFF * multiplier * kBoth, flip = 0x80 * multiplier * kBoth;
      shrink = bias;
    } else {
      multiplier = 1 << (mbits - 7 + e.ebits), mask = kSigns | (e.magnitude_mask() << (mbits - e.mbits)) * kBoth;
      flip = 0, shrink = bias - e.bias;
    }
    offset = kSigns | flip;
    overflow = (e.magnitude_mask() - e.max_code) * 0x01010101;
    infinity = (0x7FFF >> mbits << mbits) * kBoth;
  }

  // Values 2i and 2i + 1 of a piece. Codes that are not finite give Inf and NaN.
  template <int kBits>
  MXQ_DEVICE Pair tiny(const PieceCodes<kBits>& codes, int i) const {
    const int first = codes.byte_of(2 * i) % 4, second = codes.byte_of(2 * i + 1) % 4;
    const uint32_t word = codes.word_of(2 * i), selector = 0x0011 * first + 0x1100 * second;
    const Pair pair = permute(word, codes.word_of(2 * i + 1), selector + 0xC480) * multiplier & mask;
    if (kBits != 8) return pair;
    return (pair ^ flip) | (permute((word & 0x7F7F7F7F) + overflow, 0, selector + 0x8888) & infinity);
  }
};

}  // namespace mxq
