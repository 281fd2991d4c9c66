// The primitives of isa_portable.cpp for NEON, as every 64-bit Arm processor has it.
#include <arm_neon.h>

#include "isa.h"

namespace mxq::neon {
namespace {

constexpr int kBytes = 16;
#include "types.h"

constexpr int kTileRows = 5, kTileVectors = 4;
constexpr bool kFastIntegerDots = false;

MXQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
MXQ_INLINE I32 widen(const uint16_t* from) { return I32(vmovl_u16(vld1_u16(from))); }
MXQ_INLINE I32 widen(const int16_t* from) { return vmovl_s16(load<int16x4_t>(from)); }

MXQ_INLINE I32 widen(const int8_t* from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }

MXQ_INLINE I32 widen(const uint8_t* from) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

MXQ_INLINE I8 narrow(const I32 (&v)[4]) {
  return vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(v[0]), v[1])), vqmovn_high_s32(vqmovn_s32(v[2]), v[3]));
}

MXQ_INLINE I8 narrow(I16 a, I16 b) { return vqmovn_high_s16(vqmovn_s16(a), b); }
MXQ_INLINE F32 load_half(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
MXQ_INLINE void store_half(uint16_t* to, F32 x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
MXQ_INLINE U8 lookup(U8 table, U8 index) { return vqtbl1q_u8(table, index); }

// The positions of the four bytes of each indexed float.
MXQ_INLINE U8 float_bytes(I32 index) { return U8(index * 0x04040404 + 0x03020100); }

MXQ_INLINE F32 lookup(const float (&table)[16], I32 index) {
  return F32(vqtbl4q_u8(load<uint8x16x4_t>(table), float_bytes(index)));
}

MXQ_INLINE U8 load_6_bits(const uint8_t* from) {
  // Each 16 bits get two codes, in bits 0 to 11 or 4 to 15.
  const U8 pairs = lookup(load<U8>(from), U8(0x02010100 + 0x03030303 * I32{0, 1, 2, 3}));
  const U16 low = U16(pairs) >> U16(splat<I32>(0x40000));
  return U8(vsliq_n_u16(low, low >> 6, 8));
}

template <int kBits>
MXQ_INLINE U8 lookup_codes(const uint8_t (&table)[64], U8 codes) {
  return kBits == 4 ? lookup(load<U8>(table), codes & 15) : U8(vqtbl4q_u8(load<uint8x16x4_t>(table), codes & 63));
}

MXQ_INLINE I32 dot16(I32 sum, I32 a, I32 b) {
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(I16(a)), vget_low_s16(I16(b))), vmull_high_s16(I16(a), I16(b)));
}

using Partial = U16;

MXQ_INLINE Partial dot8(Partial sum, I32 a, I32 b) {
  // The unsigned operand holds e2m1 weights, which stay below 128.
  return sum + U16(vpaddq_s16(vmull_s8(vget_low_s8(I8(a)), vget_low_s8(I8(b))), vmull_high_s8(I8(a), I8(b))));
}

MXQ_INLINE Partial dot8(Partial sum, I32 a, const int32_t* b) { return dot8(sum, a, splat<I32>(*b)); }
MXQ_INLINE I32 finish8(Partial sum, int factor = 1) { return vpaddlq_s16(I16(sum)) * factor; }

#include "algorithms.h"

}  // namespace
}  // namespace mxq::neon

const mxq::Kernels mxq::kNeon = neon::kKernels;
