// Chooses how a tensor-core product is divided among thread blocks and warps. The rules and their thresholds come from
// `benchmarks/gpu.py --sweep` on an H100.
#pragma once

#include "product_kernel.cuh"

namespace mxq {

struct Device {
  int processors;
  int shared_bytes;  // the most that a thread block may have
};

// The rows of x that a thread block may get.
template <class Tile>
int32_t tile_rows(const Groups& groups) {
  return lesser(groups.ends ? groups.rows : groups.rows / groups.count, Tile::kRows);
}

inline int32_t bits_to_hold(int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

// The plan for a tiling. It has no stages if the device cannot run it.
template <class Tile>
Plan plan_of(const Product& p, const Device& device, const mxq_tiling& tiling) {
  Plan plan = {tiling.outputs, bits_to_hold(ceil_div(tiling.outputs, kTeamOutputs)), tiling.slice_bits};
  plan.width = kTeamOutputs << plan.team_bits, plan.step = Tile::kInputs << plan.slice_bits;
  const int32_t steps = int32_t(ceil_div(ceil_div(p.inputs, plan.step), tiling.splits));
  plan.split_inputs = steps * plan.step, plan.splits = int32_t(ceil_div(p.inputs, plan.split_inputs));

  // If every step's scales start on a unit, or lie within one, no further unit is needed.
  const bool on_units = p.row_scales == 0 || (aligned(p.weight.scales, 8) && p.row_scales % 8 == 0);
  plan.step_scales = plan.step >> p.block_bits;
  plan.scale_units = int32_t(ceil_div(plan.step_scales + (on_units ? 0 : 7), 8));
  plan.scale_unit_bits = bits_to_hold(plan.scale_units);
  plan.scale_pitch = 8 * (plan.scale_units | 1);  // An odd number spreads the rows over the banks.

  // Warps read half or all of a tile's rows, except that they stop at the last row within the first mma instruction.
  const int32_t rows = tile_rows<Tile>(p.groups), read_rows = rows > Tile::kRows / 2 ? Tile::kRows : Tile::kRows / 2;
  plan.stages = tiling.stages, plan.stage_rows = read_rows == kMmaRows ? rows : read_rows;
  plan.x_offset = plan.width * plan.step / 8 * Tile::kBits;
  plan.scales_offset = plan.x_offset + plan.stage_rows * plan.step * 2;
  plan.stage_bytes = plan.scales_offset + plan.width * plan.scale_pitch;
  const int32_t sums_bytes = (rows << plan.slice_bits) * (plan.width + kSumsGap) * sizeof(float);
  plan.shared_bytes = stages_offset(plan.width) + greater(lesser(plan.stages, steps) * plan.stage_bytes, sums_bytes);

  // The next product's thread blocks may start beside this one's. Some then share a multiprocessor while others are
  // idle, which costs a long thread block more than the early start gains. So a single wave of those takes over half of
  // the shared memory.
  constexpr int64_t kLongBlockBits = 8 * (80 << 10);
  const int64_t blocks = ceil_div(p.outputs, plan.outputs) * p.groups.most_tiles(Tile::kRowBits) * plan.splits;
  if (blocks <= device.processors && int64_t(plan.outputs) * plan.split_inputs * Tile::kBits > kLongBlockBits) {
    plan.shared_bytes = greater(plan.shared_bytes, device.shared_bytes / 2 + 1024);
  }

  // A larger prefetch delays the first step where the previous kernel has already ended.
  constexpr int32_t kPrefetchedBits = 8 * (32 << 10);
  plan.prefetched_inputs = kPrefetchedBits / Tile::kBits / plan.outputs;
  const bool whole_blocks = plan.step_scales > 0 || p.row_scales == 0;
  const bool runs =
      whole_blocks && plan.team_bits + plan.slice_bits <= kWarpBits && plan.shared_bytes <= device.shared_bytes;
  return runs ? plan : Plan{};
}

// Every thread block reads all of x for its inputs, so wider ones move fewer bytes. Beyond this that gains nothing.
constexpr int kMostOutputs = 128;

// Splits make thread blocks wider or more, at the price of a second kernel. `load` is the outputs a multiprocessor has.
template <class Tile>
int32_t choose_splits(const Product& p, int64_t load, int32_t least_outputs) {
  if (p.groups.ends || p.groups.count > 1) return 1;
  constexpr int32_t kLongSplit = 3072, kShortSplit = 1024, kMostSplits = 8;
  int32_t splits = 1;
  for (; splits < kMostSplits; splits *= 2, load *= 2) {
    const bool is_idle = 2 * load <= least_outputs, is_narrow = p.groups.rows > kMmaRows && 2 * load <= kMostOutputs;
    const int32_t least_inputs = is_idle && !Tile::kFewRows ? kShortSplit : kLongSplit;
    if (!(is_idle || is_narrow) || p.inputs / (2 * splits) < least_inputs) break;
  }
  return splits;
}

template <class Tile>
Plan choose_plan(const Product& p, const Device& device) {
  // The multiprocessors get equal shares of the outputs, in as few waves as possible.
  constexpr int32_t kLeastOutputs = Tile::kFewRows ? kStrip : kTeamOutputs;
  const int64_t row_tiles = p.groups.most_tiles(Tile::kRowBits);
  const int32_t splits = choose_splits<Tile>(p, ceil_div(p.outputs * row_tiles, device.processors), kLeastOutputs);
  const int64_t others = row_tiles * splits;
  const int64_t waves = ceil_div(ceil_div(p.outputs, kMostOutputs) * others, device.processors);
  const int64_t tiles = waves * device.processors / others;
  mxq_tiling tiling = {int32_t(ceil_div(p.outputs, tiles * kLeastOutputs) * kLeastOutputs), 0, kMostStages, splits};

  // The remaining warps are slices. Short rows get fewer, so that copying and multiplying still overlap.
  const int32_t team_bits = bits_to_hold(ceil_div(tiling.outputs, kTeamOutputs)), inputs = p.inputs / splits;
  const int32_t least_slice_bits = Tile::kSpans == 1;  // for a step that holds the largest block
  tiling.slice_bits = kWarpBits - team_bits;
  if (tiling.outputs == kTeamOutputs && inputs < 4 * (Tile::kInputs << tiling.slice_bits)) --tiling.slice_bits;
  while (tiling.slice_bits > least_slice_bits && inputs < Tile::kInputs << tiling.slice_bits) --tiling.slice_bits;

  // It takes the longest pipeline that fits. Large stages keep enough bytes in flight with one fewer.
  constexpr int32_t kLargeStage = 24 << 10;
  while (true) {
    for (tiling.stages = kMostStages; tiling.stages >= 2; --tiling.stages) {
      const Plan plan = plan_of<Tile>(p, device, tiling);
      if (plan.stages && (plan.stages < kMostStages || plan.stage_bytes < kLargeStage)) return plan;
    }
    if (tiling.slice_bits > least_slice_bits) {
      --tiling.slice_bits;
    } else if (tiling.outputs > kTeamOutputs) {
      tiling.outputs = kTeamOutputs << (bits_to_hold(ceil_div(tiling.outputs, kTeamOutputs)) - 1);
    } else {
      return {};
    }
  }
}

}  // namespace mxq
