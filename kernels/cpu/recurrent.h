// The ops of recurrent layers, whose state has a fixed size however many tokens it has seen.
#pragma once

#include "ops.h"

namespace ops {

// Sets the rows of padding tokens to zero, in place.
int32_t zero_padding(const OpCall& call) {
  for (int64_t row = 0; row < call.rows; ++row)
    if (call.is_padding(row)) memset(call.out(0, row), 0, call.width() * sizeof(float));
  return MXQ_OK;
}

constexpr int kMostTaps = 4, kChannelsAtOnce = 256;

// `count` channels from `first` on, of one sequence. In memory a channel's taps are adjacent, and here each tap has a
// row of channels.
template <int kTaps>
void convolve_channels(const OpCall& call, int64_t sequence, int64_t first, int64_t count) {
  const int64_t width = call.op.inputs[0].width, tokens = call.step.tokens;
  float* const state = call.state() + (sequence * width + first) * kTaps;
  alignas(64) float staged[kChannelsAtOnce * kTaps], weights[kTaps][kChannelsAtOnce], recent[kTaps][kChannelsAtOnce];
  const auto split_taps = [&](const mxq_values& from, int64_t index, float (&to)[kTaps][kChannelsAtOnce]) {
    stage(from, index, count * kTaps, staged, kChannelsAtOnce * kTaps);
    for (int i = 0; i < kChannelsAtOnce; ++i)
      for (int tap = 0; tap < kTaps; ++tap) to[tap][i] = staged[i * kTaps + tap];
  };
  split_taps(call.op.values[0], first * kTaps, weights);
  split_taps({state, MXQ_FLOAT32}, 0, recent);
  for (int64_t row = sequence * tokens; row < (sequence + 1) * tokens; ++row) {
    const float* const x = call.in(0, row) + first;
    float* const out = call.out(0, row) + first;
    for (int64_t i = 0; i < count; i += kLanes) {
      prefetch(x + i, width * sizeof(float));
      F32 sum = {};
      for (int tap = 0; tap < kTaps; ++tap) {
        const F32 value = tap + 1 < kTaps ? load<F32>(recent[tap + 1] + i) : load_floats(x + i, count - i);
        store(recent[tap] + i, value);
        sum = mul_add(value, load<F32>(weights[tap] + i), sum);
      }
      store_floats(out + i, sum * sigmoid(sum), count - i);
    }
  }
  for (int64_t i = 0; i < count; ++i)
    for (int tap = 0; tap < kTaps; ++tap) state[i * kTaps + tap] = recent[tap][i];
}

// SiLU of a causal convolution over the tokens of each channel. sizes: the taps. values: the weights, [channels, taps].
// The state has the same shape, and holds the latest inputs, oldest first.
int32_t short_convolution(const OpCall& call) {
  const int64_t width = call.op.inputs[0].width, runs = ceil_div(width, kChannelsAtOnce), taps = call.op.sizes[0];
  return for_each(
      call.context, call.step.sequences * runs, (call.step.tokens + 2) * taps * kChannelsAtOnce, [&](int64_t index) {
        const int64_t first = index % runs * kChannelsAtOnce;
        with_constant<kMostTaps>(taps - 1, [&](auto last_tap) {
          convolve_channels<last_tap + 1>(call, index / runs, first, lesser<int64_t>(kChannelsAtOnce, width - first));
        });
      });
}

// The gated delta rule keeps a matrix S of [key_size, value_size] for each head, and for each token computes
//
//   S = decay * S;   S += k * (beta * (v - k . S));   out = q . S
//
// with q and k normalized. The columns of S are independent, so a task takes a strip of them, which stays in the L1
// cache for all tokens. One pass over the strip makes the update of one token, and both products of the next: those
// use S before its own update, and scalars correct for that.
class DeltaStrip {
 public:
  static constexpr int kVectors = kLanes == 16 ? 4 : 2, kColumns = kVectors * kLanes;

  DeltaStrip(const OpCall& call, int64_t sequence, int64_t head, int64_t column)
      : call_(call),
        heads_(call.op.inputs[1].width),
        key_size_(call.op.sizes[1]),
        value_size_(call.op.sizes[2]),
        sequence_(sequence),
        head_(head),
        column_(column),
        columns_(opaque(lesser<int64_t>(kColumns, value_size_ - column))) {
  }  // Its range draws a false warning from GCC.

  // `strip` has room for key_size rows of kColumns.
  void run(float* strip) {
    const int64_t tokens = call_.step.tokens, key_heads = call_.op.sizes[0], key_width = key_heads * key_size_;
    float* const state = call_.state() + (sequence_ * heads_ + head_) * key_size_ * value_size_ + column_;
    for (int64_t i = 0; i < key_size_; ++i) stage(state + i * value_size_, columns_, strip + i * kColumns, kColumns);
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t row = sequence_ * tokens + token;
      const float* const inputs = call_.in(0, row);
      const float* const query = inputs + head_ / (heads_ / key_heads) * key_size_;
      token ? sweep<true, true>(strip, query, query + key_width) : sweep<false, true>(strip, query, query + key_width);
      finish(row, query, query + key_width, inputs + 2 * key_width + head_ * value_size_ + column_);
    }
    sweep<true, false>(strip, nullptr, nullptr);
    for (int64_t i = 0; i < key_size_; ++i)
      for (int64_t j = 0; j < columns_; j += kLanes)
        store_floats(state + i * value_size_ + j, load<F32>(strip + i * kColumns + j), columns_ - j);
  }

 private:
  // Makes the pending update, and then multiplies the strip by the next query and key.
  template <bool kUpdates, bool kMultiplies>
  MXQ_INLINE void sweep(float* strip, const float* query, const float* key) {
    F32 by_query[kVectors] = {}, by_key[kVectors] = {}, change[kVectors];
    memcpy(change, change_, sizeof change);
    const F32 decay = splat<F32>(decay_);
    const float* const last_key = last_key_;
    for (int64_t i = 0, rows = key_size_; i < rows; ++i, strip += kColumns) {
      if (kMultiplies && i % 16 == 0) prefetch(query + i, row_bytes()), prefetch(key + i, row_bytes());
      unroll<kVectors>([&](auto j) MXQ_LAMBDA {
        F32 entry = load<F32>(strip + j * kLanes);
        if constexpr (kUpdates)
          store(strip + j * kLanes, entry = mul_add(splat<F32>(last_key[i]), change[j], entry * decay));
        if constexpr (kMultiplies) {
          by_query[j] = mul_add(splat<F32>(query[i]), entry, by_query[j]);
          by_key[j] = mul_add(splat<F32>(key[i]), entry, by_key[j]);
        }
      });
    }
    memcpy(by_query_, by_query, sizeof by_query), memcpy(by_key_, by_key, sizeof by_key);
  }

  // Writes a token's output from the products of `sweep`, and leaves its update pending.
  void finish(int64_t row, const float* query, const float* key, const float* value) {
    const float query_factor = 1.f / __builtin_sqrtf((dot(query, query) + 1e-6f) * key_size_);
    const float key_factor = 1.f / __builtin_sqrtf(dot(key, key) + 1e-6f), overlap = dot(query, key);
    const float time = call_.in(1, row)[head_] + of_head(call_.op.values[1]);
    const float softplus = time > 20.f ? time : __builtin_log1pf(exp(time));  // expf needs glibc 2.27.
    const float beta = sigmoid(call_.in(2, row)[head_]);
    decay_ = exp(-exp(of_head(call_.op.values[0])) * softplus), last_key_ = key;
    float* const out = call_.out(0, row) + head_ * value_size_ + column_;
    for (int64_t i = 0, j = 0; i < columns_; i += kLanes, ++j) {
      change_[j] = (load_floats(value + i, columns_ - i) - by_key_[j] * (decay_ * key_factor)) * (beta * key_factor);
      store_floats(out + i, (by_query_[j] * decay_ + change_[j] * overlap) * query_factor, columns_ - i);
    }
  }

  float dot(const float* a, const float* b) const {
    F32 sum = {};
    for (int64_t i = 0; i < key_size_; i += kLanes)
      sum = mul_add(load_floats(a + i, key_size_ - i), load_floats(b + i, key_size_ - i), sum);
    return sum_lanes(sum);
  }

  float of_head(const mxq_values& values) const { return load_values(values, head_, 1)[0]; }
  int64_t row_bytes() const { return call_.op.inputs[0].width * sizeof(float); }

  const OpCall& call_;
  const int64_t heads_, key_size_, value_size_, sequence_, head_, column_, columns_;
  F32 by_query_[kVectors], by_key_[kVectors];
  // The pending update is S = decay_ * S + last_key_ * change_.
  F32 change_[kVectors] = {};
  float decay_ = 1.f;
  const float* last_key_ = nullptr;
};

// in: each token's queries, keys and values in one row; a; b. sizes: key heads, key size, value size. values: the log
// of each head's rate; its bias. decay = exp(-rate * softplus(a + bias)), and beta = sigmoid(b).
int32_t delta_rule(const OpCall& call) {
  constexpr int kColumns = DeltaStrip::kColumns;
  const int64_t heads = call.op.inputs[1].width, strips = ceil_div(call.op.sizes[2], kColumns);
  const int64_t strip_size = call.op.sizes[1] * kColumns;
  return parallel(call.context, call.step.sequences * heads * strips, (call.step.tokens + 2) * strip_size,
                  [&](int64_t begin, int64_t end) -> int32_t {
                    const Scratch<float> strip(strip_size);
                    if (!strip) return MXQ_OUT_OF_MEMORY;
                    for (int64_t i = begin; i < end; ++i)
                      DeltaStrip(call, i / strips / heads, i / strips % heads, i % strips * kColumns).run(strip);
                    return MXQ_OK;
                  });
}

}  // namespace ops
