// Runs a launch on the calling thread, one thread block at a time, with a fiber for each CUDA thread.
//
// A thread runs as far ahead of the others as its barriers allow, in rising order in one block and falling order in the
// next, so a missing barrier gives wrong values. A shuffle or barrier that some threads skip fails the launch.
#include <fenv.h>
#include <stdlib.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

// What tests can see and set. tests/cuda_host/__init__.py mirrors it.
struct ShimState {
  int64_t operations;      // launches and memsets so far
  int64_t on_target;       // those of them that were on `stream` and `device`
  int64_t widest_product;  // the most thread blocks in a launch with dynamic shared memory
  int64_t bank_phases;     // the passes that loads from dynamic shared memory needed at least
  int64_t bank_conflicts;  // the extra passes that those took
  void* stream;            //
  int32_t device;          //
  int32_t next_error;      // if set, what the call after `skip` more returns
  int32_t skip;            //
  int32_t edge_blocks;     // if set, only so many thread blocks run at each end of a grid; if negative, none
  int32_t processors;      // the GPU's multiprocessors, if not kProcessors
  int32_t fault;           // the error of a kernel that faulted, which all later calls return, as on a GPU
  int32_t architecture;    // 75, or 86 for a GPU with little shared memory and no overlap of kernels; 0 stands for 90
};

extern "C" {
__attribute__((visibility("default"))) ShimState shim_state;
__attribute__((visibility("default"))) int32_t shim_current_device();
// How many different kernels were launched since the last call.
__attribute__((visibility("default"))) int32_t shim_forget_kernels();
}

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

bool is_early;

namespace {

constexpr int kDevices = 2, kMaxThreads = 1024, kWarp = 32;
// Few, so that small products split their inputs and larger ones do not.
constexpr int kProcessors = 8;
// What a kernel may use without asking.
constexpr int kDefaultShared = 48 << 10;
// The odd size keeps the tops of the stacks in different cache sets.
constexpr size_t kStackBytes = (128 << 10) + 1088;

// What a thread has stopped at, if not the site of a warp barrier.
constexpr int kDone = -1, kBlockBarrier = -2;

struct Copy {
  char* to;
  int bytes;
  char value[16];
  size_t group;
};

// A warp's load from shared memory, in units of its size.
struct Access {
  int bytes;
  std::array<uint32_t, kWarp> units;
};

struct Fiber {
  void* resume[5];
  const void* stack;
  size_t stack_bytes;
  bool started, is_early;
  int stop;
  size_t accesses;  // how many of its warp's it has made
  size_t groups;    // of copies, committed so far
  std::vector<Copy> copies;
};

struct Warp {
  alignas(16) char buffers[2][kWarp * kGatherBytes];
  int turn;
  std::vector<Access> accesses;  // since its last barrier
};

std::mutex mutex;
thread_local int current_device;
Fiber scheduler, fibers[kMaxThreads];
Warp warps[kMaxThreads / kWarp];
std::vector<uint4> shared_memory;
bool overlaps;
void (*thread_function)(void*);
void* thread_state;
cudaError_t launch_error;
std::map<std::pair<int, const void*>, int> allowed_shared;  // by device and kernel
std::set<const void*> launched;
constexpr uint4 kPoison = {~0u, ~0u, ~0u, ~0u};

int architecture() { return shim_state.architecture ? shim_state.architecture : 90; }
int most_shared() { return (architecture() == 90 ? 227 : 99) << 10; }
Fiber& own_fiber() { return fibers[threadIdx.x]; }

void leaving([[maybe_unused]] void** saved, [[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(saved, to.stack, to.stack_bytes);
#endif
}

void arrived([[maybe_unused]] void* saved, [[maybe_unused]] const Fiber& at) {
#ifdef __SANITIZE_ADDRESS__
  // Fibers are always entered from the scheduler, whose stack is learned here.
  const bool learn = &at != &scheduler;
  __sanitizer_finish_switch_fiber(saved, learn ? &scheduler.stack : nullptr, learn ? &scheduler.stack_bytes : nullptr);
#endif
}

// swapcontext makes a system call each time, so it only starts fibers.
[[noreturn]] __attribute__((noinline, no_sanitize_address)) void enter(Fiber& to, ucontext_t* start) {
  if (start) setcontext(start);
  __builtin_longjmp(to.resume, 1);
}

__attribute__((noinline, no_sanitize_address)) void switch_to(Fiber& from, Fiber& to, ucontext_t* start = nullptr) {
  void* saved = nullptr;
  leaving(&saved, to);
  if (!__builtin_setjmp(from.resume)) enter(to, start);
  arrived(saved, from);
}

void stop_at(int stop) {
  Fiber& fiber = own_fiber();
  fiber.stop = stop;
  switch_to(fiber, scheduler);
}

void fiber_main() {
  arrived(nullptr, own_fiber());
  while (true) {
    own_fiber().copies.clear();
    is_early = own_fiber().is_early = overlaps;
    thread_function(thread_state);
    stop_at(kDone);
  }
}

void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = malloc(fiber.stack_bytes = kStackBytes);
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(fiber.stack, kStackBytes);
#endif
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = const_cast<void*>(fiber.stack), context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  switch_to(scheduler, fiber, &context);
}

// Shared memory serves 128 bytes in a pass, one row of its banks. Different units in one column take a pass each.
void count_conflicts(int warp) {
  auto& accesses = warps[warp].accesses;
  for (auto& [bytes, units] : accesses) {
    const int columns = 128 / bytes;
    for (auto first = units.begin(); first != units.end(); first += columns) {
      std::sort(first, first + columns);
      int passes[kWarp] = {};
      std::for_each(first, std::unique(first, first + columns), [&](uint32_t unit) { ++passes[unit % columns]; });
      ++shim_state.bank_phases, shim_state.bank_conflicts += *std::max_element(passes, passes + columns) - 1;
    }
  }
  for (int i = 0; i < kWarp && !accesses.empty(); ++i) fibers[warp * kWarp + i].accesses = 0;
  accesses.clear();
}

// Runs a warp up to a block barrier or its end, and says which.
int run_warp(int warp, bool falling) {
  while (true) {
    for (int i = 0; i < kWarp && !launch_error; ++i) {
      threadIdx.x = warp * kWarp + (falling ? kWarp - 1 - i : i);
      Fiber& fiber = own_fiber();
      is_early = fiber.is_early;
      fiber.started ? switch_to(scheduler, fiber) : start(fiber);
    }
    count_conflicts(warp);
    const int stop = fibers[warp * kWarp].stop;
    for (int i = 1; i < kWarp && !launch_error; ++i) {
      if (fibers[warp * kWarp + i].stop != stop) launch_error = cudaErrorLaunchFailure;
    }
    if (launch_error) return kDone;
    if (stop < 0) return stop;
    warps[warp].turn ^= 1;
  }
}

void run_block(bool falling) {
  const int count = blockDim.x / kWarp;
  for (int waiting = count; waiting && !launch_error;) {
    waiting = 0;
    for (int i = 0; i < count; ++i) waiting += run_warp(falling ? count - 1 - i : i, falling) == kBlockBarrier;
    if (waiting && waiting < count && !launch_error) launch_error = cudaErrorLaunchFailure;
  }
}

cudaError_t planted_error() {
  if (shim_state.fault) return cudaError_t(shim_state.fault);
  if (!shim_state.next_error || shim_state.skip-- > 0) return cudaSuccess;
  const cudaError_t error = cudaError_t(shim_state.next_error);
  shim_state.next_error = shim_state.skip = 0;
  if (error >= cudaErrorIllegalAddress && error <= cudaErrorLaunchFailure) shim_state.fault = error;
  return error;
}

int& shared_limit(const void* kernel) {
  return allowed_shared.try_emplace({current_device, kernel}, kDefaultShared).first->second;
}

cudaError_t queue(cudaStream_t stream) {
  ++shim_state.operations;
  shim_state.on_target += stream == shim_state.stream && current_device == shim_state.device;
  return planted_error();
}

}  // namespace

cudaError_t describe(const void* kernel, bool is_probe, cudaFuncAttributes& attributes) {
  const std::lock_guard<std::mutex> lock(mutex);
  attributes = {90};
  // A planted error is for a launch, unless this kernel is the probe, which has no parameters.
  return is_probe ? planted_error() : cudaSuccess;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (bytes > most_shared()) return cudaErrorInvalidConfiguration;
  // Tests change the architecture, and the library asks only once.
  shared_limit(kernel) = bytes == most_shared() ? INT32_MAX : bytes;
  return cudaSuccess;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, void (*thread)(void*), void* state) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (const cudaError_t error = queue(config.stream)) return error;
  gridDim = config.gridDim, blockDim = config.blockDim;
  if (gridDim.x == 0 || gridDim.x > INT32_MAX || blockDim.x == 0 || blockDim.x > kMaxThreads || blockDim.x % kWarp ||
      gridDim.y - 1 >= 65535 || gridDim.z - 1 >= 65535 || blockDim.y * blockDim.z != 1 ||
      config.dynamicSmemBytes > size_t(std::min(shared_limit(kernel), most_shared())) ||
      (config.numAttrs && architecture() < 90)) {
    return cudaErrorInvalidConfiguration;
  }
  const int64_t count = int64_t(gridDim.x) * gridDim.y * gridDim.z;
  if (config.dynamicSmemBytes) shim_state.widest_product = std::max(shim_state.widest_product, count);
  launched.insert(kernel);
  if (shim_state.edge_blocks < 0) return cudaSuccess;
  shared_memory = std::vector<uint4>(config.dynamicSmemBytes / sizeof(uint4));
  overlaps = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
  thread_function = thread, thread_state = state, launch_error = cudaSuccess;
  // A GPU keeps subnormals whatever the calling thread does.
  fenv_t environment;
  fegetenv(&environment), fesetenv(FE_DFL_ENV);
  const uint32_t edge = shim_state.edge_blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !launch_error; ++blockIdx.x) {
    if (edge && blockIdx.x == edge && gridDim.x > 2 * edge) blockIdx.x = gridDim.x - edge;
    for (uint32_t i = 0; i < gridDim.y * gridDim.z && !launch_error; ++i) {
      blockIdx.y = i % gridDim.y, blockIdx.z = i / gridDim.y;
      std::fill(shared_memory.begin(), shared_memory.end(), kPoison);
      run_block((blockIdx.x + i) % 2);
    }
  }
  fesetenv(&environment);
  if (launch_error) {
    shim_state.fault = launch_error;
    for (Fiber& fiber : fibers) fiber.started = false;
  }
  return launch_error;
}

void fault(cudaError_t error) {
  launch_error = error;
  stop_at(kDone);
  abort();
}

void* warp_buffer() {
  Warp& warp = warps[threadIdx.x / kWarp];
  return warp.buffers[warp.turn];
}

void warp_barrier(int site) { stop_at(site); }
void block_barrier() { stop_at(kBlockBarrier); }
void wait_for_previous_kernel() { is_early = own_fiber().is_early = false; }

char* dynamic_shared() { return reinterpret_cast<char*>(shared_memory.data()); }

void note_banks(uint32_t offset, int bytes) {
  auto& accesses = warps[threadIdx.x / kWarp].accesses;
  const size_t index = own_fiber().accesses++;
  if (index == accesses.size()) accesses.push_back({bytes});
  accesses[index].units[threadIdx.x % kWarp] = offset / bytes;
}

void start_copy(uint32_t offset, const void* from, int bytes, int wanted) {
  if (offset + bytes > shared_memory.size() * sizeof(uint4)) fault(cudaErrorLaunchFailure);
  Copy copy = {static_cast<char*>(checked(dynamic_shared() + offset, bytes)), bytes, {}, own_fiber().groups};
  // As under compute-sanitizer, a partial copy reads all of its bytes.
  if (wanted) memcpy(copy.value, checked(from, bytes), bytes), memset(copy.value + wanted, 0, bytes - wanted);
  memcpy(copy.to, &kPoison, bytes);
  own_fiber().copies.push_back(copy);
}

void commit_copies() { ++own_fiber().groups; }

void wait_for_copies(size_t pending) {
  auto& copies = own_fiber().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < own_fiber().groups; ++copy) {
    memcpy(copy->to, copy->value, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void mma(const Quarters& quarters, float (&sums)[4]) {
  const Quarters* const lanes = gather(quarters);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    float parts[4] = {};
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float *a = lanes[4 * g + quarter].rows[i / 2], *b = lanes[4 * (2 * t + i % 2) + quarter].rows[2];
      for (int k = 0; k < 4; ++k) parts[k] += a[k] * b[k];
    }
    sums[i] += (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
}

}  // namespace shim

int32_t shim_current_device() { return shim::current_device; }

int32_t shim_forget_kernels() { return int32_t(std::exchange(shim::launched, {}).size()); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image is available for execution on the device";
    case cudaErrorMisalignedAddress:
      return "misaligned address";
    case cudaErrorLaunchFailure:
      return "the threads of a warp or block did not all reach the same shuffle or barrier, or one accessed memory "
             "that it must not";
    default:
      return "unrecognized error code";
  }
}

cudaError_t cudaGetDevice(int* device) {
  *device = shim::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= shim::kDevices) return cudaErrorInvalidDevice;
  shim::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device < 0 || device >= shim::kDevices) return cudaErrorInvalidDevice;
  const int processors = shim_state.processors ? shim_state.processors : shim::kProcessors;
  const int values[] = {processors, shim::architecture() / 10, shim::most_shared()};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  const std::lock_guard<std::mutex> lock(shim::mutex);
  if (const cudaError_t error = shim::queue(stream)) return error;
  memset(data, value, bytes);
  return cudaSuccess;
}
