// Shared memory, asynchronous copies and synchronization for the tensor-core product. Under each instruction is its
// twin for the host build.
#pragma once

#include "intrinsics.cuh"

namespace mxq {

// The launch's dynamic shared memory, from byte `offset` on.
template <class T>
MXQ_DEVICE T* shared_at(uint32_t offset) {
#ifdef __CUDACC__
  extern __shared__ __align__(128) char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared + offset);
#else
  return static_cast<T*>(shim::checked(shim::dynamic_shared() + offset, alignof(T)));
#endif
}

// The same as an address in the shared window, which the loads and copies below take.
MXQ_DEVICE uint32_t shared_address(uint32_t offset) {
#ifdef __CUDACC__
  return uint32_t(__cvta_generic_to_shared(shared_at<char>(offset)));
#else
  return offset;
#endif
}

// Keeps `value` in a register. The compiler would otherwise compute it again in every round of a loop.
MXQ_DEVICE uint32_t pinned(uint32_t value) {
#ifdef __CUDACC__
  return __shfl_sync(kAllLanes, value, threadIdx.x);
#else
  return value;
#endif
}

// A load by the whole warp. The twin counts its bank conflicts.
template <class T>
MXQ_DEVICE T load_shared(uint32_t address) {
#ifdef __CUDACC__
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
#else
  shim::note_banks(address, sizeof(T));
  return load<T>(shared_at<T>(address));
#endif
}

// If `active`, starts to copy 8 or 16 bytes to shared memory, or to zero them if they are not `wanted`.
template <int kBytes>
MXQ_DEVICE void start_copy(uint32_t to, const void* from, bool wanted, bool active) {
#ifdef __CUDACC__
#define MXQ_COPY(cache)                                                                 \
  asm volatile(                                                                         \
      "{ .reg .pred zero, active; setp.eq.u32 zero, %2, 0; setp.ne.u32 active, %3, 0; " \
      "@active cp.async." cache ".shared.global [%0], [%1], %4, zero; }" ::"r"(to),     \
      "l"(from), "r"(uint32_t(wanted)), "r"(uint32_t(active)), "n"(kBytes)              \
      : "memory")
  if constexpr (kBytes == 16) {
    MXQ_COPY("cg");  // Only copies of 16 bytes can bypass L1.
  } else {
    MXQ_COPY("ca");
  }
#undef MXQ_COPY
#else
  if (active) shim::start_copy(to, from, kBytes, wanted ? kBytes : 0);
#endif
}

// Starts to copy the first `bytes` of 8 to shared memory, and to zero the rest. L2 fetches the whole line.
MXQ_DEVICE void start_partial_copy(uint32_t to, const void* from, uint32_t bytes) {
#ifdef __CUDACC__
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
#else
  shim::start_copy(to, from, 8, bytes);
#endif
}

// The same at once, byte by byte.
MXQ_DEVICE void copy_bytes(uint32_t to, const uint8_t* from, uint32_t bytes) {
  uint64_t unit = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < bytes; ++i) unit |= uint64_t(load<uint8_t>(from + i)) << 8 * i;
  *shared_at<uint64_t>(to - shared_address(0)) = unit;
}

// Makes a group of the copies that this thread has started since the last call.
MXQ_DEVICE void commit_copies() {
#ifdef __CUDACC__
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  shim::commit_copies();
#endif
}

// Waits for all of this thread's groups of copies but the latest `pending`, which is at most kMost.
template <int kMost>
MXQ_DEVICE void wait_for_copies(int pending) {
#ifdef __CUDACC__
  if constexpr (kMost > 0) {
    if (pending < kMost) return wait_for_copies<kMost - 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
#else
  shim::wait_for_copies(lesser(pending, kMost));
#endif
}

// A barrier for all threads of the block, which warps may reach at different places in the code.
MXQ_DEVICE void sync_warps() {
#ifdef __CUDACC__
  asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
#else
  __syncthreads();
#endif
}

// From sm_90 on, asks L2 for the aligned 16-byte chunks among `bytes` bytes. L2 is coherent, so this is safe even while
// another kernel writes them.
MXQ_DEVICE void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const int32_t skipped = -reinterpret_cast<uintptr_t>(address) % 16, size = (bytes - skipped) & ~15;
  const char* const first = static_cast<const char*>(address) + skipped;
  if (size > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(size));
#endif
}

// Programmatic dependent launch, from sm_90 on: a kernel may start while the one before it in the stream still runs.
// It must not read or write global memory until this returns.
MXQ_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#elif !defined(__CUDACC__)
  shim::wait_for_previous_kernel();
#endif
}

MXQ_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace mxq
