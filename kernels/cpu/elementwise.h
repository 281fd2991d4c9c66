// The small steps of a decoder layer, on rows of float32: norms, rotary embedding and activations.
#pragma once

#include "memory.h"

constexpr float kInfinity = __builtin_inff();

// e^x to about one ulp. It saturates above 88, and is 0 below -69, so that products with it do not turn subnormal.
MXQ_INLINE F32 exp(F32 x) {
  const F32 clamped = saturate(x, 88.f);
  // x = n * ln 2 + r. Adding 1.5 * 2^23 rounds n and leaves it in the low bits. ln 2 is split so that n * high is
  // exact.
  const F32 shifted = mul_add(clamped, splat<F32>(1.44269504f), splat<F32>(0x1.8p23f)), n = shifted - 0x1.8p23f;
  const F32 r = mul_add(n, splat<F32>(2.12194440e-4f), mul_add(n, splat<F32>(-0.693359375f), clamped));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  F32 series = splat<F32>(1.f / 5040);
  for (const float term : kTaylor) series = mul_add(series, r, splat<F32>(term));
  return x < -69.f ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

MXQ_INLINE float exp(float x) { return exp(splat<F32>(x))[0]; }

template <class F>
MXQ_INLINE F sigmoid(F x) {
  return 1.f / (1.f + exp(-x));
}

// out += factor * x
MXQ_INLINE void add_scaled(float* out, const float* x, float factor, int64_t length) {
  for (int64_t i = 0; i < length; i += kLanes) {
    const int64_t left = length - i;
    store_floats(out + i, mul_add(load_floats(x + i, left), splat<F32>(factor), load_floats(out + i, left)), left);
  }
}

// Up to kLanes values of any dtype, from `index` on.
MXQ_INLINE F32 load_values(const mxq_values& values, int64_t index, int64_t count) {
  return with_dtype(values.dtype, [&](auto zero) MXQ_LAMBDA {
    return load_floats(static_cast<const decltype(zero)*>(values.data) + index, count);
  });
}

// Applies an mxq_activation.
MXQ_INLINE F32 activation(int64_t kind, F32 x) {
  if (kind == MXQ_IDENTITY) return x;
  // GELU's (1 + tanh(u)) / 2 is sigmoid(2u), and tanh(x) is 2 sigmoid(2x) - 1.
  const F32 s = sigmoid(kind == MXQ_GELU_TANH ? x * (1.59576912f + 0.0713548163f * x * x)
                        : kind == MXQ_TANH    ? x + x
                                              : x);
  if (kind != MXQ_TANH) return kind == MXQ_SIGMOID ? s : x * s;
  const F32 square = x * x;  // Near zero, that difference would lose the low bits, and the series does not.
  return square < 0.01f ? x * (1.f + square * (-1.f / 3 + square * (2.f / 15))) : s + s - 1.f;
}

// RMSNorm, times `offset` plus the weight if there is one. `out` may be x.
void rms_norm(const float* x, const mxq_values& weight, float offset, float epsilon, float* out, int64_t length) {
  F32 squares = {};
  for (int64_t i = 0; i < length; i += kLanes) {
    const F32 value = load_floats(x + i, length - i);
    squares = mul_add(value, value, squares);
  }
  const float factor = 1.f / __builtin_sqrtf(sum_lanes(squares) / length + epsilon);
  for (int64_t i = 0; i < length; i += kLanes) {
    const int64_t left = length - i;
    const F32 normed = load_floats(x + i, left) * factor;
    store_floats(out + i, weight.data ? normed * (load_values(weight, i, left) + offset) : normed, left);
  }
}

// Rotates each pair (head[i], head[half + i]) by its angle.
MXQ_INLINE void apply_rotary(float* head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    const F32 a = load_floats(head + i, left), b = load_floats(head + half + i, left);
    const F32 c = load_floats(cos + i, left), s = load_floats(sin + i, left);
    store_floats(head + i, a * c - b * s, left);
    store_floats(head + half + i, b * c + a * s, left);
  }
}

// out = activation(gate) * up. `out` may be either.
void apply_gate(int64_t kind, const float* gate, const float* up, float* out, int64_t length) {
  for (int64_t i = 0, left = length; i < length; i += kLanes, left -= kLanes)
    store_floats(out + i, activation(kind, load_floats(gate + i, left)) * load_floats(up + i, left), left);
}

// A SwiGLU whose inputs are clamped, of `length` pairs (gate, up).
void clamped_swiglu(const float* pairs, float* out, int64_t length, float alpha, float limit) {
  for (int64_t i = 0; i < length; i += kLanes) {
    const int64_t left = 2 * (length - i), second = lesser<int64_t>(kLanes, left);
    const F32 a = load_floats(pairs + 2 * i, left), b = load_floats(pairs + 2 * i + second, left - second);
    const F32 gate = lesser(splat<F32>(limit), shuffle<every_other, 0>(a, b));
    const F32 up = saturate(shuffle<every_other, 1>(a, b), limit);
    store_floats(out + i, gate * sigmoid(gate * alpha) * (up + 1.f), length - i);
  }
}
