// The arithmetic of the tensor-core product, from sm_80 on. Under each instruction is its twin for the host build.
#pragma once

#include "../mxquant.h"
#include "intrinsics.cuh"

namespace mxq {

// One half of a pair, twice. The assembler folds this into the instruction that uses it.
MXQ_DEVICE Pair twice(Pair pair, bool first) {
#ifdef __CUDACC__
  Pair result;
  if (first) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a}; }" : "=r"(result) : "r"(pair));
  if (!first) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b}; }" : "=r"(result) : "r"(pair));
  return result;
#else
  return permute(pair, 0, first ? 0x1010 : 0x3232);
#endif
}

// a * b + c for pairs of a 16-bit dtype, with subnormals.
template <int32_t kDtype>
MXQ_DEVICE Pair fma_pairs(Pair a, Pair b, Pair c) {
  if (kDtype == MXQ_BFLOAT16) return bf16::fma(a, b, c);
#ifdef __CUDACC__
  Pair result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  const auto half = [&](int shift) { return from_f16(a >> shift) * from_f16(b >> shift) + from_f16(c >> shift); };
  return to_f16(half(0), half(16));
#endif
}

// A whole warp adds A[16, 16] B[8, 16]^T to C[16, 8]. Lane 4g + t holds quarter t of row g of B in b, the same quarter
// of rows g and g + 8 of A in (a[0], a[2]) and (a[1], a[3]), and columns 2t and 2t + 1 of those two rows of C.
template <int32_t kDtype>
MXQ_DEVICE void mma(const Pair (&a)[4], const Pair (&b)[2], float (&c)[4]) {
#ifdef __CUDACC__
#define MXQ_MMA(type)                                                                 \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kDtype == MXQ_BFLOAT16) {
    MXQ_MMA("bf16");
  } else {
    MXQ_MMA("f16");
  }
#undef MXQ_MMA
#else
  const Pair pairs[] = {a[0], a[2], a[1], a[3], b[0], b[1]};
  shim::Quarters quarters;
  for (int i = 0; i < 12; ++i) {
    const uint16_t bits = pairs[i / 2] >> i % 2 * 16;
    quarters.rows[i / 4][i % 4] = kDtype == MXQ_FLOAT16 ? from_f16(bits) : first_bf16(bits);
  }
  shim::mma(quarters, c);
#endif
}

}  // namespace mxq
