// Launches the tensor-core product.
#include <atomic>
#include <utility>

#include "product_plan.cuh"

namespace mxq {
namespace {

// Writes x, padded and rotated, in its own dtype. The rotation's last factor is left to the sums, since without it no
// value grows, and so none leaves float16's range.
__global__ void __launch_bounds__(kThreads) rotate_inputs_kernel(const Runs x, uint4* out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Place at = x.place(thread_index());
  Run run;
  load_run(x.dense, at.offset, at.count, run);
  rotate(run, x.blocking);
  Pair pairs[kRun / 2];
  narrow_pairs(run, x.dense.dtype, pairs);
  if (!at.live) return;
  store(out + 2 * thread_index(), uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
  store(out + 2 * thread_index() + 1, uint4{pairs[4], pairs[5], pairs[6], pairs[7]});
}

// Describes the context's device, and lets the kernel use all of its shared memory. `generation` is the first digit of
// the compute capability whose instructions the kernel has there.
template <int32_t kDtype, class Tile>
int32_t prepare(const mxq_context& context, Device& device, int& generation) {
  for (const auto& [value, attribute] : {std::pair(&generation, cudaDevAttrComputeCapabilityMajor),
                                         std::pair(&device.processors, cudaDevAttrMultiProcessorCount),
                                         std::pair(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin)}) {
    if (const cudaError_t error = cudaDeviceGetAttribute(value, attribute, context.target)) return status_of(error);
  }
  // The calls about the kernel are slow, so they are made once for each device.
  constexpr int kCachedDevices = 64;
  static std::atomic<int> versions[kCachedDevices];
  int version = context.target < kCachedDevices ? versions[context.target].load() : 0;
  if (!version) {
    const int32_t status = on_device(context, [&] {
      constexpr auto kernel = product_kernel<kDtype, Tile>;
      cudaFuncAttributes attributes;
      if (const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel)) return status_of(error);
      version = attributes.ptxVersion;
      return status_of(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes));
    });
    if (status) return status;
    if (context.target < kCachedDevices) versions[context.target] = version;
  }
  generation = lesser(generation, version / 10);  // A GPU may run code that was compiled for an older one.
  return MXQ_OK;
}

template <int32_t kDtype, class Tile>
int32_t multiply(const mxq_context& context, mxq_product& call, Product& p) {
  Device device;
  int generation;
  if (const int32_t status = prepare<kDtype, Tile>(context, device, generation)) return status;
  if (generation < 8) return MXQ_NOT_FUSED;  // The kernel is empty there.
  const Plan plan = p.plan = call.tiling.outputs ? plan_of<Tile>(p, device, call.tiling) : choose_plan<Tile>(p, device);
  if (!plan.stages) return MXQ_NOT_FUSED;

  const mxq_format& format = p.weight.format;
  const int64_t rotated_bytes = format.hadamard ? call.rows * p.inputs * 2 : 0;
  const int64_t joined = plan.splits > 1 ? call.rows * ceil_div(p.outputs, 4) : 0;
  const int64_t bytes = rotated_bytes + plan.splits * joined * sizeof(float4);
  if (call.workspace_bytes < bytes) return call.workspace_bytes = bytes, MXQ_NEEDS_WORKSPACE;
  if (joined) p.partial = reinterpret_cast<float4*>(static_cast<char*>(call.workspace) + rotated_bytes);

  const Block block = {kThreads, 0, generation >= 9};
  if (format.hadamard) {
    Runs x({const_cast<void*>(call.x), call.rows, call.matrix.inputs, 1, kDtype}, format);
    std::swap(p.factor, x.blocking.rotation.after);
    uint4* const rotated = static_cast<uint4*>(call.workspace);
    const int32_t status =
        launch_blocks(context, {ceil_div(x.total, kThreads)}, block, rotate_inputs_kernel, x, rotated);
    if (status) return status;
    p.x = static_cast<const uint16_t*>(call.workspace);
  }
  const Grid grid = {ceil_div(p.outputs, plan.outputs), p.groups.most_tiles(Tile::kRowBits), plan.splits};
  const Block product_block = {kCopiers + (kWarp << (plan.team_bits + plan.slice_bits)), plan.shared_bytes,
                               block.overlaps};
  if (const int32_t status = launch_blocks(context, grid, product_block, product_kernel<kDtype, Tile>, p))
    return status;
  return launch_blocks(context, {ceil_div(joined, kThreads)}, block, join_splits_kernel, p);
}

template <int32_t kDtype, int kRows>
int32_t multiply_codes(const mxq_context& context, mxq_product& call, Product& p) {
  const int32_t bits = element(p.weight.format.element).bits();
  return bits == 4   ? multiply<kDtype, WarpTile<4, kRows>>(context, call, p)
         : bits == 6 ? multiply<kDtype, WarpTile<6, kRows>>(context, call, p)
                     : multiply<kDtype, WarpTile<8, kRows>>(context, call, p);
}

template <int kRows>
int32_t multiply_rows(const mxq_context& context, mxq_product& call, Product& p) {
  return p.dtype == MXQ_FLOAT16 ? multiply_codes<MXQ_FLOAT16, kRows>(context, call, p)
                                : multiply_codes<MXQ_BFLOAT16, kRows>(context, call, p);
}

}  // namespace

int32_t tensor_product(const mxq_context& context, mxq_product& call) {
  const mxq_matrix& matrix = call.matrix;
  const mxq_format& format = *matrix.weight.format;
  const int64_t blocks = ceil_div(matrix.inputs, format.block_size);
  const int64_t inputs = format.hadamard ? blocks * format.block_size : matrix.inputs;
  const bool by_row = format.scale_type == MXQ_SCALE_ROW;
  const bool served = call.dtype != MXQ_FLOAT32 && !format.interleaved && inputs > 0 && inputs <= 1 << 22 &&
                      inputs % kPiece == 0 && (format.hadamard || aligned(call.x, 16)) &&
                      aligned(matrix.weight.data, 16) &&
                      (format.block_size >= kPiece || aligned(matrix.weight.scales, 2));
  if (!served) return MXQ_NOT_FUSED;
  Product p = {Packed(matrix.weight), Groups(call), Decoder(element(format.element), call.dtype),
               Scaler(format, call.dtype)};
  p.x = static_cast<const uint16_t*>(call.x), p.bias = matrix.bias.data, p.out = static_cast<uint16_t*>(call.out);
  p.dtype = call.dtype, p.outputs = matrix.outputs, p.inputs = int32_t(inputs);
  p.row_bytes = int32_t(blocks * payload_bytes(format));
  // A format with row scales has no scale bytes.
  p.row_scales = by_row ? 0 : int32_t(blocks), p.block_bits = by_row ? 31 : __builtin_ctz(format.block_size);
  p.scales_end = static_cast<const uint8_t*>(matrix.weight.scales) + call.groups * p.outputs * p.row_scales;
  // With offsets on the device, only the average group is known, and some will be larger.
  constexpr int kFew = 16, kMany = 64;
  const bool few = call.rows <= greater<int64_t>(kFew, call.groups * (call.ends ? kFew * 3 / 4 : kFew));
  return few ? multiply_rows<kFew>(context, call, p) : multiply_rows<kMany>(context, call, p);
}

}  // namespace mxq
