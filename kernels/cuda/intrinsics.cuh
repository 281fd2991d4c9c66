// The architecture-specific instructions of all kernels; the product's own are in tensor_cores.cuh. Under each is the
// portable twin that the tests' host build runs in its place, as sm_75 does where it lacks the instruction.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include "../common/codes.h"

#define MXQ_DEVICE __device__ __forceinline__

namespace mxq {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// Two 16-bit floats. The first is in the low half.
using Pair = uint32_t;

MXQ_INLINE bool aligned(const void* address, int bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

// One access to global memory, which faults unless it is aligned to T. No thread of the launch may write what it loads.
template <class T>
MXQ_DEVICE T load(const void* address) {
#ifdef __CUDACC__
  return __ldg(static_cast<const T*>(address));
#else
  T value;
  memcpy(&value, shim::checked(address, sizeof value), sizeof value);
  return value;
#endif
}

template <class T>
MXQ_DEVICE void store(void* address, T value) {
#ifdef __CUDACC__
  *static_cast<T*>(address) = value;
#else
  memcpy(shim::checked(address, sizeof value), &value, sizeof value);
#endif
}

MXQ_DEVICE void prefetch_l2([[maybe_unused]] const void* address) {
#ifdef __CUDACC__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Nibble i of `selector` picks byte i of the result from the eight of (a, b). With 8 added it spreads that byte's sign.
MXQ_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDACC__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
#else
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = (selector & 4 ? b : a) >> 8 * (selector & 3);
    result |= uint32_t(selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
#endif
  return result;
}

MXQ_DEVICE float first_bf16(Pair pair) { return as_float(pair << 16); }
MXQ_DEVICE float second_bf16(Pair pair) { return as_float(pair & 0xFFFF0000u); }

// Conversions round to nearest even, and overflow to Inf.
MXQ_DEVICE Pair to_bf16(float first, float second) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  return result;
#else
  const auto narrow = [](float x) { return x != x ? 0x7FFF : (as_uint(x) + 0x7FFF + (as_uint(x) >> 16 & 1)) >> 16; };
  return narrow(first) | narrow(second) << 16;
#endif
}

#ifndef __CUDACC__
constexpr Element kHalf = {5, 10, 15, 0x7BFF, true};
#endif

MXQ_DEVICE Pair to_f16(float first, float second) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  return result;
#elif defined(__CUDACC__)
  uint16_t low, high;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low) : "f"(first));
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high) : "f"(second));
  return low | uint32_t(high) << 16;
#else
  const auto narrow = [](float x) -> uint32_t {
    return x != x ? 0x7FFF : with_sign(code_position<0>(lesser(fabsf(x), 65536.f), kHalf) & 0x7FFF, x, kHalf);
  };
  return narrow(first) | narrow(second) << 16;
#endif
}

MXQ_DEVICE float from_f16(uint16_t bits) {
#ifdef __CUDACC__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
#else
  return decode(int32_t(bits), kHalf);
#endif
}

// `saturate` in two instructions.
MXQ_DEVICE float clamp(float x, float limit) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-limit));
  return x;
#else
  return saturate(x, limit);
#endif
}

// Arithmetic on pairs of bfloat16. It keeps subnormals, and the minimum and maximum keep NaN.
namespace bf16 {

// `value` twice. It must be exact in bfloat16.
MXQ_DEVICE Pair both(float value) { return as_uint(value) | as_uint(value) >> 16; }

// The twin rounds twice, which is the same wherever float32 holds the result or it lies far from a tie.
MXQ_DEVICE Pair fma(Pair a, Pair b, Pair c) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  return to_bf16(first_bf16(a) * first_bf16(b) + first_bf16(c), second_bf16(a) * second_bf16(b) + second_bf16(c));
#endif
}

MXQ_DEVICE Pair multiply(Pair a, Pair b) { return fma(a, b, both(-0.f)); }

MXQ_DEVICE Pair abs(Pair a) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("abs.bf16x2 %0, %1;" : "=r"(result) : "r"(a));
  return result;
#else
  return a & 0x7FFF7FFF;
#endif
}

MXQ_DEVICE Pair min(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("min.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
#else
  const auto pick = [](float x, float y) { return as_uint(x != x ? x : lesser(x, y)); };
  return pick(first_bf16(a), first_bf16(b)) >> 16 | pick(second_bf16(a), second_bf16(b));
#endif
}

MXQ_DEVICE Pair max(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 800
  Pair result;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
#else
  return min(a ^ 0x80008000u, b ^ 0x80008000u) ^ 0x80008000u;
#endif
}

}  // namespace bf16
}  // namespace mxq
