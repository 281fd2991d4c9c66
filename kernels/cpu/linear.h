// The fused matmul chooses a path by the weight's element type and the number of rows of activations:
//
//                           few rows (linear_stream.h)          many rows (linear_panels.h)
//   e2m1, e2m3 and int8     PackedStream, IntegerActivations    IntegerPanels, given kFastIntegerDots
//   other elements          PackedStream, FloatActivations      FloatPanels
//   dense weights           DenseStream                         FloatPanels
//
// Each output is summed by one thread, in the order of its inputs, so the thread count changes no bit of it.
#pragma once

#include "linear_panels.h"
#include "linear_stream.h"

template <int kElement, int kGroup, Arithmetic kForStreams, Arithmetic kForPanels>
int32_t multiply_integers(const Product& product) {
  if (product.call.rows <= kMostStreamRows)
    return multiply_streaming<PackedStream<kElement, kGroup, IntegerActivations<kForStreams, kGroup>>>(product);
  if constexpr (kFastIntegerDots) return multiply_panels<IntegerPanels<kForPanels, kGroup>>(product);
  return MXQ_NOT_FUSED;
}

// Chooses the fast path for a packed weight, if it has one.
template <int kElement, int kGroup>
int32_t multiply_packed(const Product& product) {
  if constexpr (!ByteCoding(element(kElement)).is_integer) {
    if (product.call.rows > kMostStreamRows) return MXQ_NOT_FUSED;
    return multiply_streaming<PackedStream<kElement, kGroup, FloatActivations<kElement, kGroup>>>(product);
  } else if constexpr (!fits_dot8(kElement)) {
    return multiply_integers<kElement, kGroup, kWords, kWords>(product);
  } else {
    // A panel widens its weights once for many rows, which then need one total and not two.
    return product.rounding.is_int8() ? multiply_integers<kElement, kGroup, kOneByte, kOneByte>(product)
                                      : multiply_integers<kElement, kGroup, kTwoBytes, kWords>(product);
  }
}

// The matrices must have the same inputs and formats.
int32_t multiply_together(const mxq_context& context, const Projection* calls, int count) {
  const Linear& call = calls[0];
  const Blocks b(Weights::packed(call), call.outputs, call.inputs);
  const mxq_format* const a = call.activations;
  if (call.rows == 0) return MXQ_OK;
  if (b.format.interleaved || call.inputs == 0) return MXQ_NOT_FUSED;
  if (a && (a->scale_type == MXQ_SCALE_ROW || a->scale_rule >= MXQ_STOCHASTIC || a->interleaved || a->reciprocal ||
            a->rowwise || a->block_size != b.size || a->hadamard != b.format.hadamard))
    return MXQ_NOT_FUSED;
  Product product = {context, calls, count, call, b, {a, 1}};
  if (a && a->scale_type == MXQ_SCALE_E4M3) {
    const mxq_dense x = {const_cast<void*>(call.x), call.rows, call.inputs, 1, call.dtype};
    const Blocks blocks({a, nullptr, nullptr, nullptr}, call.rows, call.inputs);
    MXQ_TRY(find_tensor_scale(context, x, blocks, nullptr, &product.rounding.tensor_scale));
  }

  // A faster path may refuse the activations. Float panels take any.
  int32_t status = MXQ_NOT_FUSED;
  if (!call.dense.data) {
    with_constant<kElementCount>(b.format.element, [&](auto e) {
      status = b.size == 16 ? multiply_packed<e, 16>(product) : multiply_packed<e, 32>(product);
    });
  } else if (call.rows <= kMostDenseStreamRows) {
    status = with_dtype(call.dense.dtype,
                        [&](auto zero) { return multiply_streaming<DenseStream<decltype(zero)>>(product); });
  }
  return status == MXQ_NOT_FUSED ? multiply_panels<FloatPanels>(product) : status;
}

int32_t linear(const mxq_context& context, const Linear& call) {
  const Projection projection = {call};
  expect_writes(call.out, call.rows * call.outputs * size_of(call.dtype));
  return call.outputs ? multiply_together(context, &projection, 1) : MXQ_OK;
}

// `linear` for a caller outside any team. In a team, the threads start once for all of its loops, and each takes
// neighbouring rows of the weight, so that what it prefetches is its own.
int32_t linear_as_team(const mxq_context& context, const Linear& call) {
  if (double(call.rows) * call.inputs * call.outputs <= 4 * kWorthAThread) return linear(context, call);
  return as_team(context, [&] { return linear(context, call); });
}
