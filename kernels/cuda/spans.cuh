// Which pieces a thread block of the tiled casts takes, and how their dense values reach its threads. `RowSpan` and
// `ColumnSpan` have one interface. All threads must call `read` and `write`.
#pragma once

#include "tiles.cuh"

namespace mxq::tiled {

// A dense array [outer, length, inner] in pieces, which run along `length`.
struct Shape {
  int64_t pieces;
  uint32_t row_pieces, inner;

  explicit Shape(const mxq_dense& x)
      : pieces(x.outer * x.length * x.inner / kPiece),
        row_pieces(uint32_t(x.length / kPiece)),
        inner(uint32_t(x.inner)) {}
};

// With inner == 1, a piece's values are neighbours in memory.
struct RowSpan : Span {
  // The most thread blocks of a cast that fit a multiprocessor without spilling registers.
  static constexpr int kCastBlocks = 4;

  int64_t piece;  // this thread's, counted in the packed array
  bool live;      // false for threads past the end, which repeat the last piece

  MXQ_DEVICE explicit RowSpan(const Shape& shape)
      : Span(shape.pieces), piece(first + lesser(threadIdx.x, count - 1)), live(threadIdx.x < count) {}

  static MXQ_DEVICE bool is_outside(const Shape&) { return false; }

  static Grid grid(const mxq_dense& x) { return {ceil_div(Shape(x).pieces, kThreads)}; }

  MXQ_DEVICE void read(const uint4* x, Tile* tiles, Pair (&pairs)[kPiece / 2]) const {
    tiles[warp_index()].read(x, *this);
    tiles[warp_index()].take_own_piece(pairs);
  }

  MXQ_DEVICE void write(uint4* out, Tile* tiles, const Pair (&pairs)[kPiece / 2]) const {
    Tile& tile = tiles[warp_index()];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      tile.in_own_piece(i) = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
    }
    tile.write(out, *this);
  }
};

// Otherwise a piece runs down a column. A thread block moves 128 lines of 64 columns through shared memory, and four
// neighbouring lanes take the pieces of one column, which are neighbours in the packed array.
struct ColumnSpan {
  static constexpr int kCastBlocks = 3;
  static constexpr int kDown = 4, kColumns = kThreads / kDown, kLineChunks = kColumns / 8;
  // So many consecutive thread blocks lie below each other, and the next ones beside them. Those that run at once then
  // touch long runs of both arrays.
  static constexpr int kStacked = 8;
  // A gap after every 32 lines puts those four lanes in different banks.
  static constexpr int kBandChunks = kPiece * kLineChunks + 1;
  static_assert(kDown * kBandChunks * sizeof(uint4) <= kWarps * sizeof(Tile));

  int64_t piece;
  bool live;
  int64_t first_chunk,
      band_chunks;  // in memory: this thread's chunk of the first 32 lines, and the step to the next 32
  uint32_t bands;   // how many of its four chunks lie inside the array

  MXQ_DEVICE explicit ColumnSpan(const Shape& shape) : band_chunks(int64_t(shape.inner) * (kPiece / 8)) {
    const uint32_t top = top_piece(), left = blockIdx.x / kStacked * kColumns;
    const uint32_t down = top + threadIdx.x % kDown, column = left + threadIdx.x / kDown;
    live = down < shape.row_pieces && column < shape.inner;
    piece = live ? (int64_t(blockIdx.z) * shape.inner + column) * shape.row_pieces + down : 0;
    const uint32_t across = left / 8 + threadIdx.x % kLineChunks, line = threadIdx.x / kLineChunks;
    first_chunk =
        (int64_t(blockIdx.z) * shape.row_pieces + top) * band_chunks + int64_t(line) * (shape.inner / 8) + across;
    bands = across < shape.inner / 8 ? shape.row_pieces - top : 0;
  }

  static MXQ_DEVICE uint32_t top_piece() { return (blockIdx.y * kStacked + blockIdx.x % kStacked) * kDown; }

  // Such a thread block must return at once.
  static MXQ_DEVICE bool is_outside(const Shape& shape) { return top_piece() >= shape.row_pieces; }

  static Grid grid(const mxq_dense& x) {
    return {ceil_div(x.inner, kColumns) * kStacked, ceil_div(x.length / kPiece, kDown * kStacked), x.outer};
  }

  // A narrow array would leave most threads idle.
  static bool serves(const mxq_dense& x, const mxq_format& format) {
    const bool fits = x.inner <= INT32_MAX && x.outer <= Grid::kMostY && grid(x).y <= Grid::kMostY;
    return x.inner >= kColumns / 2 && x.inner % 8 == 0 && x.outer > 0 && x.length > 0 && fits &&
           format.block_size <= kDown * kPiece;
  }

  static MXQ_DEVICE uint4& own_chunk(Tile* tiles, int band) {
    return reinterpret_cast<uint4*>(tiles)[band * kBandChunks + threadIdx.x];
  }

  static MXQ_DEVICE uint16_t& own_value(Tile* tiles, int line) {
    const uint32_t chunk = threadIdx.x % kDown * kBandChunks + line * kLineChunks;
    return reinterpret_cast<uint16_t*>(tiles)[chunk * 8 + threadIdx.x / kDown];
  }

  MXQ_DEVICE void read(const uint4* x, Tile* tiles, Pair (&pairs)[kPiece / 2]) const {
    uint4 chunks[kDown] = {};
#pragma unroll
    for (uint32_t i = 0; i < kDown; ++i) {
      if (i < bands) chunks[i] = load<uint4>(x + first_chunk + i * band_chunks);
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) own_chunk(tiles, i) = chunks[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) pairs[i / 2] = own_value(tiles, i) + own_value(tiles, i + 1) * 0x10000u;
  }

  MXQ_DEVICE void write(uint4* out, Tile* tiles, const Pair (&pairs)[kPiece / 2]) const {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) own_value(tiles, i) = uint16_t(pairs[i / 2] >> i % 2 * 16);
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < kDown; ++i) {
      if (i < bands) store(out + first_chunk + i * band_chunks, own_chunk(tiles, i));
    }
  }
};

}  // namespace mxq::tiled
