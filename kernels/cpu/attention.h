// Causal attention over a key-value cache, in float32.
//
// The query heads that share a key head are multiplied together; a "query" is one token in one of those heads. Keys are
// taken in spans, under a running maximum and sum, so only one span's scores are in memory at a time.
#pragma once

#include "elementwise.h"
#include "float_panels.h"

// One key head of one sequence, with its queries.
struct KeyHead {
  KeyHead(const mxq_decoder& model, const mxq_layer& layer, const mxq_step& step, const mxq_cache& cache, int64_t index)
      : layer(layer),
        step(step),
        cache(cache),
        sequence(index / model.key_heads),
        size(model.head_size),
        padded(round_up(size, kLanes)),
        heads(model.heads),
        group(heads / model.key_heads),
        first_head(index % model.key_heads * group),
        offset(index * cache.capacity * size) {}

  // Where a query lies in [sequences, tokens, heads, size].
  int64_t place(int64_t query) const {
    return ((sequence * step.tokens + query / group) * heads + first_head + query % group) * size;
  }

  // The cached keys that a query may see, padding aside.
  int64_t end(int64_t query) const { return cache.length + query / group + 1; }
  int64_t begin(int64_t query) const { return layer.window ? greater<int64_t>(0, end(query) - layer.window) : 0; }

  // The mask's last entries belong to the cached keys and the new ones.
  bool is_padding(int64_t key) const {
    return step.mask && !step.mask[(sequence + 1) * step.mask_length - cache.length - step.tokens + key];
  }

  // A score that takes part in the softmax but has no value.
  float sink(int64_t query) const {
    alignas(64) float score[kLanes] = {-kInfinity};
    if (layer.sinks.data) stage(layer.sinks, first_head + query % group, 1, score, kLanes);
    return score[0];
  }

  // Whether the cache holds whole vectors of floats.
  bool is_readable() const { return step.cache_dtype == MXQ_FLOAT32 && size == padded; }

  // `count` rows of the keys or the values as floats, `padded` apart. `copy` is used unless the cache has them so.
  const float* rows(const void* data, int64_t first, int64_t count, float* copy) const {
    if (step.cache_dtype == MXQ_FLOAT32 && size == padded)
      return static_cast<const float*>(data) + offset + first * size;
    const mxq_values from = {data, step.cache_dtype};
    if (size == padded) stage(from, offset + first * size, count * size, copy, count * size);
    for (int64_t i = 0; i < count && size != padded; ++i)
      stage(from, offset + (first + i) * size, size, copy + i * padded, padded);
    return copy;
  }

  const mxq_layer& layer;
  const mxq_step& step;
  const mxq_cache& cache;
  const int64_t sequence, size, padded, heads, group, first_head, offset;
};

// Running maxima start here rather than at -Inf, which could not be subtracted from a masked score.
constexpr float kLowestScore = -0x1p127f;

// For prompts: each lane has a query of its own. So the softmax needs no sums across lanes, and both products are the
// matmul's add_tile, with keys and values read where they lie.
class QueryTile {
  static constexpr int kSpan = 60;
  using Row = float[kPanelWidth];

 public:
  explicit QueryTile(int64_t padded) : queries_(padded), outputs_(padded), copy_(kSpan * padded) {}

  bool allocated() const { return queries_ && outputs_ && copy_; }

  void attend(const KeyHead& head, int64_t first, int count, const float* queries, float* out) {
    start(head, first, count, queries);
    for (int64_t key = head.begin(first), end = head.end(first + count - 1); key < end; key += kSpan) {
      const int keys = lesser<int64_t>(kSpan, end - key);
      memset(scores_, 0, sizeof scores_);
      multiply(scores_, keys, head.rows(head.cache.keys, key, keys, copy_), head.padded, 1, queries_, head.size);
      if (head.step.mask || key < head.begin(first + count - 1) || key + keys > head.end(first)) mask(head, key, keys);
      exponentiate(keys, head.size);
      multiply(outputs_, head.size, head.rows(head.cache.values, key, keys, copy_), 1, head.padded, scores_, keys);
    }
    for (int q = 0; q < count; ++q) {
      const float factor = totals_[q] == 0 ? 0 : 1 / totals_[q];  // A query that sees only padding gives zeros.
      float* const to = out + head.place(first + q);
      for (int64_t i = 0; i < head.size; ++i) to[i] = outputs_[i][q] * factor;
    }
  }

 private:
  void start(const KeyHead& head, int64_t first, int count, const float* queries) {
    memset(outputs_, 0, head.size * sizeof(Row));
    for (int q = 0; q < kPanelWidth; ++q) {
      const int64_t query = first + lesser(q, count - 1);
      const float* const from = queries + head.place(query);
      for (int64_t i = 0; i < head.size; ++i) queries_[i][q] = from[i] * head.layer.attention_scale;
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

// For decoding, where queries are too few to fill the lanes: those run along a head, and each task takes a span of
// keys. A task leaves a partial result for each query: `padded` weighted sums of values, then the maximum and the
// total.
//
// As in linear_stream.h, memory is read in several places at once. The span is cut into kLanes parts, and batch n has
// key n of each part.
class KeySpan {
  // kLanes keys or values, `pitch` floats apart.
  struct Batch {
    const float* rows;
    int64_t pitch;
  };

 public:
  static constexpr int kKeys = 512, kMostQueries = 16;

  explicit KeySpan(int64_t padded) : queries_(kMostQueries * padded), copy_(kLanes * padded) {}

  bool allocated() const { return queries_ && copy_; }

  void attend(const KeyHead& head, int64_t first, int keys, int count, const float* queries, float* partials) {
    const int64_t pitch = head.padded + 2;
    first_ = first, keys_ = keys, batches_ = ceil_div(keys, kLanes);
    prefetch_if_short(head);
    for (int q = 0; q < count; ++q) stage(queries + head.place(q), head.size, queries_ + q * head.padded, head.padded);
    for (int n = 0; n < batches_; ++n) {
      const Batch batch = read(head, head.cache.keys, n);
      for (int q = 0; q < count; ++q)
        scores_[q][n] = dots(queries_ + q * head.padded, batch, head.padded) * head.layer.attention_scale;
    }
    for (int q = 0; q < count; ++q) exponentiate(head, q, partials + q * pitch);
    for (int n = 0; n < batches_; ++n) {
      const Batch batch = read(head, head.cache.values, n);
      for (int q = 0; q < count; ++q) add_values(partials + q * pitch, scores_[q][n], batch, head.padded);
    }
  }

  // Joins one query's partial results, which lie `pitch` apart.
  static void join(const KeyHead& head, int64_t query, const float* partials, int64_t spans, int64_t pitch,
                   float* out) {
    float maximum = greater(kLowestScore, head.sink(query));
    for (int64_t s = 0; s < spans; ++s) maximum = greater(partials[s * pitch + head.padded], maximum);
    float total = exp(head.sink(query) - maximum);
    memset(out, 0, head.size * sizeof(float));
    for (const float* partial = partials; partial < partials + spans * pitch; partial += pitch) {
      const float factor = exp(partial[head.padded] - maximum);
      total += factor * partial[head.padded + 1];
      add_scaled(out, partial, factor, head.size);
    }
    const float factor = total == 0 ? 0 : 1 / total;
    for (int64_t i = 0; i < head.size; ++i) out[i] *= factor;
  }

 private:
  // The hardware prefetcher needs long runs, so a short span is requested all at once.
  MXQ_INLINE void prefetch_if_short(const KeyHead& head) const {
    const int64_t size = size_of(head.step.cache_dtype), start = (head.offset + first_ * head.size) * size;
    for (int64_t i = 0; batches_ <= 8 && i < keys_ * head.size * size; i += 64) {
      prefetch<kToL2>(head.cache.keys, start + i), prefetch<kToL2>(head.cache.values, start + i);
    }
  }

  // Batch n of the keys or the values. Rows past the span are zeros.
  MXQ_INLINE Batch read(const KeyHead& head, const void* data, int n) {
    const int64_t start = head.offset + (first_ + n) * head.size, pitch = batches_ * head.size;
    if (head.is_readable() && n + (kLanes - 1) * batches_ < keys_)
      return {static_cast<const float*>(data) + start, pitch};
    for (int j = 0; j < kLanes; ++j) {
      const bool real = n + j * batches_ < keys_;
      stage({data, head.step.cache_dtype}, real ? start + j * pitch : 0, real ? head.size : 0, copy_ + j * head.padded,
            head.padded);
    }
    return {copy_, head.padded};
  }

  // The query's dot product with each key of a batch.
  static MXQ_INLINE F32 dots(const float* query, const Batch& keys, int64_t padded) {
    F32 sums[kLanes] = {};
    for (int64_t i = 0; i < padded; i += kLanes) {
      const F32 q = load<F32>(query + i);
      unroll<kLanes>([&](auto j)
                         MXQ_LAMBDA { sums[j] = mul_add(q, load<F32>(keys.rows + j * keys.pitch + i), sums[j]); });
    }
    return sum_each(sums);
  }

  // Masks a query's scores, and turns them into weights under their maximum.
  void exponentiate(const KeyHead& head, int query, float* partial) {
    F32* const scores = scores_[query];
    for (int key = 0; key < keys_ && head.step.mask; ++key) {
      if (head.is_padding(first_ + key)) scores[key % batches_][key / batches_] = -kInfinity;
    }
    const int32_t begin = head.begin(query) - first_, end = lesser<int64_t>(keys_, head.end(query) - first_);
    F32 maxima = splat<F32>(kLowestScore), totals = {};
    for (int n = 0; n < batches_; ++n) {
      const I32 key = lane_index() * batches_ + n;
      scores[n] = ((key >= begin) & (key < end)) ? scores[n] : splat<F32>(-kInfinity);
      maxima = greater(scores[n], maxima);
    }
    const F32 maximum = across_lanes(maxima, [](F32 a, F32 b) MXQ_LAMBDA { return greater(a, b); });
    for (int n = 0; n < batches_; ++n) totals += scores[n] = exp(scores[n] - maximum);
    memset(partial, 0, head.padded * sizeof(float));
    partial[head.padded] = maximum[0], partial[head.padded + 1] = sum_lanes(totals);
  }

  static MXQ_INLINE void add_values(float* sums, const F32& weights, const Batch& values, int64_t padded) {
    F32 w[kLanes];
    unroll<kLanes>([&](auto j) MXQ_LAMBDA { w[j] = splat<F32>(weights[int(j)]); });
    for (int64_t i = 0; i < padded; i += kLanes) {
      F32 sum[2] = {load<F32>(sums + i)};
      unroll<kLanes>([&](auto j) MXQ_LAMBDA {
        sum[j % 2] = mul_add(w[j], load<F32>(values.rows + j * values.pitch + i), sum[j % 2]);
      });
      store(sums + i, sum[0] + sum[1]);
    }
  }

  const Scratch<float> queries_, copy_;
  int64_t first_;
  int keys_, batches_;
  F32 scores_[kMostQueries][kKeys / kLanes];
};

// `queries` and `out` are [sequences, tokens, heads, head size]. The new tokens' keys and values are in the cache.
int32_t attend(const mxq_context& context, const mxq_decoder& model, const mxq_layer& layer, const mxq_step& step,
               const mxq_cache& cache, const float* queries, float* out) {
  const auto head_at = [&](int64_t index) { return KeyHead(model, layer, step, cache, index); };
  const KeyHead first_head = head_at(0);  // All have the same sizes.
  const int64_t heads = step.sequences * model.key_heads, count = step.tokens * first_head.group;
  const int64_t first_key = first_head.begin(0), keys = first_head.end(count - 1) - first_key;
  if (count > KeySpan::kMostQueries) {
    const int64_t tiles = ceil_div(count, kPanelWidth);
    return parallel(context, heads * tiles, kPanelWidth * keys * first_head.size / 4, [&](int64_t begin, int64_t end) {
      QueryTile tile(first_head.padded);
      if (!tile.allocated()) return MXQ_OUT_OF_MEMORY;
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task % tiles * kPanelWidth;
        tile.attend(head_at(task / tiles), first, lesser<int64_t>(kPanelWidth, count - first), queries, out);
      }
      return MXQ_OK;
    });
  }

  // Spans of equal length, and an even number of them, which divides well among threads.
  const int64_t span_keys = round_up(ceil_div(keys, round_up(ceil_div(keys, KeySpan::kKeys), 2)), kLanes);
  const int64_t spans = ceil_div(keys, span_keys), pitch = count * (first_head.padded + 2);
  const Scratch<float> partials(heads * spans * pitch);
  if (!partials) return MXQ_OUT_OF_MEMORY;
  MXQ_TRY(parallel(context, heads * spans, count * keys / spans * first_head.size, [&](int64_t begin, int64_t end) {
    KeySpan span(first_head.padded);
    if (!span.allocated()) return MXQ_OUT_OF_MEMORY;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t done = task % spans * span_keys;
      span.attend(head_at(task / spans), first_key + done, lesser(span_keys, keys - done), count, queries,
                  partials + task * pitch);
    }
    return MXQ_OK;
  }));
  return for_each(context, heads, count * spans * first_head.size, [&](int64_t index) {
    const KeyHead head = head_at(index);
    for (int64_t q = 0; q < count; ++q)
      KeySpan::join(head, q, partials + index * spans * pitch + q * (first_head.padded + 2), spans, pitch,
                    out + head.place(q));
  });
}
