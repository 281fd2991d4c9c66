// What the kernels of a weight-only matmul share: its operands, and which rows of x go with which matrix of a stack.
#pragma once

#include "packed.cuh"

namespace mxq {

// The longest pipeline of the tensor-core product.
constexpr int kMostStages = 4;

// Rows of x that one thread block multiplies by matrix `group`.
struct RowTile {
  int32_t group, first, count;
};

// The rows of x, cut into a group for each matrix, and each group into tiles of 2^tile_bits rows.
struct Groups {
  const int32_t* ends;  // on the device; null if the groups are of one size
  int32_t count, rows;

  explicit Groups(const mxq_product& call) : ends(call.ends), count(int32_t(call.groups)), rows(int32_t(call.rows)) {}

  // The most tiles that there can be, whatever `ends` holds.
  int64_t most_tiles(int tile_bits) const {
    if (!ends) return count * ceil_div(rows / count, 1 << tile_bits);
    return (rows + ((int64_t(1) << tile_bits) - 1) * lesser(count, rows)) >> tile_bits;
  }

  // An offset that is out of range cannot be reported from here, so it is clamped.
  MXQ_DEVICE int32_t end_of(int32_t group) const {
    return group < 0 ? 0 : lesser(greater(load<int32_t>(ends + lesser(group, count - 1)), 0), rows);
  }

  // Tile `index`, or one of no rows past the last. The whole warp must call it.
  MXQ_DEVICE RowTile tile(uint32_t index, int tile_bits) const {
    const int32_t tile_rows = 1 << tile_bits;
    const auto within = [&](int32_t group, int32_t begin, int32_t size) {
      const int32_t skipped = index << tile_bits;
      return RowTile{group, begin + skipped, lesser(size - skipped, tile_rows)};
    };
    if (!ends && count == 1) return within(0, 0, rows);  // A single matrix needs no divisions.
    if (!ends) {
      const uint32_t size = uint32_t(rows) / count, tiles = (size + tile_rows - 1) >> tile_bits, group = index / tiles;
      index -= group * tiles;
      return within(group, group * size, size);
    }
    // Each lane takes a group, and learns how many tiles the lanes before it have.
#pragma unroll 1
    for (int32_t first = 0; first < count; first += kWarp) {
      const int32_t begin = end_of(first + lane_index() - 1), size = greater(end_of(first + lane_index()) - begin, 0);
      const uint32_t tiles = (size + tile_rows - 1) >> tile_bits;
      uint32_t before = 0, total = tiles;
#pragma unroll 1
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const uint32_t others = __shfl_xor_sync(kAllLanes, total, distance);
        before += lane_index() & distance ? others : 0, total += others;
      }
      // A vote or a shuffle from one lane tells the compiler that the warp stays together.
      if (const int owner = __popc(__ballot_sync(kAllLanes, before + tiles <= index)); owner < kWarp) {
        index -= __shfl_sync(kAllLanes, before, owner);
        return within(first + owner, __shfl_sync(kAllLanes, begin, owner), __shfl_sync(kAllLanes, size, owner));
      }
      index -= __shfl_sync(kAllLanes, total, 0);
    }
    return {};
  }
};

// The tensor-core product. Returns MXQ_NOT_FUSED if it does not serve these operands or this GPU.
int32_t tensor_product(const mxq_context& context, mxq_product& call);

}  // namespace mxq
