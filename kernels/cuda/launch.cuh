// Launches on the caller's device and stream. Nothing here waits or allocates, so a CUDA graph can capture it all.
#pragma once

#include "../common/arguments.h"
#include "intrinsics.cuh"

namespace mxq {

// The size of a thread block, unless a launch says otherwise.
constexpr int kThreads = 256, kWarps = kThreads / kWarp;

inline int32_t status_of(cudaError_t error) { return -int32_t(error); }

// Returns the status of `work()`, run with the context's device current.
template <class Work>
int32_t on_device(const mxq_context& context, Work work) {
  int previous;
  if (const cudaError_t error = cudaGetDevice(&previous)) return status_of(error);
  if (previous == context.target) return work();
  if (const cudaError_t error = cudaSetDevice(context.target)) return status_of(error);
  const int32_t status = work(), restored = status_of(cudaSetDevice(previous));
  return status ? status : restored;
}

struct Grid {
  int64_t x, y = 1, z = 1;

  static constexpr int64_t kMostY = 65535;  // and z
};

struct Block {
  int32_t threads = kThreads, shared_bytes = 0;  // of dynamic shared memory
  bool overlaps = false;  // whether it may start before the previous kernel ends; see wait_for_previous_kernel
};

// Queues `grid` thread blocks, if any, and returns a status.
template <class... Parameters, class... Arguments>
int32_t launch_blocks(const mxq_context& context, const Grid& grid, const Block& block, void (*kernel)(Parameters...),
                      Arguments... arguments) {
  if (grid.x == 0) return MXQ_OK;
  if (grid.x > INT32_MAX) return MXQ_INVALID_ARGUMENT;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(uint32_t(grid.x), uint32_t(grid.y), uint32_t(grid.z));
  config.blockDim = dim3(block.threads);
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap, config.numAttrs = block.overlaps;
  return on_device(context, [&] { return status_of(cudaLaunchKernelEx(&config, kernel, arguments...)); });
}

// Queues `kernel` on at least `threads` threads.
template <class... Parameters, class... Arguments>
int32_t launch(const mxq_context& context, int64_t threads, void (*kernel)(Parameters...), Arguments... arguments) {
  return launch_blocks(context, {ceil_div(threads, kThreads)}, {}, kernel, arguments...);
}

inline int32_t zero(const mxq_context& context, void* data, size_t bytes) {
  const cudaStream_t stream = static_cast<cudaStream_t>(context.stream);
  return on_device(context, [&] { return status_of(cudaMemsetAsync(data, 0, bytes, stream)); });
}

MXQ_DEVICE int64_t thread_index() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }
MXQ_DEVICE int lane_index() { return threadIdx.x % kWarp; }
MXQ_DEVICE int warp_index() { return threadIdx.x / kWarp; }

// Combines `value` over each group of `lanes` neighbours, a power of two. The whole warp must call it.
template <class T, class Combine>
MXQ_DEVICE T reduce(T value, int lanes, Combine combine) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

MXQ_DEVICE int32_t reduce_max(int32_t value, int lanes) {
  return reduce(value, lanes, [](int32_t a, int32_t b) { return greater(a, b); });
}

}  // namespace mxq
