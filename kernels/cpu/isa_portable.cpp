// The primitives in plain C++, on 16-byte vectors that the compiler maps to whatever the machine has.
// This file is also their specification.
#include "isa.h"

namespace mxq::portable {
namespace {

constexpr int kBytes = 16;
#include "types.h"

// The matmul keeps kTileRows x kTileVectors accumulators in registers.
constexpr int kTileRows = 4, kTileVectors = 2;

// Whether dot16 multiplies faster than mul_add. If not, many rows of activations are multiplied as float32.
constexpr bool kFastIntegerDots = false;

// Lane i of the result is lane(i).
template <class V, class Lane>
MXQ_INLINE V each(Lane lane) {
  V v;
  for (size_t i = 0; i < kBytes / sizeof v[0]; ++i) v[i] = lane(i);
  return v;
}

// a * b + c, with one rounding or two.
MXQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

// kLanes integers from memory: uint8_t, int8_t, uint16_t or int16_t.
template <class T>
MXQ_INLINE I32 widen(const T* from) {
  return I32{from[0], from[1], from[2], from[3]};
}

// The lanes of the vectors in order, saturated to signed bytes.
MXQ_INLINE I8 narrow(const I32 (&v)[4]) {
  return each<I8>([&](int i) { return lesser(greater(v[i / kLanes][i % kLanes], -128), 127); });
}

MXQ_INLINE I8 narrow(I16 a, I16 b) {
  return each<I8>([&](int i) { return lesser<int>(greater<int>(i < 8 ? a[i % 8] : b[i % 8], -128), 127); });
}

// kLanes float16 values from memory, and to it with ties to even.
MXQ_INLINE F32 load_half(const uint16_t* from) {
  constexpr Element kHalf = {5, 10, 15, 0x7BFF, true};
  return decode(widen(from), kHalf);
}

MXQ_INLINE void store_half(uint16_t* to, F32 x) {
  constexpr Element kHalf = {5, 10, 15, 0x7BFF, true};
  const I32 magnitude = magnitude_bits(x);
  const I32 code = code_position<0>(lesser(as_float(magnitude), splat<F32>(65536.f)), kHalf) & 0x7FFF;
  const I32 half = with_sign(magnitude > kInfBits ? splat<I32>(0x7E00) : code, x, kHalf);
  for (int i = 0; i < kLanes; ++i) to[i] = half[i];
}

// table[index[i]], for indices below 16. The byte table repeats every 16 bytes; the float table's second half is
// its first, negated.
MXQ_INLINE U8 lookup(U8 table, U8 index) {
  return each<U8>([&](int i) { return table[index[i]]; });
}

MXQ_INLINE F32 lookup(const float (&table)[16], I32 index) {
  return each<F32>([&](int i) { return table[index[i]]; });
}

// The next two work a byte at a time. Inlining them would only lengthen the build.

// A byte for each code of a little-endian stream of 6-bit ones, with anything in its upper two bits. It may read kBytes
// bytes.
__attribute__((noinline)) U8 load_6_bits(const uint8_t* from) {
  return each<U8>([&](int i) { return (from[i * 6 / 8] | from[i * 6 / 8 + 1] << 8) >> (i * 6 % 8); });
}

// The table's entry for the low kBits of each byte. The table repeats after 2^kBits entries. Codes that differ only
// in their top bit, the sign, have entries equally far above and below table[0].
template <int kBits>
__attribute__((noinline)) U8 lookup_codes(const uint8_t (&table)[64], U8 codes) {
  return each<U8>([&](int i) { return table[codes[i] % 64]; });
}

// Adds the dot product of each lane's two signed 16-bit halves.
MXQ_INLINE I32 dot16(I32 sum, I32 a, I32 b) {
  const auto low = [](I32 v) { return I32(U32(v) << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
}

// dot8's sums. They are either I32, or two wrapping 16-bit sums in each lane, of two bytes' products each.
using Partial = U16;

// Adds the dot product of each lane's four bytes, unsigned in `a` and signed in `b`.
MXQ_INLINE Partial dot8(Partial sum, I32 a, I32 b) {
  return sum + (U16(a) & 0xFF) * U16(I16(U16(b) << 8) >> 8) + (U16(a) >> 8) * U16(I16(b) >> 8);
}

// The same with one word from memory in each lane of `b`.
MXQ_INLINE Partial dot8(Partial sum, I32 a, const int32_t* b) { return dot8(sum, a, splat<I32>(*b)); }

// A partial sum's value, times a factor of at most 256.
MXQ_INLINE I32 finish8(Partial sum, int factor = 1) { return dot16(I32{}, I32(sum), splat<I32>(factor * 0x10001)); }

#include "algorithms.h"

}  // namespace
}  // namespace mxq::portable

const mxq::Kernels mxq::kPortable = portable::kKernels;
