// Random decoders and stacks of experts, on one thread and on teams, in allocations of exactly their size.
#pragma once

#include <deque>
#include <thread>

#include "sweep_inputs.h"
#include "sweep_rows.h"

// Only the CPU library has these.
#pragma weak mxq_run_decoder
#pragma weak mxq_grouped_linear

namespace {

int32_t on_three_threads(int64_t begin, int64_t end, int64_t, mxq_task task, void* state) {
  std::vector<std::thread> threads;
  const int64_t share = mxq::ceil_div(end - begin, 3);
  for (int64_t at = begin; at < end; at += share) threads.emplace_back(task, at, mxq::lesser(end, at + share), state);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

// Owns what the records that it makes point to.
class Operands {
 public:
  uint8_t* keep(Bytes bytes) { return buffers_.emplace_back(std::move(bytes)).data(); }

  mxq_values dense(int64_t count, int32_t dtype = pick(3)) { return {keep(values(0, count, dtype, true)), dtype}; }
  mxq_norm norm(int64_t size) { return {dense(size), 1e-5f}; }

  mxq_matrix matrix(int64_t inputs, int64_t outputs, int64_t stack = 1) {
    const int64_t rows = stack * outputs;
    mxq_matrix m = {{}, {}, pick(2) ? dense(rows) : mxq_values{}, nullptr, inputs, outputs};
    mxq_format& format = formats_.emplace_back(random_format());
    if (format.interleaved) return m.dense = dense(rows * inputs), m;
    const int64_t blocks = rows * mxq::ceil_div(inputs, format.block_size);
    Bytes scales = format.scale_type == MXQ_SCALE_ROW ? values(0, rows, MXQ_FLOAT32, true) : Bytes(blocks, 0x70);
    m.weight = {&format, keep(values(0, blocks * mxq::block_stride(format) / 2, MXQ_BFLOAT16, true)), keep(scales),
                &tensor_scale_};
    format.rowwise = format.scale_type == MXQ_SCALE_E4M3 && pick(2);
    if (format.rowwise) m.weight.tensor_scale = reinterpret_cast<float*>(keep(values(0, rows, MXQ_FLOAT32, true)));
    if (!pick(3))
      m.activations = &formats_.emplace_back(mxq_format{pick({mxq::kInt8, mxq::kE2M3}), format.block_size,
                                                        MXQ_SCALE_E8M0, MXQ_EVEN, format.hadamard, 0, 0, 0, 0});
    return m;
  }

  mxq_layer layer(const mxq_decoder& model) {
    const int64_t width = model.width, queries = model.heads * model.head_size,
                  keys = model.key_heads * model.head_size;
    const int64_t inner = pick({1, 17, 96}), experts = pick({1, 4, 13});
    mxq_layer l = {};
    l.attention_norm = norm(width), l.mlp_norm = norm(width), l.attention_scale = l.residual_scale = 0.5f;
    l.query = matrix(width, queries), l.key = matrix(width, keys), l.value = matrix(width, keys),
    l.output = matrix(queries, width);
    l.window = pick({0, 0, 1, 9, 300});
    if (pick(2)) l.query_norm = norm(model.head_size), l.key_norm = norm(model.head_size);
    if (pick(2)) l.sinks = dense(model.heads);
    if (pick(3)) l.gate = matrix(width, inner), l.up = matrix(width, inner), l.down = matrix(inner, width);
    if (pick(2)) l.mlp_gate = matrix(width, 1);
    if (pick(2))
      l.experts = {matrix(width, experts),
                   matrix(width, 2 * inner, experts),
                   matrix(inner, width, experts),
                   int32_t(1 + pick(experts)),
                   int32_t(pick(2)),
                   int32_t(pick(2)),
                   1.7f,
                   7.f};
    return l;
  }

 private:
  std::deque<Bytes> buffers_;
  std::deque<mxq_format> formats_;
  float tensor_scale_ = 1e-3f;
};

// A team must give the bytes that one thread gives.
bool try_decoder(const mxq_context (&contexts)[2]) {
  Operands operands;
  mxq_decoder model = {nullptr, 1, pick({8, 33, 160}), 0, pick({1, 2}), pick({2, 12, 16, 64}), {}};
  model.heads = model.key_heads * pick({1, 3}), model.norm = operands.norm(model.width);
  const mxq_layer layer = operands.layer(model);
  model.layers = &layer;
  const int64_t sequences = pick({1, 2}), tokens = pick({1, 1, 2, 5, 23, 70}), length = pick({0, 1, 30, 530}),
                capacity = length + tokens;
  const int32_t dtype = pick(3);
  Bytes keys = values(0, sequences * model.key_heads * capacity * model.head_size, dtype, true), cached_values = keys,
        mask(sequences * capacity);
  for (uint8_t& entry : mask) entry = pick(4) != 0;
  const mxq_cache cache = {keys.data(), cached_values.data(), 0, capacity, dtype};
  const auto angles = static_cast<const float*>(operands.dense(tokens * model.head_size / 2, MXQ_FLOAT32).data);
  mxq_step step = {
      nullptr,  sequences, tokens, angles, angles, tokens, model.head_size / 2, pick(2) ? mask.data() : nullptr,
      capacity, &cache,    length};
  const Bytes embeddings = values(0, sequences * tokens * model.width, MXQ_FLOAT32, pick(8));
  Bytes hidden[2] = {embeddings, embeddings};
  for (int i = 0; i < 2; ++i) {
    step.hidden = reinterpret_cast<float*>(hidden[i].data());
    if (mxq_run_decoder(&contexts[i], &model, &step)) return false;
  }
  return hidden[0] == hidden[1];
}

bool try_stack(const mxq_context& context) {
  Operands operands;
  std::vector<mxq_range> ranges(pick({1, 3, 20}));
  int64_t rows = 0;
  for (mxq_range& range : ranges) range.begin = rows, range.end = rows += pick({0, 1, 1, 3});
  const mxq_matrix stack = operands.matrix(pick({5, 64, 100}), pick({1, 9, 70}), ranges.size());
  const mxq_values x = operands.dense(rows * stack.inputs);
  Bytes out;
  return fills(out, 0, rows * stack.outputs * size_of(x.dtype), [&](uint8_t* to) {
    return mxq_grouped_linear(&context, &stack, x.data, to, ranges.data(), ranges.size(), x.dtype);
  });
}

// Returns the number of failures.
int sweep_decoder(int32_t target) {
  const mxq_context contexts[2] = {{nullptr, nullptr, target}, {on_three_threads, nullptr, target}};
  int failures = 0;
  for (int i = 0; i < 150; ++i) {
    if (!try_decoder(contexts)) printf("decoder, case %d: an error, or threads changed the result\n", i), ++failures;
    if (!try_stack(contexts[i % 2])) printf("stack, case %d: an error, or bytes left unwritten\n", i), ++failures;
  }
  return failures;
}

}  // namespace
