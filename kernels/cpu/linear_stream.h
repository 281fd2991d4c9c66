// The matmul's paths for a few rows of activations, as in decoding. Each weight is read and decoded once, and meets all
// rows while it is in registers. multiply() gives kVectors vectors of outputs for each row.
#pragma once

#include "float_activations.h"
#include "integer_activations.h"
#include "product.h"

constexpr int kMostStreamRows = kFastIntegerDots ? 32 : 8, kMostDenseStreamRows = 4;

// X is the class of activations.
template <int kElement, int kGroup, class X>
class PackedStream : public X {
 public:
  static constexpr int kVectors = X::kMostVectors;

  using X::X;

  __attribute__((noinline)) void multiply(const Weights& weights, int64_t output, F32 (*totals)[kVectors]) const {
    if (this->rows_ == 1) {
      for (int v = 0, count = opaque(kVectors); v < count && output + v * kLanes < weights.call.outputs; ++v) {
        typename X::template Sums<1> sums[1] = {};
        add_products<true, 1>(weights, output + v * kLanes, sums);
        totals[0][v] = X::total(sums[0], 0);
      }
      return;
    }
    typename X::template Sums<kVectors> sums[kMostStreamRows];
    memset(sums, 0, this->rows_ * sizeof sums[0]);
    add_products<false, kVectors>(weights, output, sums);
    for (int i = 0; i < this->rows_ * kVectors; ++i)
      totals[i / kVectors][i % kVectors] = X::total(sums[i / kVectors], i % kVectors);
  }

 private:
  template <bool kOneRow, int kCount>
  MXQ_INLINE void add_products(const Weights& weights, int64_t output, typename X::template Sums<kCount>* sums) const {
    constexpr int kRows = X::kMostRows, kWidth = kCount * kLanes, kPartBytes = kWidth * 4 * element(kElement).bits();
    const Blocks& b = weights.b;
    const int rows = kOneRow ? 1 : this->rows_, shift = b.shift;
    const typename X::Step* const first_step = X::at(0);
    const uint8_t *const data = b.data, *const scales = b.scales;
    const int64_t next_block = (output + kWidth < weights.call.outputs ? output + kWidth : output) * b.per_row,
                  next_byte = next_block * b.payload;
    const auto add_part = [&](const WeightPart<kGroup, kCount>& part) MXQ_LAMBDA {
      // No hardware prefetcher follows so many rows side by side, so the next ones are fetched in order meanwhile. A
      // core may drop a prefetch: on Zen 5, asking for each line twice, a page apart, reads 5% more bytes a second.
      const uint64_t index = 4 * part.step + part.part;
      for (int line = 0; line < kPartBytes; line += 64) {
        prefetch(data, next_byte + index * kPartBytes + line + 4096);
        prefetch(data, next_byte + index * kPartBytes + line);
      }
      if (part.part % (kGroup / 8 / kCount) == 0) prefetch(scales, next_block + 512 + (index * 32 * kWidth >> shift));
      const typename X::Step* const x = first_step + part.step * rows;
      const auto& w = X::decode(part);
      if (rows & 1) X::template add_part<1>(sums + rows - 1, x + rows - 1, w);
      if constexpr (!kOneRow) {
        if (kRows > 2 && rows & 2) X::template add_part<2>(sums + (rows & -4), x + (rows & -4), w);
        for (int row = 0; row + kRows <= rows; row += kRows) X::template add_part<kRows>(sums + row, x + row, w);
      }
    };
    weights.reader.for_each_part<kElement, kGroup, kCount, kOneRow>(output, 0, b.padded(), add_part);
  }
};

// For a dense weight of type T, which is read in order.
template <class T>
class DenseStream {
 public:
  static constexpr bool kRoundsToInt8 = false;
  static constexpr int kVectors = 1;

  DenseStream(const Linear& call, const Blocks&, ActivationFormat) : call_(call), x_(call.rows * staged_length()) {}

  bool allocated() const { return x_; }
  int64_t staged_length() const { return round_up(call_.inputs, 4 * kLanes); }

  bool prepare(int64_t first, int64_t rows, const float* staged) const {
    memcpy(x_ + first * staged_length(), staged, rows * staged_length() * sizeof(float));
    return true;
  }

  void multiply(const Weights& weights, int64_t output, F32 (*totals)[1]) const {
    const int64_t length = call_.inputs;
    F32 sums[kMostDenseStreamRows][kLanes] = {};
    for (int n = 0; n < lesser<int64_t>(kLanes, weights.call.outputs - output); ++n) {
      const T* const w = static_cast<const T*>(weights.call.dense.data) + (output + n) * length;
      for (int row = 0; row < call_.rows; ++row) sums[row][n] = dot(w, x_ + row * staged_length(), length);
    }
    for (int row = 0; row < call_.rows; ++row) totals[row][0] = sum_each(sums[row]);
  }

 private:
  static MXQ_INLINE F32 dot(const T* w, const float* x, int64_t length) {
    F32 sums[4] = {};
    int64_t i = 0;
    for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
      for (size_t line = 0; line < 4 * kLanes * sizeof(T); line += 64) prefetch(w + i, 4096 + line);
      unroll<4>([&](auto j) MXQ_LAMBDA {
        sums[j] = mul_add(load_floats(w + i + j * kLanes), load<F32>(x + i + j * kLanes), sums[j]);
      });
    }
    for (; i < length; i += kLanes) sums[0] = mul_add(load_floats(w + i, length - i), load<F32>(x + i), sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  const Linear& call_;
  const Scratch<float> x_;
};

template <class Path>
int32_t multiply_streaming(const Product& product) {
  const Linear& call = product.call;
  const Path path(call, product.b, product.rounding);
  MXQ_TRY(prepare_activations(product, path));
  constexpr int kWidth = Path::kVectors * kLanes;
  const int64_t cost = product.task_outputs(kWidth) * call.inputs / 4;
  const auto multiply = [&product, &path, calls = product.calls, count = product.count](int64_t begin, int64_t end) {
    // The leader has just written these. Asking for them at once saves waiting for one after another.
    prefetch_all(&product, sizeof product), prefetch_all(calls, count * sizeof *calls), prefetch_all(&path, 64);
    for (int64_t column = begin; column < end; ++column) {
      product.for_each_matrix(column, kWidth, [&](const Weights& weights, int64_t output, int width) MXQ_LAMBDA {
        const Projection& call = weights.call;
        if (column == begin) weights.read_in_order(output);
        expect_outputs(call, 0, call.rows, output, width);
        F32 sums[kMostStreamRows][Path::kVectors];
        path.multiply(weights, output, sums);
        write_outputs(call, 0, call.rows, output, width, sums, kWidth);
      });
    }
    return MXQ_OK;
  };
  return parallel(product.context, product.columns(kWidth), cost, multiply);
}
