// Random programs, logits and stacks of experts, on one thread and on teams, in allocations of exactly their size.
#pragma once

#include <deque>
#include <thread>

#include "sweep_inputs.h"
#include "sweep_rows.h"

// Only the CPU library has these.
#pragma weak mxq_run_ops
#pragma weak mxq_choose_tokens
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

 private:
  std::deque<Bytes> buffers_;
  std::deque<mxq_format> formats_;
  float tensor_scale_ = 1e-3f;
};

// A program that has each kind of op, with a buffer for each result.
struct Program : Operands {
  mxq_operand buffer(int64_t width) {
    buffers.push_back(values(0, rows * width, MXQ_FLOAT32, true));
    return {int32_t(buffers.size() - 1), int32_t(width)};
  }

  // Appends an op, and returns its first output.
  mxq_operand add(mxq_op op, std::vector<mxq_matrix> used = {}) {
    op.matrix_count = used.size(), op.matrices = matrices.emplace_back(std::move(used)).data();
    return ops.emplace_back(op).outputs[0];
  }

  explicit Program(int64_t rows) : rows(rows) {
    const int64_t width = pick({8, 33, 160}), heads = key_heads * pick({1, 3}), inner = pick({1, 17, 96}),
                  experts = pick({1, 4, 13});
    mxq_matrix table = matrix(width, kVocabulary);
    table.bias = {};
    const mxq_operand x = add({"embed", {}, {buffer(width)}, {}, {2}}, {table});
    const mxq_operand normed = add({"norm", {x}, {buffer(width)}, {width}, {1e-5f, 1}, {dense(width)}});
    const mxq_operand q = buffer(heads * size), k = buffer(key_heads * size), v = buffer(k.width);
    add({"linear", {normed}, {q, k, v}}, {matrix(width, q.width), matrix(width, k.width), matrix(width, v.width)});
    add({"norm", {k}, {k}, {size}, {1e-5f}});
    add({"rope", {buffer(pick(2) ? size : 2)}, {q}, {size}});
    const mxq_operand mixed = add({"attention",
                                   {q, k, v},
                                   {buffer(q.width)},
                                   {heads, key_heads, size, pick({0, 0, 1, 9, 300})},
                                   {0.5f},
                                   {pick(2) ? dense(heads) : mxq_values{}}});
    add({"add_linear", {mixed}, {x}, {}, {0.5f}}, {matrix(q.width, width)});
    mxq_operand y = add({"gated", {normed}, {buffer(inner)}, {pick(5)}}, {matrix(width, inner), matrix(width, inner)});
    y = add({"multiply", {buffer(pick(2) ? inner : 1), y}, {buffer(inner)}, {pick(5)}});
    const int64_t factors = pick(2) ? inner : 1;
    add({"scale", {y}, {buffer(inner)}, {factors}, {}, {dense(factors)}});
    add({"columns", {q}, {buffer(heads * size / 2)}, {pick(2) * size / 2, size / 2, size}});
    add({"add", {add({"activate", {x}, {buffer(width)}, {pick(5)}, {0.5f, 2}})}, {x}, {}, {0.5f}});
    add({"add_experts",
         {normed, normed},
         {x},
         {1 + pick(experts), pick(2), pick(2), pick(5)},
         {0.5f, 1.7f, 7},
         {pick(2) ? dense(experts) : mxq_values{}}},
        {matrix(width, experts), matrix(width, 2 * inner, experts), matrix(inner, width, experts)});

    const int64_t taps = 1 + pick(4), value_size = pick({1, 20, 70}),
                  channels = 2 * key_heads * size + heads * value_size;
    const mxq_operand qkv = buffer(channels);
    add({"zero_padding", {}, {qkv}});
    add({"convolution", {qkv}, {buffer(channels)}, {taps}, {}, {dense(channels * taps)}});
    add({"delta_rule",
         {qkv, buffer(heads), buffer(heads)},
         {buffer(heads * value_size)},
         {key_heads, size, value_size},
         {},
         {dense(heads), dense(heads)},
         nullptr,
         0,
         1});
    state_sizes = {channels * taps, heads * size * value_size};
  }

  static constexpr int64_t kVocabulary = 5;
  const int64_t rows, key_heads = pick({1, 2}), size = pick({2, 12, 16, 64});
  std::vector<mxq_op> ops;
  std::vector<Bytes> buffers;
  std::vector<int64_t> state_sizes;  // for one sequence
  std::deque<std::vector<mxq_matrix>> matrices;
};

// A team must give the bytes that one thread gives.
bool try_program(const mxq_context (&contexts)[2]) {
  const int64_t sequences = pick({1, 2}), tokens = pick({1, 1, 2, 5, 23, 70}), length = pick({0, 1, 30, 530}),
                capacity = length + tokens;
  const Program program(sequences * tokens);
  const int32_t dtype = pick(3);
  Bytes keys = values(0, sequences * program.key_heads * capacity * program.size, dtype, true), cached_values = keys,
        mask(sequences * capacity);
  for (uint8_t& entry : mask) entry = pick(4) != 0;
  std::vector<int64_t> ids(program.rows);
  for (int64_t& id : ids) id = pick(Program::kVocabulary);
  const mxq_cache cache = {keys.data(), cached_values.data(), 0, capacity, dtype};
  mxq_step step = {nullptr,  sequences, tokens, length, ids.data(), pick(2) ? mask.data() : nullptr,
                   capacity, nullptr,   &cache, nullptr};
  std::vector<Bytes> results[2] = {program.buffers, program.buffers};
  for (int i = 0; i < 2; ++i) {
    std::vector<float*> buffers;
    for (Bytes& bytes : results[i]) buffers.push_back(reinterpret_cast<float*>(bytes.data()));
    std::vector<float> recent(sequences * program.state_sizes[0]), matrices(sequences * program.state_sizes[1]);
    float* const states[] = {recent.data(), matrices.data()};
    step.buffers = buffers.data(), step.states = states;
    if (mxq_run_ops(&contexts[i], program.ops.data(), program.ops.size(), &step)) return false;
  }
  return results[0] == results[1];
}

bool try_sampling(const mxq_context& context) {
  const int64_t length = pick({1, 15, 64, 1000, 5003});
  const bool finite = pick(4);
  Bytes logits = values(0, 2 * length, MXQ_FLOAT32, finite);
  const mxq_dense rows = {logits.data(), 2, length, 1, MXQ_FLOAT32};
  const mxq_sampling settings = {pick(2) ? 0.1f : 30, pick({0, 1, 7, 9000}), pick(5) / 4., pick(3) / 2.f};
  const double uniforms[] = {0, 1 - 0x1p-53};
  int64_t tokens[2] = {length, length};
  if (mxq_choose_tokens(&context, &rows, &settings, pick(4) ? uniforms : nullptr, tokens)) return false;
  return mxq::lesser(tokens[0], tokens[1]) >= (finite ? 0 : -1) && mxq::greater(tokens[0], tokens[1]) < length;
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
    if (!try_sampling(contexts[i % 2])) printf("sampling, case %d: an error, or no token\n", i), ++failures;
    if (!try_program(contexts)) printf("program, case %d: an error, or threads changed the result\n", i), ++failures;
    if (!try_stack(contexts[i % 2])) printf("stack, case %d: an error, or bytes left unwritten\n", i), ++failures;
  }
  return failures;
}

}  // namespace
