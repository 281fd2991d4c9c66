// What an instruction set provides to api.cpp.
//
// Each isa_*.cpp defines kBytes, includes types.h, defines the primitives that isa_portable.cpp documents, and
// includes algorithms.h, all inside a namespace of its own. Those headers therefore include nothing from outside this
// folder, and use no templates from the standard library: the linker could keep an AVX copy of one for every caller.
#pragma once

#include <stdlib.h>

#include "../common/arguments.h"
#include "../common/hadamard.h"
#include "../common/random.h"
#include "../common/rowwise.h"
#include "../common/scales.h"

#include <utility>

// Returns the status of a call that fails.
#define MXQ_TRY(...)                                           \
  do {                                                         \
    if (const int32_t failure = (__VA_ARGS__)) return failure; \
  } while (false)

namespace mxq {

// out[rows, outputs] = x[rows, inputs] * weight^T + bias, with x and out in `dtype`.
struct Linear : mxq_matrix {
  const void* x;
  void* out;
  int64_t rows;
  int32_t dtype;
};

// The settings in an "attention" op.
MXQ_INLINE mxq_attention attention_of(const mxq_op& op) {
  return {op.sizes[0], op.sizes[1], op.sizes[2], op.sizes[3], op.values[0], op.factors[0]};
}

struct Kernels {
  int32_t (*cast)(const mxq_context&, const mxq_dense&, const mxq_packed&, const mxq_rounding&);
  int32_t (*dequantize)(const mxq_context&, const mxq_packed&, const mxq_dense&);
  int32_t (*fake_quantize)(const mxq_context&, const mxq_dense&, void*, const mxq_custom_format&, const int64_t*);
  int32_t (*linear)(const mxq_context&, const Linear&);
  int32_t (*grouped_linear)(const mxq_context&, const Linear&, const mxq_range*, int64_t);
  int32_t (*run_ops)(const mxq_context&, const mxq_op*, int64_t, const mxq_step&);
  int32_t (*choose_tokens)(const mxq_context&, const mxq_dense&, const mxq_sampling&, const double*, int64_t*);
  int32_t (*encode_rows)(const mxq_context&, const mxq_dense&, uint8_t*, int32_t);
  int32_t (*decode_rows)(const mxq_context&, const mxq_dense&, const uint8_t*, int32_t);
  int32_t (*round_block)(const mxq_context&, const mxq_block_rounding&);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon;

// Tasks pass this to the kernels that they call: loops do not nest.
constexpr mxq_context kThisThread = {};

using Task = int32_t (*)(int64_t begin, int64_t end, const void* state);

// Runs task(begin, end, state) over [0, count) on the context's threads, in the default floating-point mode, and
// returns a failed range's status, if any. Up to `grain` indices stay on the calling thread.
int32_t run_tasks(const mxq_context& context, int64_t count, int64_t grain, Task task, const void* state);

// Runs program(state) while the context's other threads stand by for the loops that it passes to run_tasks; see team.h.
int32_t run_team(const mxq_context& context, int32_t (*program)(const void*), const void* state);

// Something for a team's members to do while they wait. It is called with step 0, 1 and so on, until it returns false.
using IdleTask = bool (*)(const void* state, int member, int members, int step);

// Sets the idle task of such a program. It must be the same function each time, and `state` must outlive the team.
void when_idle(IdleTask task, const void* state);

// The number of threads, for such a program.
int team_size();

// Asks for huge pages under a large output that is about to be written: its page faults cost more than the kernels.
void expect_writes(void* data, int64_t bytes);

}  // namespace mxq
