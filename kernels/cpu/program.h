// Runs a program: a list of ops over numbered buffers of float32 activations. A new op is a function and a row here.
#pragma once

#include "ops.h"
#include "recurrent.h"

constexpr struct {
  char name[sizeof mxq_op{}.name];
  int32_t (*run)(const OpCall&);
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

int32_t run_op(const OpCall& call) {
  for (const auto& row : kOps) {
    if (memcmp(row.name, call.op.name, sizeof row.name) == 0) return row.run(call);
  }
  return MXQ_INVALID_ARGUMENT;
}

int32_t run_ops(const mxq_context& context, const mxq_op* ops, int64_t count, const mxq_step& step) {
  return as_team(context, [&]() -> int32_t {
    for (const mxq_op* op = ops; op < ops + count; ++op)
      MXQ_TRY(run_op({context, *op, step, step.sequences * step.tokens}));
    return MXQ_OK;
  });
}
