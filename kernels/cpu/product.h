// What all paths of the matmul share: converting the activations before, and storing the outputs after.
#pragma once

#include "activations.h"
#include "cast.h"
#include "dequantize.h"
#include "elementwise.h"

// What happens to an output y. All but kStore need float32.
struct Epilogue {
  enum { kStore, kAdd, kGate } kind = kStore;  // out = y; out += factor * y; out = activation(out) * y
  float factor = 1;
  int64_t activation = MXQ_IDENTITY;
};

// One matrix of a product.
struct Projection : Linear {
  Epilogue epilogue = {};
  int64_t pitch = outputs;  // between the rows of `out`
};

// A projection with its weight's layout.
struct Weights {
  explicit Weights(const Projection& call) : call(call), b(packed(call), call.outputs, call.inputs), reader(call, b) {}

  static mxq_packed packed(const mxq_matrix& matrix) {
    static constexpr mxq_format kDenseBlocks = {kInt8, 16, MXQ_SCALE_E8M0, 0, 0, 0, 0, 0, 0, 0, 0};  // pads rows to 16
    return matrix.dense.data ? mxq_packed{&kDenseBlocks, nullptr, nullptr, nullptr} : matrix.weight;
  }

  // Loads the start of some rows that nothing may have prefetched. The hardware follows these loads, but not those of
  // kLanes rows side by side, and it drops a burst of prefetches.
  MXQ_INLINE void read_in_order(int64_t output) const {
    const int64_t row_bytes = b.data ? b.per_row * b.payload : 0;
    const volatile uint8_t* const first = b.data + output * row_bytes;
    const int64_t bytes = lesser<int64_t>(lesser<int64_t>(kLanes, call.outputs - output) * row_bytes, 16 << 10);
    for (int64_t i = 0; i < bytes; i += 64) first[i];
  }

  const Projection& call;
  const Blocks b;
  const WeightReader reader;
};

// Whether a task takes the same outputs of every matrix, in their order, as a gate needs. If not, tasks run through
// one matrix after another.
template <class Matrix>
MXQ_INLINE bool side_by_side(const Matrix* matrices, int count) {
  for (int i = 1; i < count; ++i) {
    if (matrices[i].outputs != matrices[0].outputs) return false;
  }
  return true;
}

// One call of the matmul: some matrices of one format, which share their activations and one parallel loop.
struct Product {
  const mxq_context& context;
  const Projection* calls;
  int count;
  const Linear& call;  // the first, with its blocks
  const Blocks& b;
  ActivationFormat rounding;

  // The number of tasks of `width` outputs, and the outputs that one has in all.
  int64_t columns(int width) const {
    int64_t total = 0;
    for (int i = 0; i < (side_by_side(calls, count) ? 1 : count); ++i) total += ceil_div(calls[i].outputs, width);
    return total;
  }

  int64_t task_outputs(int width) const { return side_by_side(calls, count) ? count * width : width; }

  // Calls body(Weights, first output, outputs) for the matrices of one such task.
  template <class Body>
  MXQ_INLINE void for_each_matrix(int64_t column, int width, Body body) const {
    const bool all = side_by_side(calls, count);
    for (const Projection* each = calls; each < calls + count && column >= 0; ++each) {
      const int64_t output = column * width;
      if (output < each->outputs) body(Weights(*each), output, int(lesser<int64_t>(width, each->outputs - output)));
      if (!all) column -= ceil_div(each->outputs, width);
    }
  }
};

// Rounds whole blocks, which are already rotated.
int32_t round_activations(float* x, int64_t length, ActivationFormat rounding) {
  mxq_format format = *rounding.format;
  format.hadamard = 0;
  const Scratch<uint8_t> bytes(length + length / 16);
  if (!bytes) return MXQ_OUT_OF_MEMORY;
  const mxq_packed packed = {&format, bytes, bytes + length, &rounding.tensor_scale};
  const mxq_dense dense = {x, 1, length, 1, MXQ_FLOAT32};
  MXQ_TRY(encode_blocks(kThisThread, dense, Blocks(packed, 1, length), {}, rounding.tensor_scale));
  return dequantize(kThisThread, packed, dense);
}

// Fills the path's own copy of the activations. Returns MXQ_NOT_FUSED if it refuses them.
template <class Path>
int32_t prepare_activations(const Product& product, const Path& path) {
  const Linear& call = product.call;
  const Blocks& b = product.b;
  if (!path.allocated()) return MXQ_OUT_OF_MEMORY;
  const bool round = product.rounding.format && !(Path::kRoundsToInt8 && product.rounding.is_int8());
  const int64_t length = path.staged_length(), batch = greater<int64_t>(1, 2048 / length);
  return parallel(product.context, call.rows, call.inputs, [&](int64_t begin, int64_t end) -> int32_t {
    const Scratch<float> staged(round_up(lesser(batch, end - begin) * length, kStagedMultiple));
    if (!staged) return MXQ_OUT_OF_MEMORY;
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t rows = lesser(batch, end - first);
      for (int64_t i = 0; i < rows; ++i) {
        float* const x = staged + i * length;
        const int64_t padded = i + 1 < rows ? length : round_up(rows * length, kStagedMultiple) - i * length;
        stage({call.x, call.dtype}, (first + i) * call.inputs, call.inputs, x, padded);
        if (b.format.hadamard) rotate(x, b.padded(), b.size);
        if (round) MXQ_TRY(round_activations(x, b.padded(), product.rounding));
      }
      if (!path.prepare(first, rows, staged)) return MXQ_NOT_FUSED;
    }
    return MXQ_OK;
  });
}

// Prefetches what write_outputs will write.
MXQ_INLINE void expect_outputs(const Projection& call, int64_t row, int rows, int64_t output, int count) {
  const int64_t size = size_of(call.dtype);
  for (int64_t m = row; m < row + rows; ++m) {
    for (int i = 0; i < count * size; i += 64)
      prefetch_for_writing(static_cast<uint8_t*>(call.out) + (m * call.pitch + output) * size + i);
  }
}

// Adds the bias to `count` outputs of `rows` rows, and stores them. Each row of `sums` is whole vectors.
void write_outputs(const Projection& call, int64_t row, int rows, int64_t output, int count, const void* sums,
                   int64_t pitch) {
  constexpr int kMostOutputs = kTileVectors * kLanes;
  const Epilogue epilogue = call.epilogue;
  const int64_t out_pitch = call.pitch;
  alignas(64) float bias[kMostOutputs] = {};
  if (call.bias.data) stage(call.bias, output, count, bias, round_up(count, kLanes));
  const auto write = [&](auto zero, auto combine) MXQ_LAMBDA {
    auto* out = static_cast<decltype(zero)*>(call.out) + row * out_pitch + output;
    for (auto from = static_cast<const float*>(sums); rows--; from += pitch, out += out_pitch) {
      for (int i = 0; i < count; i += kLanes)
        store_floats(out + i, combine(load<F32>(from + i) + load<F32>(bias + i), out + i, count - i), count - i);
    }
  };
  if (epilogue.kind == Epilogue::kAdd) {
    write(0.f, [&](F32 y, const float* old, int left)
                   MXQ_LAMBDA { return mul_add(y, splat<F32>(epilogue.factor), load_floats(old, left)); });
  } else if (epilogue.kind == Epilogue::kGate) {
    write(0.f, [&](F32 y, const float* old, int left)
                   MXQ_LAMBDA { return activation(epilogue.activation, load_floats(old, left)) * y; });
  } else {
    with_dtype(call.dtype, [&](auto zero) { write(zero, [](F32 y, const void*, int) MXQ_LAMBDA { return y; }); });
  }
}
