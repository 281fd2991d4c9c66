// The primitives of isa_portable.cpp for AVX-512 with VBMI and VNNI: Ice Lake, Zen 4 and later.
#include "x86.h"

MXQ_USE_INSTRUCTION(lesser, 64, _mm512_min_ps)
MXQ_USE_INSTRUCTION(greater, 64, _mm512_max_ps)

namespace mxq::avx512 {
namespace {

constexpr int kBytes = 64;
#include "types.h"

constexpr int kTileRows = 6, kTileVectors = 4;
constexpr bool kFastIntegerDots = true;

using Raw = __m512i;

MXQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
MXQ_INLINE I32 widen(const uint8_t* from) { return I32(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
MXQ_INLINE I32 widen(const uint16_t* from) { return I32(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
MXQ_INLINE I32 widen(const int8_t* from) { return I32(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
MXQ_INLINE I32 widen(const int16_t* from) { return I32(_mm512_cvtepi16_epi32(load<__m256i>(from))); }

MXQ_INLINE I8 narrow(const I32 (&v)[4]) {
  // Packing works within 128-bit quarters; the permutation puts their words back in order.
  const Raw bytes =
      _mm512_packs_epi16(_mm512_packs_epi32(Raw(v[0]), Raw(v[1])), _mm512_packs_epi32(Raw(v[2]), Raw(v[3])));
  return I8(_mm512_permutexvar_epi32(Raw(I32{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}), bytes));
}

MXQ_INLINE I8 narrow(I16 a, I16 b) {
  return I8(_mm512_permutexvar_epi64(Raw{0, 2, 4, 6, 1, 3, 5, 7}, _mm512_packs_epi16(Raw(a), Raw(b))));
}

MXQ_INLINE F32 load_half(const uint16_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
MXQ_INLINE void store_half(uint16_t* to, F32 x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
MXQ_INLINE U8 lookup(U8 table, U8 index) { return U8(_mm512_shuffle_epi8(Raw(table), Raw(index))); }
MXQ_INLINE F32 lookup(const float (&table)[16], I32 index) {
  return _mm512_permutexvar_ps(Raw(index), load<F32>(table));
}

MXQ_INLINE U8 load_6_bits(const uint8_t* from) {
  // Each 64 bits get six bytes, and each of their bytes then takes the bits from 0, 6, ... 42 on.
  constexpr int64_t kSix = 0x0606060606060606, kFirst = 0x0505050403020100;
  const Raw sixes = _mm512_permutexvar_epi8(kFirst + kSix * Raw{0, 1, 2, 3, 4, 5, 6, 7}, load<Raw>(from));
  return U8(_mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x2A241E18120C0600), sixes));
}

template <int kBits>
MXQ_INLINE U8 lookup_codes(const uint8_t (&table)[64], U8 codes) {
  return U8(_mm512_permutexvar_epi8(Raw(codes), load<Raw>(table)));
}

using Partial = I32;

MXQ_INLINE I32 dot16(I32 sum, I32 a, I32 b) { return I32(_mm512_dpwssd_epi32(Raw(sum), Raw(a), Raw(b))); }
MXQ_INLINE Partial dot8(Partial sum, I32 a, I32 b) { return I32(_mm512_dpbusd_epi32(Raw(sum), Raw(a), Raw(b))); }
MXQ_INLINE Partial dot8(Partial sum, I32 a, const int32_t* b) {
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(*b));  // GCC 12 would broadcast by another instruction
  return sum;
}
MXQ_INLINE I32 finish8(Partial sum, int factor = 1) { return sum * factor; }

#include "algorithms.h"

}  // namespace
}  // namespace mxq::avx512

const mxq::Kernels mxq::kAvx512 = avx512::kKernels;
