// The primitives of isa_portable.cpp for AVX2 with FMA and F16C.
#include "x86.h"

MXQ_USE_INSTRUCTION(lesser, 32, _mm256_min_ps)
MXQ_USE_INSTRUCTION(greater, 32, _mm256_max_ps)

namespace mxq::avx2 {
namespace {

constexpr int kBytes = 32;
#include "types.h"

constexpr int kTileRows = 6, kTileVectors = 2;
constexpr bool kFastIntegerDots = true;

using Raw = __m256i;

MXQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
MXQ_INLINE I32 widen(const uint8_t* from) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
MXQ_INLINE I32 widen(const uint16_t* from) { return I32(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
MXQ_INLINE I32 widen(const int8_t* from) { return I32(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
MXQ_INLINE I32 widen(const int16_t* from) { return I32(_mm256_cvtepi16_epi32(load<__m128i>(from))); }

MXQ_INLINE I8 narrow(const I32 (&v)[4]) {
  // Packing works within 128-bit halves; the permutation puts their words back in order.
  const Raw bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(Raw(v[0]), Raw(v[1])), _mm256_packs_epi32(Raw(v[2]), Raw(v[3])));
  return I8(_mm256_permutevar8x32_epi32(bytes, Raw(I32{0, 4, 1, 5, 2, 6, 3, 7})));
}

MXQ_INLINE I8 narrow(I16 a, I16 b) { return I8(_mm256_permute4x64_epi64(_mm256_packs_epi16(Raw(a), Raw(b)), 0xD8)); }
MXQ_INLINE F32 load_half(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MXQ_INLINE void store_half(uint16_t* to, F32 x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

MXQ_INLINE U8 lookup(U8 table, U8 index) { return U8(_mm256_shuffle_epi8(Raw(table), Raw(index))); }
MXQ_INLINE F32 lookup(const float (&table)[16], I32 index) {
  return F32(U32(_mm256_permutevar8x32_ps(load<F32>(table), Raw(index))) | (U32(index & 8) << 28));
}

MXQ_INLINE U8 load_6_bits(const uint8_t* from) {
  const U8 stream =
      U8(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(from)), load<__m128i>(from + 12), 1));
  // Each 16 bits get two codes, in bits 0 to 11 or 4 to 15. The factors move all of them to bits 4 to 15.
  const U8 pairs = lookup(stream, U8(0x02010100 + 0x03030303 * I32{0, 1, 2, 3, 0, 1, 2, 3}));
  const U16 top = U16(pairs) * U16(splat<I32>(0x10010));
  return U8(_mm256_blendv_epi8(Raw(top >> 4), Raw(top >> 2), _mm256_set1_epi16(-0x100)));
}

template <int kBits>
MXQ_INLINE U8 lookup_codes(const uint8_t (&table)[64], U8 codes) {
  const auto entries = [&](int first) { return U8(_mm256_broadcastsi128_si256(load<__m128i>(table + first))); };
  if (kBits == 4) return lookup(entries(0), codes & 15);
  // The magnitude is looked up in two tables. A negative index gives zero, so the second counts only from code 16 on.
  const U8 index = codes & 31, zero = splat<U8>(table[0]);
  const U8 magnitude = lookup(entries(0) - zero, index) + lookup(entries(16) - entries(0), index - 16);
  return U8(_mm256_sign_epi8(Raw(magnitude), Raw(U16(codes) << 2))) + zero;
}

// Keeps the compiler from regrouping a chain of integer sums into a tree, which needs more registers than there are.
template <class V>
MXQ_INLINE V in_order(V sum) {
  asm("" : "+x"(sum));
  return sum;
}

using Partial = U16;

MXQ_INLINE I32 dot16(I32 sum, I32 a, I32 b) { return in_order(sum + I32(_mm256_madd_epi16(Raw(a), Raw(b)))); }
MXQ_INLINE Partial dot8(Partial sum, I32 a, I32 b) { return in_order(sum + U16(_mm256_maddubs_epi16(Raw(a), Raw(b)))); }
MXQ_INLINE Partial dot8(Partial sum, I32 a, const int32_t* b) { return dot8(sum, a, splat<I32>(*b)); }
MXQ_INLINE I32 finish8(Partial sum, int factor = 1) { return dot16(I32{}, I32(sum), splat<I32>(factor * 0x10001)); }

#include "algorithms.h"

}  // namespace
}  // namespace mxq::avx2

const mxq::Kernels mxq::kAvx2 = avx2::kKernels;
