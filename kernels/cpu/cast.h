// The cast: cutting a dense array into chunks of whole blocks for the encoder.
#pragma once

#include "encode.h"
#include "rotate.h"

// Takes the place of the encoder in the first pass of a cast with a tensor scale.
class LargestFinite {
 public:
  LargestFinite(const Blocks& blocks, int32_t* result) : size_(blocks.size), result_(result) {}

  template <class T>
  void operator()(const T* x, const Runs& runs, Ahead next) {
    for (int i = 0; i < runs.blocks * runs.count * size_; i += kLanes * size_) {
      for (size_t line = 0; line < kLanes * size_ * sizeof(T); line += 64)
        prefetch(next.start, next.offset(i * sizeof(T) + line));
      const I32 amax = block_maxima(x + i, size_);
      largest_ = greater(largest_, amax < kInfBits ? amax : I32{});
    }
  }

  ~LargestFinite() {
    int32_t mine = 0, seen = 0;
    for (int i = 0; i < kLanes; ++i) mine = greater(mine, largest_[i]);
    while (seen < mine &&
           !__atomic_compare_exchange_n(result_, &seen, mine, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

 private:
  const int32_t size_;
  int32_t* const result_;
  I32 largest_ = {};
};

// Whether values reach the encoder without a rotation or a row scale.
MXQ_INLINE bool is_encoded_as_is(const Blocks& b) { return !b.format.hadamard && b.format.scale_type != MXQ_SCALE_ROW; }

// Hands blocks that were copied to `staged` on to the consumer, after what must come before encoding.
template <class Consumer>
void consume_staged(const Blocks& b, const float* signs, float* staged, const Runs& runs, Ahead next,
                    Consumer& consume) {
  const int64_t count = runs.blocks * runs.count, padded = ceil_div(count, kLanes) * kLanes;
  memset(staged + count * b.size, 0, (padded - count) * b.size * sizeof(float));
  for (int64_t run = 0; b.format.scale_type == MXQ_SCALE_ROW && run < runs.count; ++run) {
    b.for_each_row(runs.first + run * runs.pitch, runs.blocks, [&](int64_t row, int64_t, int64_t offset, int64_t n) {
      float* const x = staged + run * runs.blocks * b.size + offset;
      const float scale = b.row_scale(row);
      for (int64_t i = 0; i < n; i += kLanes) store(x + i, load<F32>(x + i) / scale);
    });
  }
  if (b.format.hadamard) rotate(staged, count * b.size, b.size, signs);
  consume(static_cast<const float*>(staged), runs, next);
}

template <class T, class MakeConsumer>
int32_t scan_rows(const mxq_context& context, const T* x, const Blocks& b, const float* signs, MakeConsumer make) {
  const int64_t per_chunk = kChunk / b.size;
  const bool direct = !b.ragged() && is_encoded_as_is(b);
  return parallel(context, ceil_div(b.total, per_chunk), kChunk, [&](int64_t begin, int64_t end) {
    auto consume = make();
    alignas(64) float staged[kChunk];
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Runs runs = {chunk * per_chunk, lesser(per_chunk, b.total - chunk * per_chunk)};
      if (direct && runs.blocks % kLanes == 0) {
        consume(x + chunk * kChunk, runs, Ahead{x + (runs.first + runs.blocks) * b.size});
        continue;
      }
      const T* next = x;
      b.for_each_row(runs.first, runs.blocks, [&](int64_t row, int64_t column, int64_t offset, int64_t count) {
        stage(x + row * b.length + column, count, staged + offset, ceil_div(count, b.size) * b.size);
        next = x + row * b.length + column + count;
      });
      consume_staged(b, signs, staged, runs, Ahead{next}, consume);
    }
    return MXQ_OK;
  });
}

// Writes `height` values of kLanes columns, whose rows lie `pitch` apart, as rows: as floats, or as 16-bit values,
// which move in pairs.
template <class T, class Staged>
MXQ_INLINE void stage_columns(const T* from, int64_t pitch, int64_t height, Staged* to) {
  constexpr int kPerLane = 4 / sizeof(Staged);
  for (int64_t i = 0; i < height; i += kPerLane * kLanes) {
    I32 v[kLanes];
    unroll<kLanes>([&](auto j) MXQ_LAMBDA {
      const T* const row = from + (i + kPerLane * j) * pitch;
      if constexpr (kPerLane == 1) v[j] = I32(load_floats(row));
      if constexpr (kPerLane == 2) v[j] = widen(&row->bits) | I32(U32(widen(&row[pitch].bits)) << 16);
    });
    transpose(v);
    unroll<kLanes>([&](auto j) MXQ_LAMBDA { store(to + j * height + i, v[j]); });
  }
}

template <class T, class MakeConsumer>
int32_t scan_columns(const mxq_context& context, const mxq_dense& dense, const Blocks& b, const float* signs,
                     MakeConsumer make) {
  // A tile is first copied row by row: memory is slow to read a cache line here and there, and rows that lie a power
  // of two apart evict each other.
  const ColumnTiles tiles(dense, Ahead::kPiece / sizeof(T));
  const int64_t pitch = tiles.width + 64 / sizeof(T);
  return parallel(context, tiles.count(), tiles.cost(), [&](int64_t begin, int64_t end) {
    const Scratch<T> copy(tiles.kHeight * pitch);
    if (!copy) return MXQ_OUT_OF_MEMORY;
    auto consume = make();
    alignas(64) float staged[kChunk];
    for (int64_t index = begin; index < end; ++index) {
      const ColumnTiles::Tile tile = tiles[index], following = tiles[lesser(index + 1, end - 1)];
      const T* const next = static_cast<const T*>(dense.data) + following.offset;
      const T* const x = static_cast<const T*>(dense.data) + tile.offset;
      const int64_t blocks = ceil_div(tile.height, b.size), height = blocks * b.size;
      for (int64_t i = 0; i < tile.height; ++i) {
        memcpy(copy + i * pitch, x + i * dense.inner, tile.width * sizeof(T));
      }
      memset(copy + tile.height * pitch, 0, (height - tile.height) * pitch * sizeof(T));
      for (int64_t column = 0; column < tile.width; column += kLanes) {
        const Ahead ahead = {next + column * following.height / tile.width * dense.inner,
                             dense.inner * int64_t(sizeof(T))};
        const Runs runs = {(tile.row + column) * b.per_row + tile.start / b.size, blocks,
                           lesser<int64_t>(kLanes, tile.width - column), b.per_row};
        if (is_encoded_as_is(b) && runs.count == kLanes && height % (2 * kLanes) == 0) {
          T* const rows = reinterpret_cast<T*>(staged);
          stage_columns<T>(copy + column, pitch, height, rows);
          consume(static_cast<const T*>(rows), runs, ahead);
        } else {
          stage_columns<T>(copy + column, pitch, height, staged);
          consume_staged(b, signs, staged, runs, ahead, consume);
        }
      }
    }
    return MXQ_OK;
  });
}

// Calls a consumer, which make() returns for each thread, on every block of x.
template <class MakeConsumer>
int32_t scan(const mxq_context& context, const mxq_dense& x, const Blocks& b, const float* signs, MakeConsumer make) {
  return with_dtype(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    return x.inner == 1 ? scan_rows(context, static_cast<const T*>(x.data), b, signs, make)
                        : scan_columns<T>(context, x, b, signs, make);
  });
}

// The tensor scale of x, for a format with e4m3 scales.
int32_t find_tensor_scale(const mxq_context& context, const mxq_dense& x, const Blocks& b, const float* signs,
                          float* result) {
  if (b.format.fixed_scale > 0) {
    *result = b.format.fixed_scale;
    return MXQ_OK;
  }
  int32_t amax = 0;
  MXQ_TRY(scan(context, x, b, signs, [&] { return LargestFinite(b, &amax); }));
  // The loop is there for its floating-point mode.
  return for_each(context, 1, 1, [&](int64_t) {
    const float scale = tensor_scale_for(as_float(amax), cast_element(b.format));
    *result = b.format.q5_0 ? q5_0_tensor_scale(scale) : scale;
  });
}

// `cast` under a given tensor scale.
int32_t encode_blocks(const mxq_context& context, const mxq_dense& x, const Blocks& b, const mxq_rounding& rounding,
                      float tensor_scale) {
  expect_writes(b.data, b.total * b.stride);
  return scan(context, x, b, rounding.signs, [&] { return Encoder(b, rounding, tensor_scale); });
}

int32_t cast(const mxq_context& context, const mxq_dense& x, const mxq_packed& out, const mxq_rounding& rounding) {
  const Blocks b(out, x.outer * x.inner, x.length);
  if (b.format.scale_type != MXQ_SCALE_E4M3) return encode_blocks(context, x, b, rounding, 1);
  MXQ_TRY(find_tensor_scale(context, x, b, rounding.signs, out.tensor_scale));
  return encode_blocks(context, x, b, rounding, *out.tensor_scale);
}
