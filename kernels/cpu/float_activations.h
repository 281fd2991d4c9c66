// Activations as float32, for the weights that are not small integers. activations.h describes the members.
//
// A quad's even bytes, and then its odd ones, become two float16s in their lane. Converting those gives two vectors:
// one has two inputs of each of the first kLanes / 2 outputs, and one of the others. Sums has the same form.
#pragma once

#include "activations.h"

// Position i of the stored activations holds this input: the two for a quad's even bytes, and then for its odd ones.
constexpr int paired_input(int i, int element_and_start) {
  const int at = element_and_start % 2 * kLanes + i;
  return ByteCoding(element(element_and_start / 2)).input_of(at / 4, at % 2 * 2 + at / 2 % 2);
}

constexpr int each_twice(int i, int half) { return half * kLanes / 2 + i / 2; }

template <int kElement, int kGroup>
class FloatActivations : public ActivationSteps<float[kStep]> {
 public:
  static constexpr bool kRoundsToInt8 = false;
  static constexpr int kMostVectors = 1, kMostRows = kBytes == 64 ? 4 : 2;
  template <int>
  using Sums = F32[2];

  FloatActivations(const Linear& call, const Blocks& b, ActivationFormat) : ActivationSteps(call, b) {}

  bool prepare(int64_t first, int64_t rows, const float* staged) const {
    constexpr float kFactor = 1 << (15 - element(kElement).bias);  // that to_halves() leaves out
    I32 unusable = {};
    for (int64_t step = 0, row = first; row < first + rows; staged += kStep) {
      I32 amax = {};
      for (int i = 0; i < kStep; i += 2 * kLanes) {
        const F32 a = load<F32>(staged + i), b = load<F32>(staged + i + kLanes);
        amax = greater(amax, greater(magnitude_bits(a), magnitude_bits(b)));
        store(at(step)[row] + i, shuffle<paired_input, 2 * kElement>(a, b) * kFactor);
        store(at(step)[row] + i + kLanes, shuffle<paired_input, 2 * kElement + 1>(a, b) * kFactor);
      }
      unusable |= out_of_range(amax);
      if (++step == steps_) step = 0, ++row;
    }
    return !any(unusable);
  }

  static MXQ_INLINE F32 total(const Sums<1>& sums, int) {
    return shuffle<every_other, 0>(sums[0], sums[1]) + shuffle<every_other, 1>(sums[0], sums[1]);
  }

  // A WeightPart, converted once for all rows.
  struct Decoded {
    MXQ_INLINE explicit Decoded(const WeightPart<kGroup>& w) : part(w.part) {
      unroll<32 / kGroup>([&](auto g) MXQ_LAMBDA {
        U8 largest = {};
        unroll<kGroup / 4>([&](auto i) MXQ_LAMBDA {
          const U8 quad = w.quads[g * kGroup / 4 + i][0];
          store(halves[g][2 * i], to_halves(U16(quad) << 8));
          store(halves[g][2 * i + 1], to_halves(U16(quad)));
          largest = greater(largest, quad | 0x80);
        });
        // e4m3's NaN is a code of all ones, but converts to a number. It makes the factor all ones, which is a NaN too.
        const F32 factor =
            kElement == kE4M3 ? F32(I32(w.factors[g][0]) | (I32(largest == 0xFF) != 0)) : w.factors[g][0];
        factors[g][0] = shuffle<each_twice, 0>(factor, factor), factors[g][1] = shuffle<each_twice, 1>(factor, factor);
      });
    }

    uint64_t part;
    F32 factors[32 / kGroup][2];
    alignas(kBytes) uint16_t halves[32 / kGroup][kGroup / 2][2 * kLanes];
  };

  static MXQ_INLINE Decoded decode(const WeightPart<kGroup>& w) { return Decoded(w); }

  template <int kRows>
  static MXQ_INLINE void add_part(Sums<1>* sums, const Step* x, const Decoded& w) {
    typedef uint64_t Pairs __attribute__((vector_size(kBytes)));
    const float* const inputs = opaque(x[0] + w.part * 32);
    const auto& halves = fresh(w.halves);  // Converting from memory saves extracting each half of a vector.
    unroll<32 / kGroup>([&](auto g) MXQ_LAMBDA {
      F32 products[kRows][2][2] = {};  // Even and odd bytes are summed apart, which halves the chains of additions.
#pragma GCC unroll 16
      for (int i = 0; i < kGroup / 2; ++i) {
        const F32 first = load_half(halves[g][i]), second = load_half(halves[g][i] + kLanes);
        unroll<kRows>([&](auto m) MXQ_LAMBDA {
          const F32 pair = F32(splat<Pairs>(load<uint64_t>(inputs + m * kStep + g * kGroup + 2 * i)));
          F32(&to)[2] = products[m][i % 2];
          to[0] = mul_add(first, pair, to[0]), to[1] = mul_add(second, pair, to[1]);
        });
      }
      unroll<2 * kRows>([&](auto i) MXQ_LAMBDA {
        constexpr int m = i / 2, half = i % 2;
        sums[m][half] = mul_add(products[m][0][half] + products[m][1][half], w.factors[g][half], sums[m][half]);
      });
    });
  }

 private:
  // The code at the top of each 16 bits as a float16. With its exponent aligned to float16's, it is its value over
  // 2^(15 - bias), subnormals included.
  static MXQ_INLINE U16 to_halves(U16 top) {
    constexpr Element e = element(kElement);
    return U16(I16(top) >> (5 - e.ebits)) & uint16_t(0x8000 | e.magnitude_mask() << (10 - e.mbits));
  }
};
