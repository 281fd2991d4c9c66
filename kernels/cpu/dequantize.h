// Dequantizing: chunks of blocks from the decoder to their places in a dense array.
#pragma once

#include "decode.h"
#include "rotate.h"

// Decoder::values, rotated back if `unrotate`.
template <class T>
void decode_runs(const Decoder& decoder, const Blocks& b, bool unrotate, const Runs& runs, T* out) {
  if (!unrotate) return decoder.values(runs, out);
  const int count = runs.blocks * runs.count * b.size;
  alignas(64) float staged[kChunk];
  decoder.values(runs, staged);
  rotate(staged, count, b.size);
  for (int i = 0; i < count; i += kLanes)
    store_floats(out + i, saturate(load<F32>(staged + i), dtype_limit(kDtype<T>)));
}

// Writes `height` values of up to kLanes rows, which lie `padded` apart in `staged`, as the columns of `out`. It fills
// whole squares of kLanes x kLanes, with zeros for the missing rows.
template <class T>
MXQ_INLINE void store_transposed(T* staged, int64_t rows, int64_t padded, int64_t height, T* out, int64_t pitch) {
  memset(staged + rows * padded, 0, (kLanes - rows) * padded * sizeof(T));
  for (int64_t i = 0; i < height; i += kLanes) {
    F32 v[kLanes];
    unroll<kLanes>([&](auto j) MXQ_LAMBDA { v[j] = load_floats(staged + j * padded + i); });
    transpose(v);
    unroll<kLanes>([&](auto j) MXQ_LAMBDA { store_exact(out + (i + j) * pitch, v[j]); });
  }
}

// store_transposed for packed rows, from position `start`.
template <class T>
void decode_transposed(const Decoder& decoder, const Blocks& b, bool unrotate, int64_t row, int64_t rows, int64_t start,
                       int64_t height, T* out, int64_t pitch) {
  const int64_t blocks = ceil_div(height, b.size);
  alignas(64) T staged[kChunk];
  decode_runs(decoder, b, unrotate, {row * b.per_row + (start >> b.shift), blocks, rows, b.per_row}, staged);
  store_transposed(staged, rows, blocks * b.size, height, out, pitch);
}

template <class T>
int32_t dequantize_rows(const mxq_context& context, const Decoder& decoder, const Blocks& b, T* out) {
  const int64_t per_chunk = kChunk / b.size;
  return parallel(context, ceil_div(b.total, per_chunk), kChunk, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const Runs runs = {chunk * per_chunk, lesser(per_chunk, b.total - chunk * per_chunk)};
      alignas(64) T padded[kChunk];
      decode_runs(decoder, b, b.format.hadamard, runs, b.ragged() ? padded : out + chunk * kChunk);
      if (!b.ragged()) continue;
      b.for_each_row(runs.first, runs.blocks, [&](int64_t row, int64_t column, int64_t offset, int64_t n) {
        memcpy(out + row * b.length + column, padded + offset, n * sizeof(T));
      });
    }
    return MXQ_OK;
  });
}

template <class T>
int32_t dequantize_columns(const mxq_context& context, const Decoder& decoder, const Blocks& b,
                           const mxq_dense& dense) {
  // As in scan_columns, a tile passes through a compact copy, so that memory sees long runs.
  const ColumnTiles tiles(dense, Ahead::kPiece / sizeof(T));
  const int64_t pitch = tiles.width + 64 / sizeof(T);
  return parallel(context, tiles.count(), tiles.cost(), [&](int64_t begin, int64_t end) {
    const Scratch<T> copy(tiles.kHeight * pitch);
    if (!copy) return MXQ_OUT_OF_MEMORY;
    for (int64_t index = begin; index < end; ++index) {
      const ColumnTiles::Tile tile = tiles[index];
      for (int64_t column = 0; column < tile.width; column += kLanes) {
        decode_transposed<T>(decoder, b, b.format.hadamard, tile.row + column,
                             lesser<int64_t>(kLanes, tile.width - column), tile.start, tile.height, copy + column,
                             pitch);
      }
      T* const out = static_cast<T*>(dense.data) + tile.offset;
      for (int64_t i = 0; i < tile.height; ++i) memcpy(out + i * dense.inner, copy + i * pitch, tile.width * sizeof(T));
    }
    return MXQ_OK;
  });
}

int32_t dequantize(const mxq_context& context, const mxq_packed& packed, const mxq_dense& out) {
  const Blocks b(packed, out.outer * out.inner, out.length);
  const Decoder decoder(b, packed.tensor_scale);
  return with_dtype(out.dtype, [&](auto zero) {
    using T = decltype(zero);
    expect_writes(out.data, out.outer * out.length * out.inner * sizeof(T));
    return out.inner == 1 ? dequantize_rows(context, decoder, b, static_cast<T*>(out.data))
                          : dequantize_columns<T>(context, decoder, b, out);
  });
}
