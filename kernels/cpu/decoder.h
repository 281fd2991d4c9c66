// The layers of a decoder-only transformer, from embeddings to the final norm. Activations are float32 throughout.
#pragma once

#include "attention.h"
#include "experts.h"

class DecoderStep {
 public:
  DecoderStep(const mxq_context& context, const mxq_decoder& model, const mxq_step& step)
      : context_(context),
        model_(model),
        step_(step),
        rows_(step.sequences * step.tokens),
        width_(model.width),
        x_(rows_ * width_),
        update_(rows_ * width_) {}

  int32_t run() const {
    if (!x_ || !update_) return MXQ_OUT_OF_MEMORY;
    for (int64_t i = 0; i < model_.layer_count; ++i) {
      const mxq_layer& layer = model_.layers[i];
      MXQ_TRY(normalize(layer.attention_norm, x_));
      MXQ_TRY(add_attention(layer, step_.caches[i]));
      MXQ_TRY(normalize(layer.mlp_norm, x_));
      if (layer.down.outputs) MXQ_TRY(add_mlp(layer));
      if (layer.experts.top_k)
        MXQ_TRY(add_mixture(context_, layer.experts, x_, layer.residual_scale, step_.hidden, rows_));
    }
    return normalize(model_.norm, step_.hidden);
  }

 private:
  int32_t normalize(const mxq_norm& norm, float* out) const {
    return for_each(context_, rows_, width_,
                    [&](int64_t row) { rms_norm(norm, step_.hidden + row * width_, out + row * width_, width_); });
  }

  int32_t add_attention(const mxq_layer& layer, const mxq_cache& cache) const {
    const int64_t query_width = layer.query.outputs, key_width = layer.key.outputs;
    const Scratch<float> queries(rows_ * query_width), keys(rows_ * key_width), values(rows_ * key_width),
        mixed(rows_ * query_width);
    if (!queries || !keys || !values || !mixed) return MXQ_OUT_OF_MEMORY;
    MXQ_TRY(project(context_, layer.query, x_, queries, rows_));
    MXQ_TRY(project(context_, layer.key, x_, keys, rows_));
    MXQ_TRY(project(context_, layer.value, x_, values, rows_));
    MXQ_TRY(for_each(context_, rows_, query_width + 2 * key_width, [&](int64_t row) {
      encode_position(layer.query_norm, queries + row * query_width, model_.heads, row);
      encode_position(layer.key_norm, keys + row * key_width, model_.key_heads, row);
    }));
    const mxq_attention attention = {
        model_.heads, model_.key_heads, model_.head_size, layer.window, layer.sinks, layer.attention_scale, 0};
    MXQ_TRY(attend(context_, {attention, cache, step_.sequences, step_.tokens, step_.position, step_.mask,
                              step_.mask_length, nullptr, queries, keys, values, mixed}));
    MXQ_TRY(project(context_, layer.output, mixed, update_, rows_));
    return add_update(layer, nullptr);
  }

  // Normalizes one token's heads, if the model does, and rotates them.
  void encode_position(const mxq_norm& norm, float* heads, int64_t count, int64_t row) const {
    const int64_t size = model_.head_size, angles = row % step_.angle_rows * step_.angle_pitch;
    for (float* head = heads; head < heads + count * size; head += size) {
      if (norm.weight.data) rms_norm(norm, head, head, size);
      apply_rotary(head, step_.cos + angles, step_.sin + angles, size / 2);
    }
  }

  int32_t add_mlp(const mxq_layer& layer) const {
    const int64_t inner = layer.down.inputs;
    const Scratch<float> gate(rows_ * inner), up(rows_ * inner), shares(rows_);
    if (!gate || !up || !shares) return MXQ_OUT_OF_MEMORY;
    MXQ_TRY(project(context_, layer.gate, x_, gate, rows_));
    MXQ_TRY(project(context_, layer.up, x_, up, rows_));
    MXQ_TRY(for_each(context_, rows_, 4 * inner,
                     [&](int64_t row) { swiglu(gate + row * inner, up + row * inner, gate + row * inner, inner); }));
    MXQ_TRY(project(context_, layer.down, gate, update_, rows_));
    if (!layer.mlp_gate.outputs) return add_update(layer, nullptr);
    MXQ_TRY(project(context_, layer.mlp_gate, x_, shares, rows_));
    return add_update(layer, shares);
  }

  // Adds `update_` to the residual stream, times the sigmoid of each row's entry in `gates` if there are any.
  int32_t add_update(const mxq_layer& layer, const float* gates) const {
    return for_each(context_, rows_, width_, [&](int64_t row) {
      const float factor = layer.residual_scale * (gates ? sigmoid(gates[row]) : 1.f);
      add_scaled(step_.hidden + row * width_, update_ + row * width_, factor, width_);
    });
  }

  const mxq_context& context_;
  const mxq_decoder& model_;
  const mxq_step& step_;
  const int64_t rows_, width_;
  const Scratch<float> x_, update_;  // a block's normalized input, and its output
};

int32_t run_decoder(const mxq_context& context, const mxq_decoder& model, const mxq_step& step) {
  return as_team(context, [&] { return DecoderStep(context, model, step).run(); });
}
