// How the tensor-core product divides its work, and how its operands reach shared memory.
//
// A thread block takes its inputs in steps. Its first warps copy each step's operands into a stage of a pipeline, and
// the others multiply them. Those form a grid: each team has its own outputs, and each slice its own part of a step.
#pragma once

#include "async.cuh"
#include "product.cuh"
#include "scaler.cuh"

namespace mxq {

// Lane 4g + t of a warp multiplies piece t of a span, for weight rows g and g + 8 of a strip.
constexpr int kSpan = 4 * kPiece, kStrip = 16;
// The rows of x in one mma instruction.
constexpr int kMmaRows = 8;
// The threads that copy. A warp that both copied and multiplied would leave the tensor cores idle while its copies
// queue.
constexpr int kCopierBits = 7, kCopiers = 1 << kCopierBits;

// The most warps that multiply, as a power of two, and the outputs of each.
constexpr int kWarpBits = 3, kStrips = 2, kTeamOutputs = kStrips * kStrip, kTeamOutputBits = 5;
static_assert(kTeamOutputs == 1 << kTeamOutputBits);

// What a warp multiplies in a step: kTeamOutputs rows of kBits-bit codes by up to kRows rows of x, over kInputs inputs.
template <int kCodeBits, int kMostRows>
struct WarpTile {
  static constexpr int kBits = kCodeBits, kRows = kMostRows, kRowBits = __builtin_ctz(kRows);
  static constexpr bool kFewRows = kRows == 16;
  static constexpr int kSpans = kFewRows && kBits == 4 ? 2 : 1, kInputs = kSpans * kSpan;
};

// An mxq_tiling, and what follows from it.
struct Plan {
  int32_t outputs, team_bits, slice_bits;  // of a thread block; the bits are log2 of the numbers
  int32_t width, step;                     // the outputs that its teams have room for, and the inputs of its step
  int32_t splits, split_inputs;            // Thread blocks that share outputs split the inputs.
  // A stage holds codes, `stage_rows` rows of x from byte `x_offset` on, and scales from `scales_offset` on.
  int32_t stages, stage_bytes, stage_rows, x_offset, scales_offset;
  // A row's scales for a step: their bytes, the aligned 8-byte units that cover them, and the room for those.
  int32_t step_scales, scale_units, scale_unit_bits, scale_pitch;
  int32_t shared_bytes, prefetched_inputs;
};

struct Product {
  Packed weight;
  Groups groups;
  Decoder decoder;
  Scaler scaler;
  const uint8_t* scales_end;
  const uint16_t* x;
  const void* bias;
  uint16_t* out;
  float4* partial;  // [splits, rows, outputs / 4], if there are several splits
  int64_t outputs;
  int32_t inputs, row_bytes, row_scales, block_bits, dtype;
  float factor = 1;  // of all outputs
  Plan plan;
};

// A thread block's part of the product.
struct Share {
  RowTile rows;  // of x
  int64_t first_output, first_weight_row;
  int32_t outputs, begin, inputs;  // its inputs start at `begin`
  uint32_t first_stage;            // in shared memory
};

MXQ_DEVICE uint32_t next_stage(const Plan& plan, uint32_t stage) {
  return stage == uint32_t((plan.stages - 1) * plan.stage_bytes) ? 0 : stage + plan.stage_bytes;
}

// The codes and x each lie in a stage as [slices, rows, kPitch] bytes, in units that one instruction copies. Within a
// row, a layout permutes the units so that the warps' reads have no bank conflicts.
template <class Tile>
struct CodeLayout {
  // Rows of 6-bit codes are aligned to 8 bytes only.
  static constexpr int kValueBits = Tile::kBits, kPitch = Tile::kInputs * kValueBits / 8,
                       kUnit = kValueBits == 6 ? 8 : 16;

  // If a row fills all banks, odd rows swap their units, so that two rows can be read at once.
  static MXQ_DEVICE uint32_t position(uint32_t row, uint32_t byte) {
    return row * kPitch + (kPitch % 128 ? byte : byte ^ row % 2 * 0x50);
  }
};

template <class Tile>
struct InputLayout {
  static constexpr int kValueBits = 16, kPitch = 2 * Tile::kInputs, kUnit = 16;

  // A quarter of a warp reads one unit from each of four pieces in two rows.
  static MXQ_DEVICE uint32_t position(uint32_t row, uint32_t byte) {
    return row * kPitch + (byte ^ (byte / 4 & 0x20) ^ row % 2 * 0x10);
  }
};

// One thread's part in copying the codes or x, step after step. Inputs past the end become zeros. Rows past the last
// are left as they are, since they reach only sums that are dropped. `stage` is a stage's distance from the first.
template <class Layout>
struct RowCopier {
  // The threads for a slice of one row, as a power of two.
  static constexpr int kSliceLaneBits = 32 - __builtin_clz(Layout::kPitch / Layout::kUnit - 1);
  static constexpr int kUnrolled = 4;

  const uint8_t* from;
  uint32_t row_stride;          // from one of its rows to the next
  uint32_t to[2], slice_bytes;  // for its first two rows; what a slice takes of a stage
  int32_t rows, left;           // from `from` on; `left` counts a row's bytes
  int32_t row_step, slice_step;

  MXQ_DEVICE RowCopier(const Plan& plan, const Share& share, const void* first_row, int32_t row_bytes, int32_t count,
                       uint32_t address, int32_t stage_rows) {
    const int lane_bits = lesser(kSliceLaneBits + plan.slice_bits, kCopierBits);
    const uint32_t row = threadIdx.x >> lane_bits, slice = (threadIdx.x & ((1 << lane_bits) - 1)) >> kSliceLaneBits;
    const uint32_t byte = threadIdx.x % (1 << kSliceLaneBits) * Layout::kUnit, column = slice * Layout::kPitch + byte;
    row_step = kCopiers >> lane_bits, slice_step = 1 << (lane_bits - kSliceLaneBits);
    row_stride = row_step * row_bytes, slice_bytes = stage_rows * Layout::kPitch;
    from = static_cast<const uint8_t*>(first_row) + int64_t(row) * row_bytes + (bytes_of(share.begin) + column);
    rows = pinned(byte < Layout::kPitch ? count - row : 0), left = bytes_of(share.inputs) - column;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      to[i] = pinned(address + slice * slice_bytes + Layout::position(row + i * row_step, byte));
  }

  static MXQ_DEVICE uint32_t bytes_of(uint32_t inputs) { return inputs / 8 * Layout::kValueBits; }

  MXQ_DEVICE void fill(const Plan& plan, uint32_t stage) {
#pragma unroll 1
    for (int32_t slice = 0; slice < 1 << plan.slice_bits; slice += slice_step) {
      const uint8_t* source = from;
      uint32_t offset = stage + slice * slice_bytes;
#pragma unroll 1
      for (int32_t count = rows; count > 0; count -= kUnrolled * row_step) {
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          const uint32_t target = to[i % 2] + offset + i / 2 * 2 * row_step * Layout::kPitch;
          start_copy<Layout::kUnit>(target, source + uint64_t(row_stride) * i, left > 0, count > i * row_step);
        }
        source += uint64_t(row_stride) * kUnrolled, offset += kUnrolled * row_step * Layout::kPitch;
      }
      from += slice_step * Layout::kPitch, left -= slice_step * Layout::kPitch;
    }
  }
};

// The address of the scale of a thread block's first input, in its weight row `row`.
MXQ_DEVICE uintptr_t first_scale(const Product& p, const Share& share, int32_t row) {
  return reinterpret_cast<uintptr_t>(p.weight.scales) + (share.first_weight_row + row) * p.row_scales +
         (share.begin >> p.block_bits);
}

// The same for the scales, which lie in a stage as [width, scale_pitch]. A row of them may have any alignment, so the
// aligned units around them are copied. Scales past the end of a row or past the last row become zeros.
struct ScaleCopier {
  uintptr_t from;
  int32_t row, left;  // its first; the bytes of a row from `from` on
  uint32_t to;

  MXQ_DEVICE ScaleCopier(const Product& p, const Share& share) {
    const int32_t unit = threadIdx.x & ((1 << p.plan.scale_unit_bits) - 1);
    row = pinned(unit < p.plan.scale_units ? threadIdx.x >> p.plan.scale_unit_bits : p.plan.width);
    from = first_scale(p, share, row) + 8 * unit, left = p.row_scales - (share.begin >> p.block_bits) - 8 * unit;
    to = pinned(share.first_stage + p.plan.scales_offset + row * p.plan.scale_pitch + 8 * unit);
  }

  MXQ_DEVICE void fill(const Product& p, int32_t outputs, uint32_t stage) {
    const int32_t row_step = kCopiers >> p.plan.scale_unit_bits;
    uintptr_t source = from;
    uint32_t target = to + stage;
#pragma unroll 1
    for (int32_t i = row; i < p.plan.width; i += row_step) {
      const int32_t bytes = i < outputs ? lesser(greater(left + int32_t(source % 8), 0), 8) : 0;
      const uint8_t* const unit = reinterpret_cast<const uint8_t*>(source / 8 * 8);
      if (bytes % 8 && unit + 16 > p.scales_end) {
        copy_bytes(target, unit, bytes);  // To compute-sanitizer, a partial copy would read past the array's end here.
      } else {
        start_partial_copy(target, unit, bytes);
      }
      source += uint32_t(row_step * p.row_scales), target += row_step * p.plan.scale_pitch;
    }
    from += p.plan.step_scales, left -= p.plan.step_scales;
  }
};

// What the copying warps do. They meet the others at a barrier before each step.
template <class Tile>
MXQ_DEVICE void copy_stages(const Product& p, const Share& share) {
  const Plan& plan = p.plan;
  RowCopier<CodeLayout<Tile>> codes(plan, share, p.weight.data + share.first_weight_row * p.row_bytes, p.row_bytes,
                                    share.outputs, share.first_stage, plan.width);
  RowCopier<InputLayout<Tile>> x(plan, share, p.x + int64_t(share.rows.first) * p.inputs, 2 * p.inputs,
                                 share.rows.count, share.first_stage + plan.x_offset, plan.stage_rows);
  ScaleCopier scales(p, share);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int32_t lead = (plan.stages - 1) * plan.step;
  uint32_t stage = 0;
#pragma unroll 1
  for (int32_t input = 0; input < share.inputs + lead; input += plan.step) {
    if (input >= lead) {
      // After the barrier the next step's stage is complete, and no warp reads the last step's any more.
      wait_for_copies<kMostStages - 2>(plan.stages - 2);
      sync_warps();
    }
    if (input < share.inputs) scales.fill(p, share.outputs, stage), codes.fill(plan, stage), x.fill(plan, stage);
    commit_copies();
    stage = next_stage(plan, stage);
  }
}

// Where a multiplying lane finds its operands in a stage. Its weight rows lie 8 apart, and `r` counts them.
template <class Tile>
struct StageReader {
  using Codes = CodeLayout<Tile>;
  static constexpr int kPieceBytes = kPiece * Tile::kBits / 8, kPieceUnits = kPieceBytes / Codes::kUnit;

  uint32_t code_units[Tile::kSpans][kPieceUnits], x_units[kChunks], scale_byte;
  uint32_t scale_phase;  // modulo 8, the address of the step's first scale, which is the same in rows 8 apart

  MXQ_DEVICE StageReader(const Product& p, const Share& share, int team, int slice) {
    const Plan& plan = p.plan;
    const uint32_t row = team * kTeamOutputs + lane_index() / 4, piece = lane_index() % 4;
    const uint32_t codes = share.first_stage + slice * plan.width * Codes::kPitch;
#pragma unroll
    for (int span = 0; span < Tile::kSpans; ++span) {
#pragma unroll
      for (int i = 0; i < kPieceUnits; ++i) {
        code_units[span][i] = pinned(codes + Codes::position(row, (4 * span + piece) * kPieceBytes + i * Codes::kUnit));
      }
    }
    const uint32_t block = (slice * Tile::kInputs + piece * kPiece) >> p.block_bits;
    scale_byte = pinned(share.first_stage + plan.scales_offset + row * plan.scale_pitch + block);
    scale_phase = uint32_t(first_scale(p, share, row));
    // A stage may have fewer than 8 rows of x.
    const uint32_t x_row = lesser(lane_index() / 4, share.rows.count - 1);
    const uint32_t x = share.first_stage + plan.x_offset + slice * plan.stage_rows * InputLayout<Tile>::kPitch;
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      x_units[i] = pinned(x + InputLayout<Tile>::position(x_row, 16 * (piece * kChunks + i)));
  }

  MXQ_DEVICE PieceCodes<Tile::kBits> codes(uint32_t stage, int r, int span) const {
    using Unit = std::conditional_t<Codes::kUnit == 8, uint2, uint4>;
    PieceCodes<Tile::kBits> piece;
#pragma unroll
    for (int i = 0; i < kPieceUnits; ++i) {
      const Unit unit = load_shared<Unit>(code_units[span][i] + stage + 8 * r * Codes::kPitch);
      memcpy(piece.words + i * Codes::kUnit / 4, &unit, sizeof unit);
    }
    return piece;
  }

  // It must be called once for each step.
  template <int kWeightRows>
  MXQ_DEVICE void next_scales(const Product& p, uint32_t stage, Pair (&scales)[kWeightRows][Tile::kSpans]) {
#pragma unroll
    for (int span = 0; span < Tile::kSpans; ++span) {
      const uint32_t byte = scale_byte + scale_phase % 8 + (span * kSpan >> p.block_bits);
#pragma unroll
      for (int r = 0; r < kWeightRows; ++r) {
        const uint32_t word = load_shared<uint32_t>(byte / 4 * 4 + (stage + 8 * r * p.plan.scale_pitch));
        scales[r][span] = p.scaler.scales(word, byte % 4);
      }
    }
    scale_phase += p.plan.step_scales;
  }

  // A chunk of its piece of a span, in its row of the `tile`th 8 rows of x.
  MXQ_DEVICE uint4 x(uint32_t stage, int tile, int span, int chunk) const {
    return load_shared<uint4>(x_units[chunk] + stage + tile * kMmaRows * InputLayout<Tile>::kPitch + 2 * span * kSpan);
  }
};

}  // namespace mxq
