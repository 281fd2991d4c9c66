// Checks that the sizes in a decoder's records agree, so that its kernels stay inside their buffers.
#pragma once

#include "../common/arguments.h"

namespace mxq {

inline bool is_valid(const mxq_matrix& m) {
  const bool weight = m.weight.format ? valid(&m.weight) && !m.dense.data : m.dense.data && valid_dtype(m.dense.dtype);
  return weight && valid_dtype(m.bias.dtype) && (!m.activations || valid(m.activations)) && m.inputs >= 0 &&
         m.outputs >= 0;
}

inline bool maps(const mxq_matrix& m, int64_t inputs, int64_t outputs) {
  return is_valid(m) && m.inputs == inputs && m.outputs == outputs;
}

inline bool is_valid(const mxq_norm& norm) { return norm.weight.data && valid_dtype(norm.weight.dtype); }

inline bool is_valid(const mxq_experts& e, int64_t width) {
  return maps(e.router, width, e.router.outputs) && e.top_k > 0 && e.top_k <= e.router.outputs &&
         maps(e.gate_up, width, 2 * e.down.inputs) && maps(e.down, e.down.inputs, width);
}

inline bool is_valid(const mxq_attention& a, const mxq_cache& cache, int64_t position, int64_t tokens) {
  const int64_t rows = position - cache.first + tokens;
  return a.heads > 0 && a.key_heads > 0 && a.heads % a.key_heads == 0 && a.head_size > 0 && a.window >= 0 &&
         valid_dtype(a.sinks.dtype) && cache.keys && cache.values && cache.format >= 0 &&
         cache.format <= MXQ_CACHE_NVFP4 && cache.first >= 0 && position >= cache.first && tokens > 0 &&
         rows <= cache.capacity && rows <= INT32_MAX;
}

inline bool is_valid(const mxq_layer& layer, const mxq_decoder& model) {
  const int64_t width = model.width, queries = model.heads * model.head_size, keys = model.key_heads * model.head_size,
                inner = layer.down.inputs;
  const bool attention = maps(layer.query, width, queries) && maps(layer.key, width, keys) &&
                         maps(layer.value, width, keys) && maps(layer.output, queries, width) && layer.window >= 0;
  const bool mlp = !layer.down.outputs ||
                   (maps(layer.gate, width, inner) && maps(layer.up, width, inner) && maps(layer.down, inner, width));
  return attention && mlp && (!layer.mlp_gate.outputs || maps(layer.mlp_gate, width, 1)) &&
         (!layer.experts.top_k || is_valid(layer.experts, width)) && is_valid(layer.attention_norm) &&
         is_valid(layer.mlp_norm) && valid_dtype(layer.sinks.dtype) && valid_dtype(layer.query_norm.weight.dtype) &&
         valid_dtype(layer.key_norm.weight.dtype);
}

inline bool is_valid(const mxq_decoder& model, const mxq_step& step) {
  if (model.width <= 0 || model.heads <= 0 || model.key_heads <= 0 || model.heads % model.key_heads ||
      model.head_size <= 0 || model.head_size % 2 || !is_valid(model.norm))
    return false;
  if (step.sequences <= 0 || step.tokens <= 0 || step.angle_rows <= 0 || step.angle_pitch < model.head_size / 2 ||
      (step.mask && step.mask_length < step.position + step.tokens))
    return false;
  for (int64_t i = 0; i < model.layer_count; ++i) {
    const mxq_attention attention = {model.heads, model.key_heads, model.head_size, 0, {}, 0, 0};
    const bool fits = is_valid(attention, step.caches[i], step.position, step.tokens);
    if (!fits || !is_valid(model.layers[i], model)) return false;
  }
  return true;
}

}  // namespace mxq
