// Attention for many queries, as in prefill. Each lane has a query of its own, so the softmax needs no sums across
// lanes, and both products are the matmul's add_tile.
#pragma once

#include "attention_heads.h"
#include "float_panels.h"

class QueryTile {
  static constexpr int kSpan = 60;
  using Row = float[kPanelWidth];

 public:
  explicit QueryTile(int64_t padded) : queries_(padded), outputs_(padded), copy_(kSpan * padded) {}

  bool allocated() const { return queries_ && outputs_ && copy_; }

  void attend(const KeyHead& head, int64_t first, int count) {
    start(head, first, count);
    for (int64_t key = head.begin(first), end = head.end(first + count - 1); key < end; key += kSpan) {
      const int keys = lesser<int64_t>(kSpan, end - key);
      memset(scores_, 0, sizeof scores_);
      multiply(scores_, keys, head.floats(head.keys, key, keys, copy_), head.padded, 1, queries_, head.size);
      if (head.call.mask || key < head.begin(first + count - 1) || key + keys > head.end(first)) mask(head, key, keys);
      exponentiate(keys, head.size);
      multiply(outputs_, head.size, head.floats(head.values, key, keys, copy_), 1, head.padded, scores_, keys);
    }
    for (int q = 0; q < count; ++q) {
      const float factor = totals_[q] == 0 ? 0 : 1 / totals_[q];  // A query that sees only padding gives zeros.
      float* const to = head.call.out + head.place(first + q);
      for (int64_t i = 0; i < head.size; ++i) to[i] = outputs_[i][q] * factor;
    }
  }

 private:
  void start(const KeyHead& head, int64_t first, int count) {
    memset(outputs_, 0, head.size * sizeof(Row));
    for (int q = 0; q < kPanelWidth; ++q) {
      const int64_t query = first + lesser(q, count - 1);
      const float* const from = head.call.queries + head.place(query);
      for (int64_t i = 0; i < head.size; ++i) queries_[i][q] = from[i] * head.layer.scale;
      begins_[q] = head.begin(query), ends_[q] = head.end(query);
      maxima_[q] = greater(kLowestScore, head.sink(query)), totals_[q] = head.layer.sinks.data ? 1 : 0;
    }
  }

  static void multiply(Row* out, int rows, const float* x, int64_t row_pitch, int64_t depth_pitch, const Row* panel,
                       int depth) {
    for (int row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(lesser(kTileRows, rows - row) - 1, [&](auto last) MXQ_LAMBDA {
        add_tile<last + 1>(out + row, x + row * row_pitch, row_pitch, depth_pitch, panel, depth);
      });
    }
  }

  void mask(const KeyHead& head, int64_t first_key, int keys) {
    for (int j = 0; j < keys; ++j) {
      const int32_t key = head.is_padding(first_key + j) ? -1 : first_key + j;
      for (int q = 0; q < kPanelWidth; q += kLanes) {
        const I32 seen = (load<I32>(begins_ + q) <= key) & (key < load<I32>(ends_ + q));
        store(scores_[j] + q, seen ? load<F32>(scores_[j] + q) : splat<F32>(-kInfinity));
      }
    }
  }

  // Turns scores into weights under the new maxima, and rescales what was summed under the old ones.
  void exponentiate(int keys, int64_t size) {
    for (int q = 0; q < kPanelWidth; q += kLanes) {
      const F32 old_maximum = load<F32>(maxima_ + q);
      F32 maximum = old_maximum, total = {};
      for (int j = 0; j < keys; ++j) maximum = greater(load<F32>(scores_[j] + q), maximum);
      for (int j = 0; j < keys; ++j) {
        const F32 weight = exp(load<F32>(scores_[j] + q) - maximum);
        store(scores_[j] + q, weight);
        total += weight;
      }
      const F32 factor = exp(old_maximum - maximum);
      store(maxima_ + q, maximum);
      store(totals_ + q, mul_add(load<F32>(totals_ + q), factor, total));
      for (int64_t i = 0; i < size; ++i) store(outputs_[i] + q, load<F32>(outputs_[i] + q) * factor);
    }
  }

  const Scratch<Row> queries_, outputs_;  // transposed: [head size][query]
  const Scratch<float> copy_;
  alignas(64) Row scores_[kSpan], maxima_, totals_;
  int32_t begins_[kPanelWidth], ends_[kPanelWidth];
};

int32_t attend_by_queries(const mxq_context& context, const Attention& call) {
  const KeyHead any(call, 0);  // All have the same sizes.
  const int64_t heads = call.sequences * call.layer.key_heads, count = call.tokens * any.group;
  const int64_t end = any.cached + call.tokens, tiles = ceil_div(count, kPanelWidth);
  MXQ_TRY(for_each(context, heads, 8 * call.tokens * any.size, [&](int64_t i) { KeyHead(call, i).append(0, end); }));
  return parallel(context, heads * tiles, kPanelWidth * (end - any.begin(0)) * any.size / 4,
                  [&](int64_t from, int64_t to) {
                    QueryTile tile(any.padded);
                    if (!tile.allocated()) return MXQ_OUT_OF_MEMORY;
                    for (int64_t task = from; task < to; ++task) {
                      // Later queries see more keys. They go first, so that the threads end on short tasks.
                      const int64_t first = (tiles - 1 - task % tiles) * kPanelWidth;
                      tile.attend(KeyHead(call, task / tiles), first, lesser<int64_t>(kPanelWidth, count - first));
                    }
                    return MXQ_OK;
                  });
}
