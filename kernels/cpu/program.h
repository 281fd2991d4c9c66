// Runs a program: a list of ops over numbered buffers of float32 activations. A new op is a function and a row here.
#pragma once

#include "ops.h"
#include "recurrent.h"

using OpFunction = int32_t (*)(const OpCall&);

constexpr struct {
  char name[sizeof mxq_op{}.name];
  OpFunction run;
} kOps[] = {
    {"norm", ops::norm},
    {"linear", ops::linear},
    {"add_linear", ops::add_linear},
    {"gated", ops::gated},
    {"rope", ops::rope},
    {"attention", ops::attention},
    {"add_experts", ops::add_experts},
    {"add", ops::add},
    {"multiply", ops::multiply},
    {"activate", ops::activate},
    {"scale", ops::scale},
    {"columns", ops::columns},
    {"embed", ops::embed},
    {"zero_padding", ops::zero_padding},
    {"convolution", ops::short_convolution},
    {"delta_rule", ops::delta_rule},
};

OpFunction function_of(const mxq_op& op) {
  for (const auto& row : kOps) {
    if (memcmp(row.name, op.name, sizeof row.name) == 0) return row.run;
  }
  return [](const OpCall&) -> int32_t { return MXQ_INVALID_ARGUMENT; };
}

MXQ_INLINE bool is_product(const mxq_op& op) {
  const OpFunction run = function_of(op);
  return run == ops::linear || run == ops::add_linear || run == ops::gated;
}

int32_t run_ops(const mxq_context& context, const mxq_op* ops, int64_t count, const mxq_step& step) {
  return as_team(context, [&]() -> int32_t {
    for (const mxq_op *op = ops, *next = ops, *end = ops + count; op < end; ++op) {
      // Threads that wait, at the end of a loop or for the leader's small ops, prefetch the next product's weights.
      if (next == op) {
        while (++next < end && !is_product(*next)) continue;
        if (next < end) when_idle(prefetch_weights, next);
      }
      MXQ_TRY(function_of(*op)({context, *op, step, step.sequences * step.tokens}));
    }
    return MXQ_OK;
  });
}
