// The products of a decoder, on float32 activations. Matrices that have the same input share its conversion and one
// parallel loop, and what follows a product happens as its outputs are stored.
#pragma once

#include "linear.h"

MXQ_INLINE bool same_format(const mxq_format* a, const mxq_format* b) {
  return a == b || (a && b && memcmp(a, b, sizeof *a) == 0);
}

// The calls have the same input, and a later one may use what an earlier one of the same size wrote.
int32_t project(const mxq_context& context, const Projection* calls, int count) {
  for (int first = 0, end = 0; first < count; first = end) {
    const Linear& call = calls[first];
    while (end < count && same_format(calls[end].weight.format, call.weight.format) &&
           same_format(calls[end].activations, call.activations) && calls[end].dense.dtype == call.dense.dtype)
      ++end;
    MXQ_TRY(multiply_together(context, calls + first, end - first));
  }
  return MXQ_OK;
}

// One matrix alone.
int32_t project(const mxq_context& context, const mxq_matrix& matrix, const float* x, float* out, int64_t rows,
                Epilogue epilogue = {}) {
  const Projection call = {{matrix, x, out, rows, MXQ_FLOAT32}, epilogue};
  return multiply_together(context, &call, 1);
}

// An IdleTask for an mxq_op whose matrices all have one input: prefetches the next piece of the weights that a member
// will multiply first.
bool prefetch_weights(const void* state, int member, int members, int step) {
  constexpr int64_t kPiece = 1024, kMostBytes = 192 << 10;  // More would outlast the wait, or evict itself.
  const mxq_op& op = *static_cast<const mxq_op*>(state);
  const mxq_matrix* matrix = op.matrices;
  const int together = side_by_side(matrix, op.matrix_count) ? op.matrix_count : 1;
  int64_t outputs = 0;
  for (int i = 0; i < op.matrix_count; i += together) outputs += op.matrices[i].outputs;
  int64_t row = outputs * member / members;
  if (row == outputs) return false;
  while (row >= matrix->outputs) row -= matrix++->outputs;
  matrix += step % together;
  const Blocks b(Weights::packed(*matrix), matrix->outputs, matrix->inputs);
  const int64_t offset = step / together * kPiece;
  if (matrix->dense.data || b.format.scale_type == MXQ_SCALE_ROW) return false;
  for (int line = 0; line < kPiece; line += 64) prefetch<kToL2>(b.data, row * b.per_row * b.payload + offset + line);
  for (int line = 0; line * b.payload < kPiece; line += 64)
    prefetch<kToL2>(b.scales, row * b.per_row + offset / b.payload + line);
  return step * kPiece < kMostBytes && offset * members < outputs * b.per_row * b.payload;
}
