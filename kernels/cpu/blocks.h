// Where blocks lie. They are numbered in the order of the packed rows, and worked on in chunks that fit the L1 cache.
#pragma once

#include "memory.h"

// Values in a chunk: a whole number of vectors of blocks, at any block size.
constexpr int kChunk = 4096, kChunkBlocks = kChunk / 16;

struct Blocks {
  Blocks(const mxq_packed& packed, int64_t rows, int64_t length)
      : format(*packed.format),
        size(format.block_size),
        shift(__builtin_ctz(size)),
        payload(payload_bytes(format)),
        stride(block_stride(format)),
        length(length),
        per_row(ceil_div(length, size)),
        total(rows * per_row),
        data(packed.data),
        scales(static_cast<uint8_t*>(packed.scales)) {}

  int64_t padded() const { return per_row * size; }  // a row's length with its padding
  bool ragged() const { return length != padded(); }
  float row_scale(int64_t row) const { return load<float>(scales + row * sizeof(float)); }

  // Quicker than a call to memcpy.
  MXQ_INLINE void copy_payload(uint8_t* to, const uint8_t* from) const {
    if (payload == 16) return void(memcpy(to, from, 16));
    for (int i = 0; i < payload; i += 4) memcpy(to + i, from + i, 4);
  }

  // Calls body(row, column, offset, count) for each part of a row in `count` blocks from `first`. `offset` counts
  // values from the first block's start, and `count` leaves out the padding.
  template <class Body>
  MXQ_INLINE void for_each_row(int64_t first, int64_t count, Body body) const {
    int64_t row = first / per_row, block = first - row * per_row;
    for (int64_t done = 0; done < count; ++row, block = 0) {
      const int64_t blocks = lesser(count - done, per_row - block);
      body(row, block * size, done * size, lesser(blocks * size, length - block * size));
      done += blocks;
    }
  }

  const mxq_format format;
  const int32_t size, shift, payload, stride;
  const int64_t length, per_row, total;
  uint8_t *const data, *const scales;
};

// `count` runs of `blocks` neighbouring blocks; the first starts at block `first`, and the others `pitch` apart.
struct Runs {
  int64_t first, blocks, count = 1, pitch = 0;
};

// Memory that will be read next, in pieces of kPiece bytes that lie `pitch` apart. Fetching it a line at a time
// between computations keeps memory and the vector units busy together.
struct Ahead {
  static constexpr uint32_t kPiece = 512;
  const void* start;
  int64_t pitch = kPiece;

  MXQ_INLINE int64_t offset(uint32_t bytes) const { return bytes / kPiece * pitch + bytes % kPiece; }
};

// When blocks run down the columns of a matrix, it is cut into tiles, and kLanes columns at a time are transposed.
struct ColumnTiles {
  static constexpr int64_t kHeight = kChunk / 16;

  ColumnTiles(const mxq_dense& x, int64_t width)
      : x(x), width(width), down(ceil_div(x.length, kHeight)), across(ceil_div(x.inner, width)) {}

  struct Tile {
    int64_t offset;      // of its first value in the dense array
    int64_t row, start;  // the packed row of its first column, and its first position in that row
    int64_t height, width;
  };

  int64_t count() const { return x.outer * down * across; }
  int64_t cost() const { return lesser(kHeight, x.length) * lesser(width, x.inner); }

  Tile operator[](int64_t index) const {
    const int64_t column = index % across * width, start = index / across % down * kHeight,
                  outer = index / across / down;
    return {(outer * x.length + start) * x.inner + column, outer * x.inner + column, start,
            lesser(kHeight, x.length - start), lesser(width, x.inner - column)};
  }

  const mxq_dense x;
  const int64_t width, down, across;
};
