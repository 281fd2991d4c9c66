// What the two paths of attention share. The query heads that share a key head are multiplied together, and a "query"
// is one token in one of those heads.
#pragma once

#include "elementwise.h"
#include "kv_rows.h"

// Attention for new tokens. The operands are contiguous float32 [sequences, tokens, heads or key heads, head size].
struct Attention {
  const mxq_attention& layer;
  const mxq_cache& cache;
  int64_t sequences, tokens;
  int64_t position;     // of the first new token
  const uint8_t* mask;  // null, or [sequences, mask_length] by position, with 0 for padding
  int64_t mask_length;  // at least position + tokens
  // Null, or [sequences, tokens]: the last new token that each one sees, such as the end of its image. It never falls.
  const int32_t* last_seen;
  const float* queries;
  const float *keys, *values;  // appended to the cache; null if another layer has done that
  float* out;
};

// Running maxima start here rather than at -Inf, which could not be subtracted from a masked score.
constexpr float kLowestScore = -0x1p127f;

// One key head of one sequence, with its queries. Keys are numbered by their rows in the cache.
struct KeyHead {
  KeyHead(const Attention& call, int64_t index)
      : call(call),
        layer(call.layer),
        sequence(index / layer.key_heads),
        key_head(index % layer.key_heads),
        size(layer.head_size),
        padded(round_up(size, kLanes)),
        group(layer.heads / layer.key_heads),
        cached(call.position - call.cache.first) {
    with_rows(call.cache.format, size, [&](const auto rows) MXQ_LAMBDA { row_bytes = rows.bytes; });
    keys = static_cast<uint8_t*>(call.cache.keys) + index * call.cache.capacity * row_bytes;
    values = static_cast<uint8_t*>(call.cache.values) + index * call.cache.capacity * row_bytes;
  }

  // Where a query lies in `queries` and in `out`.
  int64_t place(int64_t query) const {
    return ((sequence * call.tokens + query / group) * layer.heads + key_head * group + query % group) * size;
  }

  // The keys that a query may see, padding aside.
  int64_t begin(int64_t query) const {
    return layer.window ? greater<int64_t>(0, cached + query / group + 1 - layer.window) : 0;
  }

  int64_t end(int64_t query) const {
    const int64_t token = query / group, last = call.last_seen ? call.last_seen[sequence * call.tokens + token] : 0;
    return cached + greater(token, lesser(last, call.tokens - 1)) + 1;
  }

  bool is_padding(int64_t key) const {
    return call.mask && !call.mask[sequence * call.mask_length + call.cache.first + key];
  }

  // A score that takes part in the softmax but has no value.
  float sink(int64_t query) const {
    alignas(64) float score[kLanes] = {-kInfinity};
    if (layer.sinks.data) stage(layer.sinks, key_head * group + query % group, 1, score, kLanes);
    return score[0];
  }

  // Writes the new tokens that lie between two keys to the cache.
  void append(int64_t begin, int64_t end) const {
    with_rows(call.cache.format, size, [&](const auto rows) {
      for (int64_t key = greater(begin, cached); call.keys && key < end; ++key) {
        const int64_t from = ((sequence * call.tokens + key - cached) * layer.key_heads + key_head) * size;
        rows.write(keys + key * row_bytes, call.keys + from);
        rows.write(values + key * row_bytes, call.values + from);
      }
    });
  }

  // `count` of the keys or the values as floats, `padded` apart.
  const float* floats(const uint8_t* rows, int64_t first, int64_t count, float* copy) const {
    return rows_as_floats(call.cache.format, size, rows + first * row_bytes, count, copy);
  }

  const Attention& call;
  const mxq_attention& layer;
  const int64_t sequence, key_head, size, padded, group, cached;
  int64_t row_bytes;
  uint8_t *keys, *values;
};
