// Stands in for CUDA's header, so that an ordinary C++ compiler builds kernels/cuda and a CPU runs it.
// Calls that wait or allocate are left out on purpose: launch code that used one would not compile.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <tuple>

#define __global__
#define __device__
#define __host__
#ifndef __forceinline__
#define __forceinline__ inline __attribute__((always_inline))
#endif
#define __launch_bounds__(...)
#define __shared__ static  // one thread block runs at a time

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t : int32_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorIllegalAddress = 700,
  cudaErrorMisalignedAddress = 716,
  cudaErrorLaunchFailure = 719,
};
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {
  int ptxVersion;
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  uint32_t numAttrs;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

namespace shim {

constexpr size_t kGatherBytes = 48;

cudaError_t describe(const void* kernel, bool is_probe, cudaFuncAttributes& attributes);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, void (*thread)(void*), void* state);
// Ends the launch. It returns `error`, and so does every later one.
[[noreturn]] void fault(cudaError_t error);
// Room for a value from each lane of the warp. It stays valid until the second warp barrier from now.
void* warp_buffer();
// Waits for all 32 lanes, which must all come from the same `site`.
void warp_barrier(int site);
void block_barrier();

// An allocation of exactly the launch's size, which each thread block finds full of NaN.
char* dynamic_shared();
// Notes a lane's load from shared memory for the count of bank conflicts. All lanes of the warp must make it.
void note_banks(uint32_t offset, int bytes);
// Copies `wanted` of `bytes`, and zeros the rest. The destination is NaN until this thread waits for the copy's group,
// so a read that comes too early or too late shows.
void start_copy(uint32_t offset, const void* from, int bytes, int wanted);
void commit_copies();
void wait_for_copies(size_t pending);

// Set in a launch that may overlap the previous kernel, until the running thread waits for that kernel.
extern bool is_early;
void wait_for_previous_kernel();

// A lane's four values of two rows of A, and of one row of B.
struct Quarters {
  float rows[3][4];
};
void mma(const Quarters& quarters, float (&sums)[4]);

inline void* checked(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fault(cudaErrorMisalignedAddress);
  if (is_early) fault(cudaErrorLaunchFailure);
  return const_cast<void*>(address);
}

// Every lane's value.
template <class T>
const T* gather(const T& value, int site = __builtin_LINE()) {
  static_assert(sizeof(T) <= kGatherBytes);
  T* values = static_cast<T*>(warp_buffer());
  values[threadIdx.x % 32] = value;
  warp_barrier(site);
  return values;
}

}  // namespace shim

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel kernel) {
  return shim::describe(reinterpret_cast<const void*>(kernel), std::is_invocable_v<Kernel>, *attributes);
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute, int bytes) {
  return shim::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments... given) {
  const std::tuple<Parameters...> arguments(given...);
  auto thread = [&] { std::apply(kernel, arguments); };
  const auto start = [](void* state) { (*static_cast<decltype(thread)*>(state))(); };
  return shim::run(*config, reinterpret_cast<const void*>(kernel), start, &thread);
}

inline void __syncthreads() { shim::block_barrier(); }
inline void __syncwarp(int site = __builtin_LINE()) { shim::warp_barrier(site); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance, int site = __builtin_LINE()) {
  if (mask != 0xFFFFFFFF || distance < 0 || distance > 31) shim::fault(cudaErrorLaunchFailure);
  return shim::gather(value, site * 32 + distance)[threadIdx.x % 32 ^ distance];
}

template <class T>
T __shfl_sync(uint32_t mask, T value, int lane, int site = __builtin_LINE()) {
  if (mask != 0xFFFFFFFF || lane < 0 || lane > 31) shim::fault(cudaErrorLaunchFailure);
  return shim::gather(value, site)[lane];
}

inline uint32_t __ballot_sync(uint32_t mask, bool value, int site = __builtin_LINE()) {
  if (mask != 0xFFFFFFFF) shim::fault(cudaErrorLaunchFailure);
  const bool* const votes = shim::gather(value, site);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint32_t(votes[lane]) << lane;
  return bits;
}

inline bool __all_sync(uint32_t mask, bool value, int site = __builtin_LINE()) {
  return __ballot_sync(mask, value, site) == 0xFFFFFFFF;
}

inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline int atomicMax(int* address, int value) {
  int old;
  memcpy(&old, shim::checked(address, sizeof old), sizeof old);
  if (value > old) memcpy(address, &value, sizeof value);
  return old;
}
