// The "search" scale rule: each block tries several scales, and keeps the one of least squared error. Every sum and
// product is in the order of _searched_scales in mxquant/reference.py, so that near ties fall the same way.
#pragma once

#include "blocks.h"

// Holds the magnitudes of kLanes blocks, each block in its own lane.
class ScaleSearch {
 public:
  // The blocks start at value `first` of a chunk. The same values of the `next` chunk are prefetched meanwhile.
  template <class T>
  ScaleSearch(const T* chunk, int32_t first, int32_t size, Ahead next)
      : first_(first), size_(size), value_bytes_(sizeof(T)), next_(next) {
    const T* const x = chunk + first;
    for (int i = 0; i < size; i += kLanes) {
      F32 v[kLanes];
      unroll<kLanes>([&](auto b) MXQ_LAMBDA { v[b] = F32(magnitude_bits(load_floats(x + b * size + i))); });
      transpose(v);
      memcpy(magnitudes_ + i, v, sizeof v);
    }
  }

  // The best scale near `first`. A block with a NaN or an Inf has no finite error, and so keeps `first`.
  BlockScale<I32> best(BlockScale<I32> first, const mxq_format& format, float tensor_scale) const {
    const Element e = cast_element(format);
    if (format.scale_type == MXQ_SCALE_E8M0) {
      return best_of<0>(first, {0, 1, -1}, 0, 254 - e.emax(), e,
                        [](I32 byte) MXQ_LAMBDA { return decode_e8m0(254 - byte); });
    }
    // Under a larger scale than the usual one, no value rounds past the largest element.
    return best_of<8>(first, {0, 1, 2, 3, 4, 5, 6, 7, 8, -1, -2, -3, -4}, 0x08, 0x7E, e, [&](I32 byte) MXQ_LAMBDA {
      return (1.f / tensor_scale) / decode_magnitude(byte, element(kE4M3));
    });
  }

 private:
  // Tries first.byte plus each step, within [lowest, highest]; steps 1 to kUnclipped need no clipping. All candidates
  // take each value in turn, so that their long chains of dependent instructions overlap.
  template <int kUnclipped, int kCount, class Multiplier>
  MXQ_INLINE BlockScale<I32> best_of(BlockScale<I32> first, const int32_t (&steps)[kCount], int32_t lowest,
                                     int32_t highest, const Element& e, Multiplier multiplier_of) const {
    BlockScale<I32> candidates[kCount];
    F32 errors[kCount] = {};  // in units of each one's scale
    unroll<kCount>([&](auto c) MXQ_LAMBDA {
      const I32 byte = lesser(greater(first.byte + steps[c], splat<I32>(lowest)), splat<I32>(highest));
      candidates[c] = {byte, multiplier_of(byte)};
    });
    for (int i = 0; i < size_; ++i) {
      prefetch<kToL2>(next_.start, next_.offset((first_ + i * kLanes) * value_bytes_));
      unroll<kCount>([&](auto c) MXQ_LAMBDA {
        const F32 scaled = magnitudes_[i] * candidates[c].multiplier;
        const F32 miss = scaled - rounded(c >= 1 && c <= kUnclipped ? scaled : clip(scaled, e), e);
        errors[c] += miss * miss;
      });
    }
    BlockScale<I32> best = first;
    F32 least = as_float(splat<I32>(kInfBits));
    unroll<kCount>([&](auto c) MXQ_LAMBDA {
      const F32 ratio = first.multiplier / candidates[c].multiplier, error = errors[c] * (ratio * ratio);
      const I32 better = error < least;
      best = {better ? candidates[c].byte : best.byte, better ? candidates[c].multiplier : best.multiplier};
      least = better ? error : least;
    });
    return best;
  }

  // Adding a power of two whose last place is one step of a value's binade rounds the value.
  // The products are exact, so it does not matter whether mul_add rounds them.
  static MXQ_INLINE F32 rounded(F32 magnitude, const Element& e) {
    const F32 binade = F32(greater(I32(magnitude) & kInfBits, splat<I32>(e.min_normal_bits())));
    const F32 to_addend = splat<F32>(float(1 << (23 - e.mbits)));
    return mul_add(-binade, to_addend, mul_add(binade, to_addend, magnitude));
  }

  const int32_t first_, size_, value_bytes_;
  const Ahead next_;
  F32 magnitudes_[256];
};
