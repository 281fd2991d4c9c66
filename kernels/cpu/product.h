// What all paths of the matmul share: converting the activations before, and storing the outputs after.
#pragma once

#include "cast.h"
#include "float_panels.h"

// One call of the matmul.
struct Product {
  const mxq_context& context;
  const Linear& call;
  const Blocks& b;
  ActivationFormat rounding;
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

// Adds the bias to `count` outputs of `rows` rows, and stores them. Each row of `sums` is whole vectors.
void write_outputs(const Linear& call, int64_t row, int rows, int64_t output, int count, const void* sums,
                   int64_t pitch) {
  alignas(64) float bias[kPanelWidth] = {};
  if (call.bias.data) stage(call.bias, output, count, bias, round_up(count, kLanes));
  const int64_t outputs = call.outputs;
  with_dtype(call.dtype, [&](auto zero) {
    auto* out = static_cast<decltype(zero)*>(call.out) + row * outputs + output;
    for (auto from = static_cast<const float*>(sums); rows--; from += pitch, out += outputs) {
      for (int i = 0; i < count; i += kLanes)
        store_floats(out + i, load<F32>(from + i) + load<F32>(bias + i), count - i);
    }
  });
}
