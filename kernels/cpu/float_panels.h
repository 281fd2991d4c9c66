// The matmul's float path, for every format and for dense weights: panels are decoded to float32 and multiplied.
// linear_panels.h describes the members.
#pragma once

#include "product.h"

constexpr int kPanelWidth = kTileVectors * kLanes;

// Panels read their rows in short pieces, which no hardware prefetcher follows. So while some are multiplied, the next
// ones' bytes are fetched in order, a few lines for each step.
struct Lookahead {
  const void* data;
  int64_t offset, end;
  int lines;

  MXQ_INLINE void fetch() {
    for (int i = 0; i < lines && offset < end; ++i, offset += 64) prefetch<kToL2>(data, offset);
  }
};

// out[m] += the sum over k of x[m * row_pitch + k * depth_pitch] * panel[k], in registers.
template <int kRows>
MXQ_INLINE void add_tile(float (*out)[kPanelWidth], const float* x, int64_t row_pitch, int64_t depth_pitch,
                         const float (*panel)[kPanelWidth], int depth) {
  F32 sum[kRows][kTileVectors] = {};
  for (int k = 0; k < depth; ++k) {
    F32 w[kTileVectors];
    unroll<kTileVectors>([&](auto v) MXQ_LAMBDA { w[v] = load<F32>(panel[k] + v * kLanes); });
    unroll<kRows * kTileVectors>([&](auto i) MXQ_LAMBDA {
      constexpr int m = i / kTileVectors, v = i % kTileVectors;
      sum[m][v] = mul_add(w[v], splat<F32>(x[m * row_pitch + k * depth_pitch]), sum[m][v]);
    });
  }
  unroll<kRows * kTileVectors>([&](auto i) MXQ_LAMBDA {
    float* const to = out[i / kTileVectors] + i % kTileVectors * kLanes;
    store(to, load<F32>(to) + sum[i / kTileVectors][i % kTileVectors]);
  });
}

class FloatPanels {
 public:
  static constexpr bool kRoundsToInt8 = false;
  static constexpr int kRows = kTileRows, kDepth = ColumnTiles::kHeight;

  struct Panel {
    float weights[kDepth][kPanelWidth];
  };

  FloatPanels(const Linear& call, const Blocks& b, ActivationFormat)
      : depth_(b.per_row * b.size), x_(call.rows * pitch()) {}

  bool allocated() const { return x_; }
  int64_t staged_length() const { return pitch(); }

  bool prepare(int64_t first, int64_t rows, const float* staged) const {
    memcpy(x_ + first * pitch(), staged, rows * pitch() * sizeof(float));
    return true;
  }

  void pack(Panel& panel, const Weights& weights, int64_t output, int width, int64_t start, int depth) const {
    const Linear& call = weights.call;
    if (width < kPanelWidth) memset(&panel, 0, sizeof panel);
    for (int n = 0; n < width; n += kLanes) {
      const int rows = lesser(kLanes, width - n);
      if (!call.dense.data) {
        decode_transposed(Decoder(weights.b, call.weight.tensor_scale), weights.b, false, output + n, rows, start,
                          depth, panel.weights[0] + n, kPanelWidth);
        continue;
      }
      alignas(64) float staged[kChunk];
      for (int j = 0; j < rows; ++j)
        stage(call.dense, (output + n + j) * call.inputs + start, call.inputs - start, staged + j * depth, depth);
      store_transposed(staged, rows, depth, depth, panel.weights[0] + n, kPanelWidth);
    }
  }

  template <int kCount>
  MXQ_INLINE void add_panel(const Panel& panel, int64_t row, int64_t start, int depth,
                            F32 (&sums)[kCount][kTileVectors], Lookahead&) const {
    add_tile<kCount>(reinterpret_cast<float (*)[kPanelWidth]>(sums), x_ + row * pitch() + start, pitch(), 1,
                     panel.weights, depth);
  }

 private:
  // A cache line more than a row, since rows that lie a power of two apart evict each other.
  MXQ_INLINE int64_t pitch() const { return depth_ + 16; }

  const int64_t depth_;
  const Scratch<float> x_;
};
