// Stacks of matrices, and the mixture of experts that routes tokens through them.
#pragma once

#include "projections.h"

// Matrix `index` of a stack.
mxq_matrix matrix_at(mxq_matrix stack, int64_t index) {
  const int64_t rows = index * stack.outputs;
  const auto skip = [](mxq_values& values, int64_t count) {
    if (values.data) values.data = static_cast<const uint8_t*>(values.data) + count * size_of(values.dtype);
  };
  skip(stack.bias, rows), skip(stack.dense, rows * stack.inputs);
  if (stack.weight.format) {
    const Blocks skipped(stack.weight, rows, stack.inputs);
    stack.weight.data += skipped.total * skipped.stride;
    stack.weight.scales = skipped.scales + (skipped.format.scale_type == MXQ_SCALE_ROW ? 4 * rows : skipped.total);
    if (skipped.format.rowwise) stack.weight.tensor_scale += rows;
  }
  return stack;
}

// The groups that have rows.
struct Groups {
  Groups(const mxq_range* ranges, int64_t groups) : ranges(ranges), used(groups) {
    for (int64_t group = 0; used && group < groups; ++group) {
      const int64_t rows = ranges[group].end - ranges[group].begin;
      if (rows) used[count++] = group;
      all_rows += rows, most_rows = greater(most_rows, rows);
    }
  }

  // Whether there are enough of them, and none is too large, for each to run on one thread. That saves dividing every
  // small product.
  bool fill_the_team() const { return 3 * team_size() * most_rows <= all_rows; }

  // Calls body(context, group, first_row, rows) for each.
  template <class Body>
  int32_t for_each(const mxq_context& context, Body body) const {
    const auto run = [&](const mxq_context& threads, int64_t begin, int64_t end) -> int32_t {
      for (int64_t* group = used + begin; group < used + end; ++group)
        MXQ_TRY(body(threads, *group, ranges[*group].begin, ranges[*group].end - ranges[*group].begin));
      return MXQ_OK;
    };
    if (!fill_the_team()) return run(context, 0, count);
    return parallel(context, count, kWorthAThread,
                    [&](int64_t begin, int64_t end) { return run(kThisThread, begin, end); });
  }

  const mxq_range* const ranges;
  const Scratch<int64_t> used;
  int64_t count = 0, all_rows = 0, most_rows = 0;
};

int32_t grouped_linear(const mxq_context& context, const Linear& call, const mxq_range* ranges, int64_t count) {
  const int64_t size = size_of(call.dtype);
  const Groups groups(ranges, count);
  if (!groups.used) return MXQ_OUT_OF_MEMORY;
  return as_team(context, [&] {
    return groups.for_each(context, [&](const mxq_context& threads, int64_t group, int64_t row, int64_t rows) {
      return linear(threads, {matrix_at(call, group), static_cast<const uint8_t*>(call.x) + row * call.inputs * size,
                              static_cast<uint8_t*>(call.out) + row * call.outputs * size, rows, call.dtype});
    });
  });
}

struct Choice {
  int64_t expert, row;  // `row` is the token's place among all choices, sorted by expert
  float weight;
};

// A token's top_k experts and their weights. The lower index wins a tie. `logits` are overwritten.
void route(const mxq_experts& experts, float* logits, Choice* choices) {
  const int64_t count = experts.router.outputs;
  float maximum = -kInfinity, total = 0;
  for (int64_t i = 0; i < count; ++i) maximum = greater(logits[i], maximum);
  for (int64_t i = 0; i < count && !experts.renormalize; ++i) total += exp(logits[i] - maximum);
  for (Choice* choice = choices; choice < choices + experts.top_k; ++choice) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; ++i) best = logits[i] > logits[best] || logits[i] != logits[i] ? i : best;
    *choice = {best, 0, exp(logits[best] - maximum)};
    if (experts.renormalize) total += choice->weight;
    logits[best] = -kInfinity;
  }
  for (Choice* choice = choices; choice < choices + experts.top_k; ++choice) {
    choice->weight /= total;
    if (experts.scales.data) choice->weight *= load_values(experts.scales, choice->expert, 1)[0];
  }
}

// Gives each choice its row, and each expert its range of rows.
void sort_by_expert(Choice* choices, int64_t count, mxq_range* ranges, int64_t experts) {
  memset(ranges, 0, experts * sizeof *ranges);
  for (int64_t i = 0; i < count; ++i) choices[i].row = ranges[choices[i].expert].end++;
  for (int64_t e = 1; e < experts; ++e) ranges[e] = {ranges[e - 1].end, ranges[e - 1].end + ranges[e].end};
  for (int64_t i = 0; i < count; ++i) choices[i].row += ranges[choices[i].expert].begin;
}

// Multiplies each expert's rows of x by its matrix, in one loop over slices of the `count` experts in `used`.
int32_t project_slices(const mxq_context& context, const mxq_matrix& stack, const mxq_range* ranges,
                       const int64_t* used, int64_t count, const float* x, float* out) {
  const int64_t width = round_up(ceil_div(stack.outputs, ceil_div(4 * team_size(), count)), kPanelWidth);
  const int64_t slices = ceil_div(stack.outputs, width);
  mxq_matrix single_rows = stack;
  single_rows.outputs = 1;
  return parallel(context, count * slices, width * stack.inputs / 4, [&](int64_t begin, int64_t end) -> int32_t {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t expert = used[task / slices], first = task % slices * width, row = ranges[expert].begin;
      Projection call = {{matrix_at(single_rows, expert * stack.outputs + first), x + row * stack.inputs,
                          out + row * stack.outputs + first, ranges[expert].end - row, MXQ_FLOAT32},
                         {},
                         stack.outputs};
      call.outputs = lesser(width, stack.outputs - first);
      MXQ_TRY(project(kThisThread, &call, 1));
    }
    return MXQ_OK;
  });
}

// Replaces `rows` inputs by their experts' outputs. multiply(stack, x, out) is the product with either stack.
template <class Multiply>
int32_t run_mlp(const mxq_context& context, const mxq_experts& experts, float* x, int64_t rows, Multiply multiply) {
  const int64_t inner = experts.down.inputs;
  const Scratch<float> both(rows * 2 * inner), gated(rows * inner);
  if (!both || !gated) return MXQ_OUT_OF_MEMORY;
  MXQ_TRY(multiply(experts.gate_up, x, both));
  MXQ_TRY(for_each(context, rows, 4 * inner, [&](int64_t row) {
    const float* const from = both + row * 2 * inner;
    experts.clamped ? clamped_swiglu(from, gated + row * inner, inner, experts.alpha, experts.limit)
                    : apply_gate(experts.activation, from, from + inner, gated + row * inner, inner);
  }));
  return multiply(experts.down, gated, x);
}

// The same for all rows, which are sorted by expert.
int32_t run_experts(const mxq_context& context, const mxq_experts& experts, const mxq_range* ranges, float* x) {
  const Groups groups(ranges, experts.router.outputs);
  if (!groups.used) return MXQ_OUT_OF_MEMORY;
  // Where threads outnumber a token's experts, dividing one expert after another would take three barriers for each.
  if (!groups.fill_the_team() && groups.most_rows <= kMostStreamRows) {
    return run_mlp(context, experts, x, groups.all_rows, [&](const mxq_matrix& stack, const float* from, float* to) {
      return project_slices(context, stack, ranges, groups.used, groups.count, from, to);
    });
  }
  return groups.for_each(context, [&](const mxq_context& threads, int64_t expert, int64_t first, int64_t rows) {
    return run_mlp(threads, experts, x + first * experts.down.outputs, rows,
                   [&](const mxq_matrix& stack, const float* from, float* to) {
                     return project(threads, matrix_at(stack, expert), from, to, rows);
                   });
  });
}

// residual += scale * the mixture's output for x, routed by `router_input`. All are [rows, width].
int32_t add_mixture(const mxq_context& context, const mxq_experts& experts, const float* x, const float* router_input,
                    float scale, float* residual, int64_t rows) {
  const int64_t width = experts.router.inputs, count = experts.router.outputs, top_k = experts.top_k;
  const Scratch<float> logits(rows * count), sorted(rows * top_k * width);
  const Scratch<Choice> choices(rows * top_k);
  const Scratch<mxq_range> ranges(count);
  if (!logits || !sorted || !choices || !ranges) return MXQ_OUT_OF_MEMORY;
  MXQ_TRY(project(context, experts.router, router_input, logits, rows));
  MXQ_TRY(for_each(context, rows, top_k * count,
                   [&](int64_t row) { route(experts, logits + row * count, choices + row * top_k); }));
  sort_by_expert(choices, rows * top_k, ranges, count);
  MXQ_TRY(for_each(context, rows, top_k * width, [&](int64_t row) {
    for (int64_t i = 0; i < top_k; ++i)
      memcpy(sorted + choices[row * top_k + i].row * width, x + row * width, width * sizeof(float));
  }));
  MXQ_TRY(run_experts(context, experts, ranges, sorted));
  return for_each(context, rows, top_k * width, [&](int64_t row) {
    for (const Choice* choice = choices + row * top_k; choice < choices + (row + 1) * top_k; ++choice)
      add_scaled(residual + row * width, sorted + choice->row * width, scale * choice->weight, width);
  });
}
