// The matmul's path for many rows of activations and weights that are small integers. linear_panels.h describes the
// members.
#pragma once

#include "float_panels.h"
#include "integer_activations.h"

template <Arithmetic kArithmetic, int kGroup>
class IntegerPanels : public IntegerActivations<kArithmetic, kGroup> {
  using X = IntegerActivations<kArithmetic, kGroup>;

 public:
  // Each sum needs a second register, for its group's integer total.
  static constexpr int kRows = kTileRows / 2, kDepth = 256 / X::kPlanes;

  struct Panel {
    struct {
      I32 weights[X::kQuads][X::kPlanes][kTileVectors];
      F32 factors[kTileVectors];
    } groups[kDepth / kGroup];
  };

  using X::X;

  void pack(Panel& panel, const Weights& weights, int64_t output, int width, int64_t start, int depth) const {
    if (width < kPanelWidth) memset(&panel, 0, sizeof panel);
    with_constant<kElementCount>(weights.b.format.element, [&](auto e) {
      if constexpr (ByteCoding(element(e)).is_integer && (kArithmetic == kWords || fits_dot8(e))) {
        for (int v = 0; v * kLanes < width; ++v)
          pack_vector<e>(panel, weights.reader, v, output + v * kLanes, start, depth);
      }
    });
  }

  template <int kCount>
  MXQ_INLINE void add_panel(const Panel& panel, int64_t row, int64_t start, int depth,
                            F32 (&sums)[kCount][kTileVectors], Lookahead& next) const {
    const typename X::Step* x = X::at(start / kStep) + row;
    const auto* group = panel.groups;
    for (int left = depth / kGroup; left > 0; x += this->rows_) {
      next.fetch();
      for (unsigned i = 0, count = opaque(lesser(left, kStep / kGroup)); i < count; ++i, ++group, --left) {
        X::template add_group<kCount>(sums, x, i / X::kGroups, i % X::kGroups, group->factors,
                                      [&](int quad, int plane, int v)
                                          MXQ_LAMBDA { return load_once<I32>(&group->weights[quad][plane][v]); });
      }
    }
  }

 private:
  template <int kElement>
  static void pack_vector(Panel& panel, const WeightReader& reader, int v, int64_t output, int64_t start, int depth) {
    const auto store_part = [&](const WeightPart<kGroup>& w) MXQ_LAMBDA {
      auto* const groups = panel.groups + (w.step * kStep + w.part * 32 - start) / kGroup;
      unroll<8 * X::kPlanes>([&](auto i) MXQ_LAMBDA {
        constexpr int kQuad = i / X::kPlanes, kPlane = i % X::kPlanes;
        groups[kQuad / X::kQuads].weights[kQuad % X::kQuads][kPlane][v] = X::operand(w.quads[kQuad][0], kPlane);
      });
      for (int g = 0; g < X::kGroups; ++g) groups[g].factors[v] = w.factors[g][0];
    };
    reader.for_each_part<kElement, kGroup, 1, false>(output, start, start + depth, store_part);
  }
};
