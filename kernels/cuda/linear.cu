// The general weight-only matmul, in float32, for any format, dtype and alignment. It reads a weight once for 8 rows.
#include "product.cuh"

namespace mxq {
namespace {

constexpr int kRowBits = 3, kMaxRows = 1 << kRowBits;
constexpr int kWarpOutputs = 2;  // they share each read of x
static_assert(kMaxRows <= kWarps);

struct Linear {
  Runs x;
  Packed weight;
  const void* bias;
  void* out;
  int64_t outputs;
  Groups groups;
};

// A run of x for each lane, widened and rotated.
struct Segment {
  float4 quads[kRun / 4][kWarp];
};

MXQ_DEVICE void stage(const Linear& linear, int64_t row, int64_t run_index, Segment& segment) {
  const int64_t inputs = linear.x.dense.length, column = run_index * kRun;
  Run run;
  load_run(linear.x.dense, row * inputs + column, real_values(inputs - column), run);
  // The rotation is orthogonal, so rotating x as well leaves the product as it was.
  if (linear.weight.format.hadamard) rotate(run, linear.x.blocking);
#pragma unroll
  for (int i = 0; i < kRun; i += 4) segment.quads[i / 4][lane_index()] = {run[i], run[i + 1], run[i + 2], run[i + 3]};
}

// Zeros, past the last output.
MXQ_DEVICE void load_weights(const Linear& linear, int32_t group, int64_t output, int64_t run_index, Run& run) {
  const Blocking& blocking = linear.x.blocking;
  const Packed& weight = linear.weight;
  const int64_t row = group * linear.outputs + output,
                block = row * linear.x.row_blocks + (run_index >> blocking.lane_bits);
  const bool live = output < linear.outputs;
  const Codes codes = live ? weight.load_codes(block, run_index & (blocking.lanes - 1)) : Codes{};
  decode_run(codes, weight.format.element, live ? weight.scale(row, block) : 0.f, dtype_limit(MXQ_FLOAT32), run);
  // Unrotated padding is no part of the weight, even if its codes say NaN.
  const int count = real_values(linear.x.dense.length - run_index * kRun);
  if (count < kRun && !weight.format.hadamard) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = i < count ? run[i] : 0.f;
  }
}

MXQ_DEVICE void accumulate(const Segment& segment, const Run (&weights)[kWarpOutputs], float (&sums)[kWarpOutputs]) {
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
    const float4 x = segment.quads[i / 4][lane_index()];
#pragma unroll
    for (int j = 0; j < kWarpOutputs; ++j) {
      const float* w = weights[j] + i;
      sums[j] = fmaf(x.w, w[3], fmaf(x.z, w[2], fmaf(x.y, w[1], fmaf(x.x, w[0], sums[j]))));
    }
  }
}

// In each round every warp stages one segment of x, as many of each row as fit, and then uses them all.
__global__ void __launch_bounds__(kThreads) linear_kernel(const Linear linear) {
  __shared__ Segment segments[kWarps];
  const RowTile tile = linear.groups.tile(blockIdx.y, kRowBits);
  if (tile.count == 0) return;
  const int rows = tile.count, steps = kWarps / rows;
  const int64_t row_runs = linear.x.row_blocks * linear.x.blocking.lanes;
  const int64_t output = thread_index() / kWarp * kWarpOutputs;
  float sums[kMaxRows][kWarpOutputs] = {};
  for (int64_t first = 0; first < row_runs; first += steps * kWarp) {
    const int own_step = warp_index() / rows;
    if (own_step < steps && first + own_step * kWarp < row_runs) {
      stage(linear, tile.first + warp_index() % rows, first + own_step * kWarp + lane_index(), segments[warp_index()]);
    }
    __syncthreads();
    for (int step = 0; step < steps; ++step) {
      const int64_t run_index = first + step * kWarp + lane_index();
      if (run_index >= row_runs) break;
      Run weights[kWarpOutputs];
#pragma unroll
      for (int j = 0; j < kWarpOutputs; ++j) load_weights(linear, tile.group, output + j, run_index, weights[j]);
#pragma unroll
      for (int row = 0; row < kMaxRows; ++row) {
        if (row < rows) accumulate(segments[step * rows + row], weights, sums[row]);
      }
    }
    __syncthreads();
  }

  // Lane kWarpOutputs * row + j keeps and writes that total.
  float total = 0;
#pragma unroll
  for (int i = 0; i < kMaxRows * kWarpOutputs; ++i) {
    if (i >= rows * kWarpOutputs) break;
    const float sum = reduce(sums[i / kWarpOutputs][i % kWarpOutputs], kWarp, [](float a, float b) { return a + b; });
    if (i == lane_index()) total = sum;
  }
  const int32_t row = lane_index() / kWarpOutputs, dtype = linear.x.dense.dtype;
  const int64_t feature = output + lane_index() % kWarpOutputs;
  if (row >= rows || feature >= linear.outputs) return;
  if (linear.bias) total += load_value(linear.bias, dtype, feature);
  store_value(linear.out, dtype, (tile.first + row) * linear.outputs + feature, total);
}

int32_t general_product(const mxq_context& context, const mxq_product& call) {
  const mxq_matrix& matrix = call.matrix;
  const Runs x({const_cast<void*>(call.x), call.rows, matrix.inputs, 1, call.dtype}, *matrix.weight.format);
  const Linear linear = {x, Packed(matrix.weight), matrix.bias.data, call.out, matrix.outputs, Groups(call)};
  const Grid grid = {ceil_div(matrix.outputs, kWarps * kWarpOutputs), linear.groups.most_tiles(kRowBits)};
  return launch_blocks(context, grid, {}, linear_kernel, linear);
}

// Beyond so many rows, dequantizing for torch's matmul is faster than reading the weight again and again. The caller of
// a stack would also pay for a wait and for launches, so stacks stay here for longer.
constexpr int kMostTensorRows = 256, kMostRowsInGroup = 64;

bool is_valid(const mxq_tiling& tiling, bool is_stack) {
  const auto within = [](int32_t value, int32_t least, int32_t most) { return least <= value && value <= most; };
  return !tiling.outputs ||
         (within(tiling.outputs, 16, 256) && tiling.outputs % 16 == 0 && within(tiling.slice_bits, 0, 3) &&
          within(tiling.stages, 2, kMostStages) && within(tiling.splits, 1, is_stack ? 1 : 64));
}

bool is_valid(const mxq_product* call) {
  if (!call || !is_valid(call->tiling, call->ends || call->groups > 1)) return false;
  const mxq_matrix& matrix = call->matrix;
  const mxq_dense x = {nullptr, call->rows, matrix.inputs, 1, call->dtype};
  return valid(&matrix.weight) && valid(&x) && matrix.outputs >= 0 && call->groups > 0 &&
         (!matrix.activations || valid(matrix.activations)) && (call->ends || call->rows % call->groups == 0) &&
         call->workspace_bytes >= 0 && (call->workspace || !call->workspace_bytes) && aligned(call->workspace, 16);
}

}  // namespace
}  // namespace mxq

using namespace mxq;

int32_t mxq_multiply(const mxq_context* context, mxq_product* call) {
  if (!context || !is_valid(call)) return MXQ_INVALID_ARGUMENT;
  const bool is_stack = call->ends || call->groups > 1;
  if (call->matrix.activations || call->rows / kMaxRows > Grid::kMostY - call->groups) return MXQ_NOT_FUSED;
  if (is_stack && !context->all_kernels) return MXQ_NOT_FUSED;
  if (call->rows == 0 || call->matrix.outputs == 0) return MXQ_OK;
  if (context->all_kernels && (call->ends || call->rows <= kMostTensorRows * call->groups)) {
    if (const int32_t status = tensor_product(*context, *call); status != MXQ_NOT_FUSED) return status;
  }
  if (call->rows > (is_stack ? kMostRowsInGroup * call->groups : kMaxRows)) return MXQ_NOT_FUSED;
  return general_product(*context, *call);
}

// It has no workspace to give, so it keeps to the general kernel.
int32_t mxq_linear(const mxq_context* context, const mxq_packed* weight, const mxq_format* activations, const void* x,
                   const void* bias, void* out, int64_t rows, int64_t inputs, int64_t outputs, int32_t dtype) {
  if (!context || !weight) return MXQ_INVALID_ARGUMENT;
  const mxq_context general = {nullptr, context->stream, context->target, 0};
  mxq_product call = {
      {*weight, {}, {bias, dtype}, activations, inputs, outputs}, x, out, rows, 1, nullptr, nullptr, 0, dtype};
  return mxq_multiply(&general, &call);
}
