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

// Calls body(context, group, first_row, rows) for each group that has rows. Where there are enough of them, and none is
// too large, each runs on one thread, which saves dividing every small product.
template <class Body>
int32_t for_each_group(const mxq_context& context, const mxq_range* ranges, int64_t groups, Body body) {
  const Scratch<int64_t> used(groups);
  if (!used) return MXQ_OUT_OF_MEMORY;
  int64_t count = 0, all_rows = 0, most_rows = 0;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t rows = ranges[group].end - ranges[group].begin;
    if (rows) used[count++] = group;
    all_rows += rows, most_rows = greater(most_rows, rows);
  }
  const auto run = [&](const mxq_context& threads, int64_t begin, int64_t end) -> int32_t {
    for (int64_t* group = used + begin; group < used + end; ++group)
      MXQ_TRY(body(threads, *group, ranges[*group].begin, ranges[*group].end - ranges[*group].begin));
    return MXQ_OK;
  };
  if (3 * team_size() * most_rows > all_rows) return run(context, 0, count);
  return parallel(context, count, kWorthAThread,
                  [&](int64_t begin, int64_t end) { return run(kThisThread, begin, end); });
}

int32_t grouped_linear(const mxq_context& context, const Linear& call, const mxq_range* ranges, int64_t groups) {
  const int64_t size = size_of(call.dtype);
  return as_team(context, [&] {
    return for_each_group(
        context, ranges, groups, [&](const mxq_context& threads, int64_t group, int64_t row, int64_t rows) {
          return linear(threads,
                        {matrix_at(call, group), static_cast<const uint8_t*>(call.x) + row * call.inputs * size,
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

// Replaces `rows` inputs by one expert's outputs.
int32_t run_expert(const mxq_context& context, const mxq_experts& experts, int64_t index, float* x, int64_t rows) {
  const int64_t inner = experts.down.inputs;
  const Scratch<float> both(rows * 2 * inner), gated(rows * inner);
  if (!both || !gated) return MXQ_OUT_OF_MEMORY;
  MXQ_TRY(project(context, matrix_at(experts.gate_up, index), x, both, rows));
  MXQ_TRY(for_each(context, rows, 4 * inner, [&](int64_t row) {
    const float* const from = both + row * 2 * inner;
    experts.clamped ? clamped_swiglu(from, gated + row * inner, inner, experts.alpha, experts.limit)
                    : apply_gate(experts.activation, from, from + inner, gated + row * inner, inner);
  }));
  return project(context, matrix_at(experts.down, index), gated, x, rows);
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
  MXQ_TRY(
      for_each_group(context, ranges, count, [&](const mxq_context& threads, int64_t expert, int64_t first, int64_t n) {
        return run_expert(threads, experts, expert, sorted + first * width, n);
      }));
  return for_each(context, rows, top_k * width, [&](int64_t row) {
    for (const Choice* choice = choices + row * top_k; choice < choices + (row + 1) * top_k; ++choice)
      add_scaled(residual + row * width, sorted + choice->row * width, scale * choice->weight, width);
  });
}
