// The weight-only matmul on tensor cores, for every format, with bfloat16 or float16 activations.
//
// The weight is the mma's 16-row operand, and each decoded fragment meets all rows of x. Lane 4g + t holds piece t of
// 128 inputs, for weight rows g and g + 8 and for row g of each 8 rows of x. That is not the mma's order of the inputs,
// but any order will do if both operands use it, so the weight needs no repacking.
#pragma once

#include "product_stages.cuh"

namespace mxq {

// A vote also tells the compiler that the warp stays together in a branch.
MXQ_DEVICE bool in_whole_warp(bool condition) { return __all_sync(kAllLanes, condition); }

// One lane's part of a warp's sums, for the first kRows rows of x and the first kUsedStrips strips of its team.
template <int32_t kDtype, class Tile, int kRows, int kUsedStrips>
struct Accumulator {
  static constexpr int kSpans = Tile::kSpans, kWeightRows = 2 * kUsedStrips;
  using Codes = PieceCodes<Tile::kBits>;

  Pair gains[kWeightRows];
  Pair factors[kWeightRows][kSpans];  // in bfloat16, for the two halves of a piece
  float sums[kUsedStrips][kRows / kMmaRows][4] = {};

  MXQ_DEVICE explicit Accumulator(const Scaler& scaler) {
#pragma unroll
    for (Pair& gain : gains) gain = scaler.first_gain;
  }

  // Turns a step's block scales into factors. The whole warp must call it.
  MXQ_DEVICE void set_scales(const Scaler& scaler, const Pair (&scales)[kWeightRows][kSpans]) {
    Pair largest = scaler.ceiling;
#pragma unroll
    for (int i = 0; i < kWeightRows * kSpans; ++i) {
      const int r = i / kSpans, s = i % kSpans;
      factors[r][s] = bf16::multiply(scales[r][s], gains[r]);
      largest = bf16::max(largest, bf16::abs(factors[r][s]));
    }
    if (in_whole_warp(largest == scaler.ceiling)) return;
#pragma unroll
    for (int r = 0; r < kWeightRows; ++r) {
      const float ratio = scaler.lower(gains[r], bf16::max(bf16::abs(scales[r][0]), bf16::abs(scales[r][kSpans - 1])));
#pragma unroll
      for (int s = 0; s < kSpans; ++s) factors[r][s] = bf16::multiply(scales[r][s], gains[r]);
#pragma unroll
      for (auto& tile : sums[r / 2]) tile[r % 2 * 2] *= ratio, tile[r % 2 * 2 + 1] *= ratio;
    }
  }

  // Turns a chunk of its piece in weight row `r` and span `s` into half of the operands of two mma instructions.
  MXQ_DEVICE void decode(const Decoder& decoder, const Codes& codes, int r, int s, int chunk,
                         Pair (&operands)[2][4]) const {
    constexpr Pair kMinusZero = 0x80008000;
    const bool is_first = chunk < kChunks / 2;
    const float wide = is_first ? first_bf16(factors[r][s]) : second_bf16(factors[r][s]);
    const Pair factor = kDtype == MXQ_FLOAT16 ? to_f16(wide, wide) : twice(factors[r][s], is_first);
    const Pair offset = Tile::kBits == 8 ? fma_pairs<kDtype>(decoder.offset, factor, kMinusZero) : kMinusZero;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operands[i / 2][i % 2 * 2 + r % 2] = fma_pairs<kDtype>(decoder.tiny(codes, 4 * chunk + i), factor, offset);
    }
  }

  // Adds a step's products.
  MXQ_DEVICE void multiply(const Decoder& decoder, const StageReader<Tile>& reader, uint32_t stage) {
#pragma unroll
    for (int s = 0; s < kSpans; ++s) {
      Codes codes[kWeightRows];
#pragma unroll
      for (int r = 0; r < kWeightRows; ++r) codes[r] = reader.codes(stage, r, s);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Pair operands[kUsedStrips][2][4];
#pragma unroll
        for (int r = 0; r < kWeightRows; ++r) decode(decoder, codes[r], r, s, chunk, operands[r / 2]);
#pragma unroll
        for (int tile = 0; tile < kRows / kMmaRows; ++tile) {
          const uint4 x = reader.x(stage, tile, s, chunk);
#pragma unroll
          for (int i = 0; i < 2 * kUsedStrips; ++i) {
            const int strip = i % kUsedStrips, half = i / kUsedStrips;
            mma<kDtype>(operands[strip][half], {half ? x.z : x.x, half ? x.w : x.y}, sums[strip][tile]);
          }
        }
      }
    }
  }

  // Writes its true sums for `rows` rows of x. `table` starts at the warp's first output.
  MXQ_DEVICE void write(const Scaler& scaler, float* table, int pitch, int rows) const {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      if (i / 2 * kMmaRows + i % 2 >= rows) break;
      const int row = i / 2 * kMmaRows + lane_index() % 4 * 2 + i % 2;
#pragma unroll
      for (int r = 0; r < kWeightRows; ++r) {
        const float sum = sums[r / 2][i / 2][r % 2 * 2 + i % 2] * scaler.restore(gains[r]);
        if (row < rows) table[row * pitch + 8 * r + lane_index() / 4] = sum;
      }
    }
  }
};

// A thread block's shared memory starts with its Share, which saves registers, and a scale and a bias for each of its
// outputs. The stages follow, and in the end its sums take their place, as [slices, rows, width + kSumsGap]. The gap
// avoids bank conflicts.
constexpr int kFactorsOffset = 128, kSumsGap = 4;
static_assert(sizeof(Share) <= kFactorsOffset);
MXQ_INLINE constexpr uint32_t stages_offset(int width) { return kFactorsOffset + 2 * width * sizeof(float); }

MXQ_DEVICE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Rounds and writes the results for outputs `output` to `output + 3`, as far as they exist.
MXQ_DEVICE void store_results(const Product& p, int32_t dtype, int64_t row, int64_t output, float4 results) {
  const auto narrow = [&](float a, float b) { return dtype == MXQ_FLOAT16 ? to_f16(a, b) : to_bf16(a, b); };
  const uint2 pairs = {narrow(results.x, results.y), narrow(results.z, results.w)};
  uint16_t* const to = p.out + row * p.outputs + output;
  if (output + 4 <= p.outputs && aligned(to, sizeof pairs)) return store(to, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (output + i < p.outputs) store(to + i, uint16_t((i < 2 ? pairs.x : pairs.y) >> i % 2 * 16));
  }
}

// Adds up the slices' sums in a fixed order, and writes the results. A thread takes 4 outputs at a time.
MXQ_DEVICE void finish(const Product& p, int32_t dtype) {
  const Share& share = *shared_at<Share>(0);
  const int width = p.plan.width, width_bits = kTeamOutputBits + p.plan.team_bits, rows = share.rows.count;
  const int own_row = 4 * threadIdx.x >> width_bits, column = 4 * threadIdx.x & (width - 1);
  if (own_row >= rows || column >= share.outputs) return;
  const uint32_t table = stages_offset(width) + column * sizeof(float), pitch = (width + kSumsGap) * sizeof(float);
  const int64_t output = share.first_output + column, first_row = share.rows.first;
  const float4* const factors = shared_at<float4>(kFactorsOffset);
  const float4 scale = factors[column / 4], bias = factors[(width + column) / 4];
#pragma unroll 1
  for (int row = own_row; row < rows; row += 4 * blockDim.x >> width_bits) {
    float4 sum = {};
#pragma unroll
    for (int slice = 0; slice < 1 << kWarpBits; ++slice) {
      if (slice < 1 << p.plan.slice_bits) sum = plus(sum, *shared_at<float4>(table + (slice * rows + row) * pitch));
    }
    sum = plus({sum.x * scale.x, sum.y * scale.y, sum.z * scale.z, sum.w * scale.w}, bias);
    if (p.partial) {
      store(p.partial + (blockIdx.z * p.groups.rows + first_row + row) * ((p.outputs + 3) / 4) + output / 4, sum);
    } else {
      store_results(p, dtype, first_row + row, output, sum);
    }
  }
}

// Asks L2 for the start of each of a thread block's weight rows. `thread` counts the multiplying threads.
template <int kBits>
MXQ_DEVICE void prefetch_weight(const Product& p, const Share& share, int thread) {
  const int32_t inputs = lesser(share.inputs, p.plan.prefetched_inputs), warps = (blockDim.x - kCopiers) / kWarp;
  const int32_t row = lane_index() * warps + thread / kWarp;
  if (row >= share.outputs) return;
  prefetch(reinterpret_cast<const void*>(first_scale(p, share, row)), inputs >> p.block_bits);
  prefetch(p.weight.data + (share.first_weight_row + row) * p.row_bytes + share.begin / 8 * kBits, inputs / 8 * kBits);
}

// A multiplying warp's place in the grid of warps.
struct Role {
  int team, slice;

  MXQ_DEVICE Role(const Plan& plan, uint32_t thread) {
    const int warp = (thread - kCopiers) / kWarp;
    team = warp >> plan.slice_bits, slice = warp & ((1 << plan.slice_bits) - 1);
  }
};

// A multiplying warp's steps, of which it skips those from input `own_end` on. It leaves its sums in shared memory.
template <int32_t kDtype, class Tile, int kRows, int kUsedStrips>
MXQ_DEVICE void multiply_steps(const Product& p, const Share& share, StageReader<Tile>& reader, int32_t own_end) {
  const Plan& plan = p.plan;
  Accumulator<kDtype, Tile, kRows, kUsedStrips> accumulator(p.scaler);
  uint32_t stage = 0;
#pragma unroll 1
  for (int32_t input = 0; input < share.inputs; input += plan.step, stage = next_stage(plan, stage)) {
    sync_warps();
    if (in_whole_warp(input >= own_end)) continue;
    Pair scales[2 * kUsedStrips][Tile::kSpans];
    reader.next_scales(p, stage, scales);
    accumulator.set_scales(p.scaler, scales);
    accumulator.multiply(p.decoder, reader, stage);
  }
  sync_warps();
  const auto [team, slice] = Role(plan, pinned(threadIdx.x));  // This takes no registers during the loop.
  const int pitch = plan.width + kSumsGap, rows = shared_at<Share>(0)->rows.count;
  float* const table = shared_at<float>(stages_offset(plan.width)) + slice * rows * pitch;
  accumulator.write(p.scaler, table + team * kTeamOutputs, pitch, rows);
}

// What the multiplying warps do. While they wait for the first stage, they fetch what `finish` needs.
template <int32_t kDtype, class Tile>
MXQ_DEVICE void multiply_stages(const Product& p, const Share& share) {
  const int thread = threadIdx.x - kCopiers;
  const auto [team, slice] = Role(p.plan, threadIdx.x);
  prefetch_weight<Tile::kBits>(p, share, thread);
  StageReader<Tile> reader(p, share, team, slice);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (thread == 0) *shared_at<Share>(0) = share;
  if (thread < share.outputs) {
    const float scale = p.weight.outer_scale(share.first_weight_row + thread);
    const float bias = p.bias && blockIdx.z == 0 ? load_value(p.bias, kDtype, share.first_output + thread) : 0.f;
    float* const factors = shared_at<float>(kFactorsOffset);
    factors[thread] = p.factor * scale, factors[p.plan.width + thread] = bias;
  }

  // It has nothing to do once its slice lies past the last input, or if its team has no outputs.
  const int32_t own_end = pinned(team * kTeamOutputs < share.outputs ? share.inputs - slice * Tile::kInputs : 0);
  // It leaves out half of the rows of x if they do not exist, and with few rows also the second strip.
  constexpr int kAll = Tile::kRows, kHalf = kAll / 2;
  const bool half = share.rows.count <= kHalf;
  if constexpr (Tile::kFewRows) {
    if (in_whole_warp(share.outputs - team * kTeamOutputs <= kStrip)) {
      return half ? multiply_steps<kDtype, Tile, kHalf, 1>(p, share, reader, own_end)
                  : multiply_steps<kDtype, Tile, kAll, 1>(p, share, reader, own_end);
    }
  }
  return half ? multiply_steps<kDtype, Tile, kHalf, kStrips>(p, share, reader, own_end)
              : multiply_steps<kDtype, Tile, kAll, kStrips>(p, share, reader, own_end);
}

// The thread blocks that a multiprocessor has registers for. A second one lets the next product start early, but only
// the smallest kernels fit twice without spilling.
template <int32_t kDtype, class Tile>
constexpr int kResidentBlocks = kDtype == MXQ_BFLOAT16 && Tile::kBits < 8 && Tile::kFewRows ? 2 : 1;

// The grid is [tiles of outputs, tiles of rows, splits].
template <int32_t kDtype, class Tile>
__global__ void __launch_bounds__(kCopiers + (kWarp << kWarpBits), (kResidentBlocks<kDtype, Tile>))
    product_kernel(const Product p) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  const Plan& plan = p.plan;
  if (p.groups.ends) wait_for_previous_kernel();
  Share share = {p.groups.tile(blockIdx.y, Tile::kRowBits), int64_t(blockIdx.x) * plan.outputs};
  if (share.rows.count == 0) return;
  share.first_weight_row = share.rows.group * p.outputs + share.first_output;
  share.outputs = int32_t(lesser<int64_t>(p.outputs - share.first_output, plan.outputs));
  share.begin = blockIdx.z * plan.split_inputs, share.inputs = lesser(plan.split_inputs, p.inputs - share.begin);
  share.first_stage = shared_address(stages_offset(plan.width));

  if (in_whole_warp(threadIdx.x < kCopiers)) {
    copy_stages<Tile>(p, share);
    sync_warps();
  } else {
    multiply_stages<kDtype, Tile>(p, share);
  }
  __syncthreads();
  finish(p, kDtype);
#endif
}

// Adds up the splits of a single matrix's product, in a fixed order.
static __global__ void __launch_bounds__(kThreads) join_splits_kernel(const Product p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t index = uint32_t(thread_index()), row_size = uint32_t(p.outputs + 3) / 4,
                 size = p.groups.rows * row_size;
  if (index >= size) return;
  float4 sum = {};
#pragma unroll 4
  for (int split = 0; split < p.plan.splits; ++split) sum = plus(sum, load<float4>(p.partial + split * size + index));
  store_results(p, p.dtype, index / row_size, index % row_size * 4, sum);
}

}  // namespace mxq
