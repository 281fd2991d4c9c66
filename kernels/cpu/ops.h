// The ops of a transformer's decoder. mxquant/engine/builder.py fills in their records, and checks their sizes.
#pragma once

#include "attention.h"
#include "dequantize.h"
#include "experts.h"

// One op with its operands. An op runs on the team's leader, and passes its loops to the team.
struct OpCall {
  const mxq_context& context;
  const mxq_op& op;
  const mxq_step& step;
  const int64_t rows;

  // A row of an operand, or null if the op lacks that operand.
  const float* in(int index, int64_t row = 0) const { return at(op.inputs[index], row); }
  float* out(int index, int64_t row = 0) const { return at(op.outputs[index], row); }
  int64_t width() const { return op.outputs[0].width; }
  float* state() const { return step.states[op.state]; }

  bool is_padding(int64_t row) const {
    return step.mask && !step.mask[row / step.tokens * step.mask_pitch + step.position + row % step.tokens];
  }

  // Sets the first output to value(row, column, left): the vector from `column` on, of which `left` values exist.
  template <class Value>
  int32_t fill(Value value) const {
    return for_each(context, rows, 2 * width(), [&](int64_t row) {
      float* const to = out(0, row);
      for (int64_t i = 0, n = width(); i < n; i += kLanes) store_floats(to + i, value(row, i, n - i), n - i);
    });
  }

 private:
  float* at(mxq_operand x, int64_t row) const { return x.width ? step.buffers[x.buffer] + row * x.width : nullptr; }
};

namespace ops {

// out = factors[0] * the row of matrices[0] for each id
int32_t embed(const OpCall& c) {
  mxq_matrix rows = c.op.matrices[0];
  const int64_t width = rows.inputs, count = rows.outputs;
  rows.outputs = 1;  // The table is now a stack of single rows.
  for (int64_t row = 0; row < c.rows; ++row) {
    if (c.step.ids[row] < 0 || c.step.ids[row] >= count) return MXQ_INVALID_ARGUMENT;
    const mxq_matrix entry = matrix_at(rows, c.step.ids[row]);
    float* const out = c.out(0, row);
    if (entry.weight.format) MXQ_TRY(dequantize(kThisThread, entry.weight, {out, 1, width, 1, MXQ_FLOAT32}));
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 x = entry.weight.format ? load_floats(out + i, width - i) : load_values(entry.dense, i, width - i);
      store_floats(out + i, x * c.op.factors[0], width - i);
    }
  }
  return MXQ_OK;
}

// RMSNorm of each run of sizes[0] columns. factors: epsilon, and what is added to the weight in values[0].
int32_t norm(const OpCall& c) {
  const int64_t size = c.op.sizes[0];
  return for_each(c.context, c.rows * c.width() / size, size, [&](int64_t run) {
    rms_norm(c.in(0) + run * size, c.op.values[0], c.op.factors[1], c.op.factors[0], c.out(0) + run * size, size);
  });
}

// out[i] = matrices[i](in[0])
int32_t linear(const OpCall& c) {
  Projection calls[sizeof c.op.outputs / sizeof c.op.outputs[0]] = {};
  for (int i = 0; i < c.op.matrix_count; ++i) calls[i] = {{c.op.matrices[i], c.in(0), c.out(i), c.rows, MXQ_FLOAT32}};
  return project(c.context, calls, c.op.matrix_count);
}

// out[0] += factors[0] * matrices[0](in[0])
int32_t add_linear(const OpCall& c) {
  return project(c.context, c.op.matrices[0], c.in(0), c.out(0), c.rows, {Epilogue::kAdd, c.op.factors[0]});
}

// out[0] = activation sizes[0] of matrices[0](in[0]), times matrices[1](in[0])
int32_t gated(const OpCall& c) {
  const Projection calls[] = {
      {{c.op.matrices[0], c.in(0), c.out(0), c.rows, MXQ_FLOAT32}},
      {{c.op.matrices[1], c.in(0), c.out(0), c.rows, MXQ_FLOAT32}, {Epilogue::kGate, 1, c.op.sizes[0]}}};
  return project(c.context, calls, 2);
}

// Rotates the start of each head, of sizes[0] values, in out[0]. A row of in[0] has the cosines and then the sines.
int32_t rope(const OpCall& c) {
  const int64_t half = c.op.inputs[0].width / 2;
  return for_each(c.context, c.rows, c.width(), [&](int64_t row) {
    for (int64_t head = 0; head < c.width(); head += c.op.sizes[0])
      apply_rotary(c.out(0, row) + head, c.in(0, row), c.in(0, row) + half, half);
  });
}

// Appends the keys in[1] and the values in[2], if there are any, to the op's cache, and attends over it with in[0].
// If factors[1] is set, tokens also see the later ones up to the step's `last_seen`.
int32_t attention(const OpCall& c) {
  const mxq_step& step = c.step;
  const mxq_attention layer = attention_of(c.op);
  return attend(c.context,
                {layer, step.caches[c.op.state], step.sequences, step.tokens, step.position, step.mask, step.mask_pitch,
                 c.op.factors[1] ? step.last_seen : nullptr, c.in(0), c.in(1), c.in(2), c.out(0)});
}

// out[0] += factors[0] * the mixture's output for in[0], routed by in[1]. matrices: the router, and the stacks for
// gate and up and for down.
int32_t add_experts(const OpCall& c) {
  const mxq_op& op = c.op;
  const mxq_experts experts = {op.matrices[0],       op.matrices[1],       op.matrices[2], int32_t(op.sizes[0]),
                               int32_t(op.sizes[1]), int32_t(op.sizes[2]), op.factors[1],  op.factors[2],
                               int32_t(op.sizes[3]), op.values[0]};
  return add_mixture(c.context, experts, c.in(0), c.in(1), op.factors[0], c.out(0), c.rows);
}

// out[0] += factors[0] * in[0]
int32_t add(const OpCall& c) {
  return for_each(c.context, c.rows, c.width(),
                  [&](int64_t row) { add_scaled(c.out(0, row), c.in(0, row), c.op.factors[0], c.width()); });
}

// out = activation sizes[0] of in[0], which may have one column, times in[1]
int32_t multiply(const OpCall& c) {
  return c.fill([&](int64_t row, int64_t i, int64_t left) MXQ_LAMBDA {
    const F32 x = c.op.inputs[0].width == 1 ? splat<F32>(*c.in(0, row)) : load_floats(c.in(0, row) + i, left);
    return activation(c.op.sizes[0], x) * load_floats(c.in(1, row) + i, left);
  });
}

// out = factors[1] * activation sizes[0] of (factors[0] * in[0])
int32_t activate(const OpCall& c) {
  return c.fill([&](int64_t row, int64_t i, int64_t left) MXQ_LAMBDA {
    return activation(c.op.sizes[0], load_floats(c.in(0, row) + i, left) * c.op.factors[0]) * c.op.factors[1];
  });
}

// out = in[0] * values[0], of which there are sizes[0]: one, or one for each column
int32_t scale(const OpCall& c) {
  const F32 first = splat<F32>(load_values(c.op.values[0], 0, 1)[0]);
  return c.fill([&](int64_t row, int64_t i, int64_t left) MXQ_LAMBDA {
    return load_floats(c.in(0, row) + i, left) * (c.op.sizes[0] == 1 ? first : load_values(c.op.values[0], i, left));
  });
}

// Copies sizes[1] columns, from column sizes[0] on, of each run of sizes[2] columns.
int32_t columns(const OpCall& c) {
  const int64_t begin = c.op.sizes[0], count = c.op.sizes[1], period = c.op.sizes[2];
  return for_each(c.context, c.rows * c.width() / count, count, [&](int64_t run) {
    memcpy(c.out(0) + run * count, c.in(0) + run * period + begin, count * sizeof(float));
  });
}

}  // namespace ops
