// Checks of the records that only the CPU library takes.
#pragma once

#include "isa.h"

namespace mxq {

inline bool is_valid(const mxq_matrix& m) {
  const bool weight = m.weight.format ? valid(&m.weight) && !m.dense.data : m.dense.data && valid_dtype(m.dense.dtype);
  return weight && valid_dtype(m.bias.dtype) && (!m.activations || valid(m.activations)) && m.inputs >= 0 &&
         m.outputs >= 0;
}

inline bool is_valid(const mxq_attention& a, const mxq_cache& cache, int64_t position, int64_t tokens) {
  const int64_t rows = position - cache.first + tokens;
  return a.heads > 0 && a.key_heads > 0 && a.heads % a.key_heads == 0 && a.head_size > 0 && a.window >= 0 &&
         valid_dtype(a.sinks.dtype) && cache.keys && cache.values && cache.format >= 0 &&
         cache.format <= MXQ_CACHE_NVFP4 && cache.first >= 0 && position >= cache.first && tokens > 0 &&
         rows <= cache.capacity && rows <= INT32_MAX;
}

inline bool is_valid(const mxq_step& step) {
  return step.buffers && step.sequences > 0 && step.tokens > 0 && step.position >= 0 &&
         (!step.mask || step.mask_pitch >= step.position + step.tokens);
}

inline bool is_valid(const mxq_op& op, const mxq_step& step) {
  for (int i = 0; i < op.matrix_count; ++i) {
    if (!is_valid(op.matrices[i])) return false;
  }
  if (!valid_dtype(op.values[0].dtype) || !valid_dtype(op.values[1].dtype)) return false;
  if (memcmp(op.name, "embed", sizeof "embed") == 0) return step.ids;
  return memcmp(op.name, "attention", sizeof "attention") ||
         (step.caches && is_valid(attention_of(op), step.caches[op.state], step.position, step.tokens));
}

}  // namespace mxq
