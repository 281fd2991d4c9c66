// Block maxima to scale bytes, and scale bytes to factors. Maxima come as float32 bits.
#pragma once

#include "../mxquant.h"
#include "codes.h"

namespace mxq {

// The element type whose range a cast fills.
MXQ_INLINE constexpr Element cast_element(const mxq_format& format) {
  Element e = element(format.element);
  if (format.q5_0) e.max_code = 0x0F;
  return e;
}

// Every rule adds something to the maximum's mantissa and keeps the exponent.
struct ScaleRule {
  int32_t increment, noise_mask, emax, cap;
};

MXQ_INLINE constexpr ScaleRule scale_rule(const Element& e, int32_t which) {
  const int32_t mantissa = (1 << 23) - 1, step = 1 << (23 - e.mbits);
  ScaleRule rule = {0, 0, e.emax(), 254 - e.emax()};
  if (which == MXQ_EVEN) rule.increment = step / 2;
  if (which == MXQ_CEIL) rule.increment = mantissa;
  if (which == MXQ_RCEIL) rule.increment = mantissa - (e.max_bits() & mantissa);
  if (which == MXQ_NEAREST) rule.increment = mantissa - 0x3504F3;  // the last mantissa below sqrt(2)
  if (which == MXQ_STOCHASTIC) rule.noise_mask = step - 1;
  return rule;
}

MXQ_INLINE constexpr ScaleRule scale_rule(const mxq_format& format) {
  const Element e = element(format.element);
  ScaleRule rule = scale_rule(e, format.scale_rule);
  if (format.fbgemm && e.mbits == 0) rule.emax = 3, rule.cap = 252;
  return rule;
}

// A block's stored byte, and what its elements are multiplied by. The byte of a non-finite block says so, but its
// multiplier means nothing: the caller writes a zero payload.
template <class I>
struct BlockScale {
  I byte;
  FloatOf<I> multiplier;
};

template <class I>
MXQ_INLINE FloatOf<I> decode_e8m0(I byte) {
  return as_float(byte == 255 ? splat<I>(kNanBits) : greater(byte << 23, splat<I>(1 << 22)));
}

template <class I>
MXQ_INLINE BlockScale<I> e8m0_scale(I amax, I noise, const ScaleRule& rule) {
  I bits = lesser(amax, splat<I>(kMaxBits));
  // Normalises the top binade of subnormals, which int8's byte 0 covers; smaller ones turn negative.
  bits += lesser(bits - (1 << 23), I{});
  const I exponent = (bits + rule.increment + (noise & rule.noise_mask)) >> 23;
  const I byte = lesser(greater(exponent - rule.emax, I{}), splat<I>(rule.cap));
  return {amax >= kInfBits ? splat<I>(255) : byte, as_float(greater((254 - byte) << 23, splat<I>(1 << 22)))};
}

// `amax` is the largest finite block maximum. The lower limit keeps multipliers, up to 64 / scale, finite.
MXQ_INLINE float tensor_scale_for(float amax, const Element& e) {
  return amax > 0 ? greater(amax / (as_float(e.max_bits()) * 448.f), 0x1p-120f) : 1.f;
}

// The next power of two. From 2^-12 on, an eighth of any e4m3 scale times it is exact in Q5_0's float16.
MXQ_INLINE float q5_0_tensor_scale(float least) {
  return as_float((as_int(greater(least, 0x1p-12f)) + 0x7FFFFF) & kInfBits);
}

// The order of the divisions decides ties, and is torchao's.
template <class I>
MXQ_INLINE BlockScale<I> e4m3_scale(I amax, float tensor_scale, bool round_up, const Element& e) {
  using F = FloatOf<I>;
  constexpr Element kScale = element(kE4M3);
  const F wanted = as_float(lesser(amax, splat<I>(kMaxBits))) / as_float(e.max_bits()) / tensor_scale;
  const I bits = as_int(greater(clip(wanted, kScale), splat<F>(0x1p-6f)));
  // The scale is a normal number, so it rounds on its bits.
  const I rounded = (bits + (round_up ? splat<I>(0xFFFFF) : 0x7FFFF + ((bits >> 20) & 1))) >> 20;
  const I byte = rounded - ((127 - kScale.bias) << 3);
  return {amax >= kInfBits ? splat<I>(0x7F) : byte, (1.f / tensor_scale) / as_float(rounded << 20)};
}

template <class I>
MXQ_INLINE FloatOf<I> decode_e4m3(I byte, FloatOf<I> tensor_scale, bool reciprocal) {
  constexpr Element kScale = element(kE4M3);
  return reciprocal ? decode(byte, kScale) / tensor_scale : decode(byte, kScale) * tensor_scale;
}

}  // namespace mxq
