// Attention for a few queries, as in decoding. The lanes run along a head, and each row of the cache is decoded in
// registers. A task takes a span of keys, and leaves a partial result for each query: `padded` weighted sums of values,
// then the maximum and the total.
#pragma once

#include "attention_heads.h"
#include "float_panels.h"

class KeySpan {
  // A tile's keys are multiplied while its values are prefetched, and its values while the next tile's keys are.
  static constexpr int kTile = 64;
  // The registers hold sums for kQueries by kSideBySide keys, or by as many vectors of a value.
  static constexpr int kQueries = 4, kSideBySide = kBytes == 64 ? 4 : 2;
  using Scores = float[kTile];

  // The rows to prefetch, one for each row that is read.
  struct NextRows {
    const uint8_t* first;
    int64_t bytes;

    MXQ_INLINE void fetch(int64_t row, int count) const {
      for (int64_t i = 0; i < count * bytes; i += 64) prefetch(first, row * bytes + i);
    }
  };

 public:
  static constexpr int kMostKeys = 512, kMostQueries = kPanelWidth / 2;

  KeySpan(int64_t padded, int count)
      : padded_(padded), count_(count), queries_(count * padded), copy_(kTile * padded) {}

  bool allocated() const { return queries_ && copy_; }
  static int64_t pitch(int64_t padded) { return padded + kLanes; }  // of partial results

  void attend(const KeyHead& head, int64_t begin, int64_t end, float* partials) {
    NextRows{head.keys, head.row_bytes}.fetch(begin, lesser<int64_t>(kTile, end - begin));
    head.append(begin, end);
    for (int q = 0; q < count_; ++q) {
      stage(head.call.queries + head.place(q), head.size, queries_ + q * padded_, padded_);
      float* const partial = partials + q * pitch(padded_);
      memset(partial, 0, pitch(padded_) * sizeof(float));
      partial[padded_] = kLowestScore;
    }
    for (int64_t first = begin; first < end; first += kTile) {
      const int keys = lesser<int64_t>(kTile, end - first);
      const int64_t offset = first * head.row_bytes, next = offset + (first + kTile < end ? kTile * head.row_bytes : 0);
      for_each_query_group(head, head.keys, first, keys, [&](const auto& rows, const uint8_t* from, int q, auto count) {
        score<count>(rows, from, keys, {head.values + offset, q ? 0 : head.row_bytes}, q);
      });
      for (int q = 0; q < count_; ++q) exponentiate(head, q, first, keys, partials + q * pitch(padded_));
      for_each_query_group(head, head.values, first, keys,
                           [&](const auto& rows, const uint8_t* from, int q, auto count) {
                             add_values<count>(rows, from, keys, {head.keys + next, q ? 0 : head.row_bytes}, q,
                                               partials + q * pitch(padded_));
                           });
    }
  }

  // Joins one query's partial results, which lie `pitch` apart.
  static void join(const KeyHead& head, int64_t query, const float* partials, int64_t spans, int64_t pitch) {
    const float sink = head.sink(query);
    float maximum = greater(kLowestScore, sink);
    for (int64_t s = 0; s < spans; ++s) maximum = greater(partials[s * pitch + head.padded], maximum);
    float total = exp(sink - maximum);
    float* const out = head.call.out + head.place(query);
    memset(out, 0, head.size * sizeof(float));
    for (const float* partial = partials; partial < partials + spans * pitch; partial += pitch) {
      const float factor = exp(partial[head.padded] - maximum);
      total += factor * partial[head.padded + 1];
      add_scaled(out, partial, factor, head.size);
    }
    const float factor = total == 0 ? 0 : 1 / total;  // A query that sees only padding gives zeros.
    for (int64_t i = 0; i < head.size; ++i) out[i] *= factor;
  }

 private:
  // Calls body(class of rows, first row, first query, Constant<queries>) for up to kQueries at a time.
  template <class Body>
  MXQ_INLINE void for_each_query_group(const KeyHead& head, const uint8_t* data, int64_t first, int keys, Body body) {
    // Rows that several groups read are decoded once.
    const bool in_place = count_ <= 2 * kQueries && has_whole_vectors(head.call.cache.format, head.size);
    const uint8_t* const from = in_place ? data + first * head.row_bytes
                                         : reinterpret_cast<const uint8_t*>(head.floats(data, first, keys, copy_));
    with_rows(in_place ? head.call.cache.format : MXQ_FLOAT32, in_place ? head.size : padded_, [&](const auto rows) {
      for (int q = 0; q < count_; q += kQueries) {
        with_constant<kQueries>(lesser(kQueries, count_ - q) - 1,
                                [&](auto last) MXQ_LAMBDA { body(rows, from, q, Constant<last + 1>{}); });
      }
    });
  }

  // The dot products of kCount queries with a tile's keys. Lanes past the last key repeat it.
  template <int kCount, class Rows>
  __attribute__((noinline)) void score(const Rows rows, const uint8_t* from, int keys, NextRows next, int query) {
    const uint64_t padded = padded_;
    const float* const queries = queries_ + query * padded;
    for (int first = 0; first < keys; first += kLanes) {
      F32 products[kCount][kLanes];
      for (int j = 0; j < kLanes; j += kSideBySide) {
        next.fetch(first + j, kSideBySide);
        const uint8_t* row[kSideBySide];
        unroll<kSideBySide>([&](auto k) MXQ_LAMBDA { row[k] = from + lesser(first + j + k, keys - 1) * rows.bytes; });
        F32 sums[kCount][kSideBySide] = {};
        const auto add = [&](uint64_t i) MXQ_LAMBDA {
          unroll<kSideBySide>([&](auto k) MXQ_LAMBDA {
            const F32 key = rows.read(row[k], i);
            unroll<kCount>(
                [&](auto q) MXQ_LAMBDA { sums[q][k] = mul_add(key, load<F32>(queries + q * padded + i), sums[q][k]); });
          });
        };
        uint64_t pair = 0;  // Two vectors at a time share their block's scale.
        for (; pair < padded / (2 * kLanes); ++pair) add(pair * 2 * kLanes), add(pair * 2 * kLanes + kLanes);
        if (padded & kLanes) add(padded - kLanes);
        unroll<kCount * kSideBySide>([&](auto i) MXQ_LAMBDA {
          products[i / kSideBySide][j + i % kSideBySide] = sums[i / kSideBySide][i % kSideBySide];
        });
      }
      for (int q = 0; q < kCount; ++q) store(scores_[query + q] + first, sum_each(products[q]));
    }
  }

  // Masks a query's scores, turns them into weights under the new maximum, and rescales what was summed under the old.
  void exponentiate(const KeyHead& head, int query, int64_t first, int keys, float* partial) {
    float* const scores = scores_[query];
    for (int i = 0; i < keys; i += kLanes) store(scores + i, load<F32>(scores + i) * head.layer.scale);
    for (int key = 0; key < keys && head.call.mask; ++key) {
      if (head.is_padding(first + key)) scores[key] = -kInfinity;
    }
    const int32_t begin = head.begin(query) - first, end = lesser<int64_t>(keys, head.end(query) - first);
    const F32 old_maximum = splat<F32>(partial[padded_]);
    F32 maximum = old_maximum, totals = {};
    for (int i = 0; i < keys; i += kLanes) {
      const I32 key = lane_index() + i;
      const F32 score = ((key >= begin) & (key < end)) ? load<F32>(scores + i) : splat<F32>(-kInfinity);
      store(scores + i, score), maximum = greater(score, maximum);
    }
    maximum = across_lanes(maximum, [](F32 a, F32 b) MXQ_LAMBDA { return greater(a, b); });
    for (int i = 0; i < keys; i += kLanes) {
      const F32 weights = exp(load<F32>(scores + i) - maximum);
      store(scores + i, weights), totals += weights;
    }
    if (maximum[0] != old_maximum[0]) {
      const F32 factor = exp(old_maximum - maximum);
      for (int64_t i = 0; i < padded_; i += kLanes) store(partial + i, load<F32>(partial + i) * factor);
      partial[padded_] = maximum[0], partial[padded_ + 1] *= factor[0];
    }
    partial[padded_ + 1] += sum_lanes(totals);
  }

  // Adds a tile's values, under the weights of kCount queries, to their partial results.
  template <int kCount, class Rows>
  __attribute__((noinline)) void add_values(const Rows rows, const uint8_t* from, int keys, NextRows next, int query,
                                            float* partials) const {
    const uint64_t padded = padded_;
    const Scores* const weights = scores_ + query;
    const auto add_columns = [&](uint64_t first, auto vectors) MXQ_LAMBDA {
      constexpr int kVectors = vectors;
      F32 sums[kCount][kVectors] = {};
      for (int64_t key = 0; key < keys; ++key) {
        if (first == 0 && key % 4 == 0) next.fetch(key, 4);
        unroll<kVectors>([&](auto v) MXQ_LAMBDA {
          const F32 value = rows.read(from + key * rows.bytes, first + v * kLanes);
          unroll<kCount>([&](auto q)
                             MXQ_LAMBDA { sums[q][v] = mul_add(value, splat<F32>(weights[q][key]), sums[q][v]); });
        });
      }
      unroll<kCount * kVectors>([&](auto i) MXQ_LAMBDA {
        float* const to = partials + i / kVectors * pitch(padded) + first + i % kVectors * kLanes;
        store(to, load<F32>(to) + sums[i / kVectors][i % kVectors]);
      });
    };
    constexpr int kWidth = kSideBySide * kLanes;
    for (uint64_t i = 0; i < padded / kWidth; ++i) add_columns(i * kWidth, Constant<kSideBySide>{});
    for (uint64_t i = padded / kWidth * kWidth; i < padded; i += kLanes) add_columns(i, Constant<1>{});
  }

  const int64_t padded_;
  const int count_;
  const Scratch<float> queries_, copy_;
  alignas(64) Scores scores_[kMostQueries];
};

// One loop does everything: a task appends the new tokens of its own span, and the last to finish a head joins its
// spans.
int32_t attend_by_keys(const mxq_context& context, const Attention& call) {
  const KeyHead any(call, 0);  // All have the same sizes.
  const int64_t heads = call.sequences * call.layer.key_heads, count = call.tokens * any.group;
  const int64_t first_key = any.begin(0), keys = any.cached + call.tokens - first_key;
  // Spans of equal length, and an even number of them in all, which divides well among threads. They do not depend on
  // the thread count, so neither does the result.
  const int64_t wanted = round_up(ceil_div(keys, KeySpan::kMostKeys), heads % 2 && keys > 64 ? 2 : 1);
  const int64_t span_keys = round_up(ceil_div(keys, wanted), kLanes), spans = ceil_div(keys, span_keys);
  const int64_t query_pitch = KeySpan::pitch(any.padded), pitch = count * query_pitch;
  const Scratch<float> partials(heads * spans * pitch);
  const Scratch<int32_t> finished(heads);
  if (!partials || !finished) return MXQ_OUT_OF_MEMORY;
  memset(finished, 0, heads * sizeof(int32_t));
  return parallel(context, heads * spans, (count + 2) * span_keys * any.size, [&](int64_t begin, int64_t end) {
    KeySpan span(any.padded, count);
    if (!span.allocated()) return MXQ_OUT_OF_MEMORY;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task / spans, done = task % spans * span_keys;
      const KeyHead head(call, index);
      span.attend(head, first_key + done, first_key + lesser(done + span_keys, keys), partials + task * pitch);
      if (spans > 1 && __atomic_add_fetch(finished + index, 1, __ATOMIC_ACQ_REL) < spans) continue;
      for (int64_t q = 0; q < count; ++q)
        KeySpan::join(head, q, partials + index * spans * pitch + q * query_pitch, spans, pitch);
    }
    return MXQ_OK;
  });
}
