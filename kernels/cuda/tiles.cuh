// How the fast casts move 16-bit values. A thread takes a piece of 32 of them, whatever rows and blocks they are in.
#pragma once

#include "launch.cuh"

namespace mxq {

// A chunk is 16 bytes: 8 dense values.
constexpr int kPiece = 32, kChunks = kPiece / 8;

// Whether both arrays are whole and aligned pieces, along whichever axis.
inline bool has_whole_pieces(const mxq_dense& x, const mxq_packed& packed) {
  const mxq_format& f = *packed.format;
  return x.dtype != MXQ_FLOAT32 && x.length % kPiece == 0 && x.length % f.block_size == 0 && aligned(x.data, 16) &&
         aligned(packed.data, 16) && !f.fbgemm && !f.interleaved;
}

// Whether those pieces also lie one after another.
inline bool in_pieces(const mxq_dense& x, const mxq_packed& packed) {
  return x.inner == 1 && has_whole_pieces(x, packed);
}

// A cast fetches its input into the L2 cache this far ahead, 1 MB, so that memory stays busy while threads
// compute. At 16 MB, an H100 evicts it before it is used.
constexpr int kPrefetchPieces = 1 << 14;

// The pieces of a thread block. Loads past their end repeat the last, which takes fewer instructions than skipping
// them.
struct Span {
  int64_t first;
  uint32_t count;
  bool prefetches;  // whether this thread's piece has another kPrefetchPieces after it

  MXQ_DEVICE explicit Span(int64_t pieces)
      : first(int64_t(blockIdx.x) * kThreads),
        count(uint32_t(lesser<int64_t>(pieces - first, kThreads))),
        prefetches(pieces - first >= kPrefetchPieces + kThreads) {}

  MXQ_DEVICE uint32_t last_chunk() const { return count * kChunks - 1; }
};

// Where in the span a thread's chunk i lies, in memory order.
MXQ_DEVICE uint32_t chunk_index(int i) { return (warp_index() * kChunks + i) * kWarp + lane_index(); }

// A warp's 32 dense pieces. Global memory is fastest when neighbouring lanes touch neighbouring chunks, so they change
// hands here. A gap after every 8 chunks keeps both orders free of bank conflicts.
struct Tile {
  uint4 slots[kWarp * kChunks / 8 * 9];

  MXQ_DEVICE uint4& in_memory_order(int i) { return slots[i * (kWarp / 8 * 9) + lane_index() + lane_index() / 8]; }
  MXQ_DEVICE uint4& in_own_piece(int i) { return slots[lane_index() * kChunks + lane_index() / 2 + i]; }

  // The whole warp must call `read` and `write`.
  MXQ_DEVICE void read(const uint4* x, const Span& span) {
    x += span.first * kChunks;
    uint4 chunks[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = load<uint4>(x + lesser(chunk_index(i), span.last_chunk()));
    if (span.prefetches) prefetch_l2(x + (kPrefetchPieces + threadIdx.x) * kChunks);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) in_memory_order(i) = chunks[i];
    __syncwarp();
  }

  MXQ_DEVICE void write(uint4* out, const Span& span) {
    __syncwarp();
    out += span.first * kChunks + chunk_index(0);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (chunk_index(i) <= span.last_chunk()) store(out + i * kWarp, in_memory_order(i));
    }
  }

  MXQ_DEVICE void take_own_piece(Pair (&values)[kPiece / 2]) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = in_own_piece(i);
      values[4 * i] = chunk.x, values[4 * i + 1] = chunk.y, values[4 * i + 2] = chunk.z, values[4 * i + 3] = chunk.w;
    }
  }
};

}  // namespace mxq
