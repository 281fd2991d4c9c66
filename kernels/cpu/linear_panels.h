// The matmul for many rows of activations, as in prefill. The weight is decoded into panels that fit the L1 cache, and
// all rows of a band of activations pass over each, a few at a time.
//
// A path has the members that prepare_activations() needs, and these:
// - a Panel holds kPanelWidth outputs by kDepth inputs, and pack() fills one;
// - add_panel() adds the product of a panel and up to kRows rows of activations to their sums.
#pragma once

#include "integer_panels.h"
#include "product.h"

// The part of the result that one task of multiply_panels computes.
struct Patch {
  static constexpr int kMostWidth = 64, kPanels = kMostWidth / kPanelWidth;
  // Fewer rows keep the activations in the L2 cache, and more of them pay better for packing a panel.
  static constexpr int kMostRows = 256, kFewestRows = 32;
  int64_t row, output;
  int rows, width;
};

// Multiplies kRows rows of activations by a panel, which is `depth` inputs from `start` on. `partial` carries their
// sums to the next panel, and the last one writes the outputs.
template <int kRows, class Path>
void multiply_tile(const Weights& weights, const Path& path, const typename Path::Panel& panel, const Patch& tile,
                   int64_t start, int depth, F32 (*partial)[kTileVectors], Lookahead& next) {
  F32 sums[kRows][kTileVectors];
  const auto for_each_sum = [](auto body) MXQ_LAMBDA {
    unroll<kRows * kTileVectors>([&](auto i) MXQ_LAMBDA { body(i / kTileVectors, i % kTileVectors); });
  };
  for_each_sum([&](int m, int v) MXQ_LAMBDA { sums[m][v] = start ? partial[m][v] : F32{}; });
  const bool is_last = start + depth == weights.b.padded();
  if (is_last) expect_outputs(weights.call, tile.row, kRows, tile.output, tile.width);
  path.add_panel(panel, tile.row, start, depth, sums, next);
  for_each_sum([&](int m, int v) MXQ_LAMBDA { partial[m][v] = sums[m][v]; });
  if (is_last) write_outputs(weights.call, tile.row, kRows, tile.output, tile.width, partial, kPanelWidth);
}

// The patch's panels take turns with each few rows of activations, so those come from the L1 cache for all but the
// first.
template <class Path>
MXQ_INLINE void multiply_patch(const Weights& weights, const Path& path, const Patch& patch,
                               typename Path::Panel* panels, F32 (*sums)[kTileVectors]) {
  const Blocks& b = weights.b;
  const int count = ceil_div(patch.width, kPanelWidth), tiles = ceil_div(patch.rows, Path::kRows),
            tile_rows = ceil_div(patch.rows, tiles);
  const int64_t length = b.padded(), bytes = b.per_row * b.payload, next_output = patch.output + patch.width;
  Lookahead next = {b.data, next_output * bytes, lesser(next_output + patch.width, weights.call.outputs) * bytes,
                    int(ceil_div(kPanelWidth * bytes, 64 * tiles * ceil_div(length, kStep)))};
  const auto width_of = [&](int p) MXQ_LAMBDA { return lesser(kPanelWidth, patch.width - p * kPanelWidth); };
  for (int64_t start = 0; start < length; start += Path::kDepth) {
    const int depth = lesser<int64_t>(Path::kDepth, length - start);
    for (int p = 0; p < count; ++p)
      path.pack(panels[p], weights, patch.output + p * kPanelWidth, width_of(p), start, depth);
    for (int row = 0; row < patch.rows; row += tile_rows) {
      with_constant<Path::kRows>(lesser(tile_rows, patch.rows - row) - 1, [&](auto last) MXQ_LAMBDA {
        for (int p = 0; p < count; ++p) {
          const Patch tile = {patch.row + row, patch.output + p * kPanelWidth, last + 1, width_of(p)};
          multiply_tile<last + 1>(weights, path, panels[p], tile, start, depth, sums + p * patch.rows + row, next);
        }
      });
    }
  }
}

template <class Path>
int32_t multiply_panels(const Product& product) {
  const Linear& call = product.call;
  const Path path(call, product.b, product.rounding);
  MXQ_TRY(prepare_activations(product, path));
  // A narrow weight is cut into more bands of rows, so that each thread gets several patches.
  const int64_t columns = product.columns(Patch::kMostWidth);
  const int64_t for_threads = lesser(ceil_div(4 * (team_size() - 1), columns), call.rows / Patch::kFewestRows);
  const int64_t band_rows = ceil_div(call.rows, greater(ceil_div(call.rows, Patch::kMostRows), for_threads));
  const int64_t bands = ceil_div(call.rows, band_rows);
  const auto multiply = [&](int64_t begin, int64_t end) {
    const Scratch<typename Path::Panel> panels(Patch::kPanels);
    const Scratch<F32[kTileVectors]> sums(Patch::kPanels * band_rows);
    if (!panels || !sums) return MXQ_OUT_OF_MEMORY;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / columns * band_rows;
      product.for_each_matrix(
          task % columns, Patch::kMostWidth, [&](const Weights& weights, int64_t output, int width) {
            multiply_patch(weights, path, {row, output, int(lesser(band_rows, call.rows - row)), width}, panels, sums);
          });
    }
    return MXQ_OK;
  };
  return parallel(product.context, bands * columns,
                  band_rows * product.task_outputs(Patch::kMostWidth) * call.inputs / 16, multiply);
}
