// Activations as block-scaled integers. A group's dot product is exact in int32, and is then scaled and summed in
// float32. activations.h describes the members.
#pragma once

#include "activations.h"

// How activations are stored, and which instruction multiplies them.
enum Arithmetic {
  kOneByte,   // int8 activations, by dot8
  kTwoBytes,  // 16-bit activations as 256 * high + low, by a dot8 for each byte
  kWords,     // either kind, by dot16, for which the weights are widened
};

// Whether dot8's partial sums hold a group's products with this element.
constexpr bool fits_dot8(int element) { return sizeof(Partial{}[0]) == 4 || element == kE2M1; }

// The same group of a step's four parts, which are the last index of each field.
template <Arithmetic kArithmetic, int kGroup>
struct IntegerGroup {
  // A quad of activations fills 32 bits for each "plane": its low and its high bytes, or its even and its odd words.
  static constexpr int kQuads = kGroup / 4, kPlanes = kArithmetic == kOneByte ? 1 : 2;
  static constexpr int kTotals = kArithmetic == kTwoBytes ? 2 : 1;

  int32_t quads[kQuads][kPlanes][4];
  int32_t start[kTotals][4];  // -offset * sum(x), which makes up for the weights' offset
  float scale[4];
};

template <Arithmetic kArithmetic, int kGroup>
class IntegerActivations : public ActivationSteps<IntegerGroup<kArithmetic, kGroup>[32 / kGroup]> {
  using Group = IntegerGroup<kArithmetic, kGroup>;
  static constexpr int kTotals = Group::kTotals, kFields = sizeof(Group) / 16;

 public:
  static constexpr bool kRoundsToInt8 = true;
  static constexpr int kGroups = 32 / kGroup, kQuads = Group::kQuads, kPlanes = Group::kPlanes;
  using Step = Group[kGroups];
  // Loading the activations takes as long as multiplying them, unless two vectors of weights share each load. Only
  // AVX-512 has the registers for that.
  static constexpr int kMostVectors = kBytes == 64 ? 2 : 1, kMostRows = kBytes == 64 ? 4 / kTotals : 2;
  template <int kVectors>
  using Sums = F32[kVectors];

  IntegerActivations(const Linear& call, const Blocks& b, ActivationFormat rounding)
      : ActivationSteps<Step>(call, b), coding_(element(b.format.element)), rounding_(rounding) {}

  // Here each lane takes a part, so each 16 bytes of a vector belong to one step.
  bool prepare(int64_t row, int64_t rows, const float* staged) const {
    I32 unusable = {};
    for (int64_t step = 0, left = rows * this->steps_; left > 0; staged += kStagedMultiple) {
      F32 inputs[32];
      unroll<32 / kLanes>([&](auto i) MXQ_LAMBDA {
        F32 v[kLanes];
        unroll<kLanes>([&](auto j) MXQ_LAMBDA { v[j] = load<F32>(staged + j * 32 + i * kLanes); });
        transpose(v);
        unroll<kLanes>([&](auto j) MXQ_LAMBDA { inputs[i * kLanes + j] = v[j]; });
      });
      int32_t fields[kGroups * kFields][kLanes];
      for (int g = 0; g < kGroups; ++g) unusable |= round_group(inputs + g * kGroup, fields + g * kFields);
      for (int lane = 0; lane < kLanes && left > 0; lane += 4, --left) {
        uint8_t* const to = reinterpret_cast<uint8_t*>(this->at(step) + row);
        for (int i = 0; i < kGroups * kFields; ++i) memcpy(to + 16 * i, fields[i] + lane, 16);
        if (++step == this->steps_) step = 0, ++row;
      }
    }
    return !any(unusable);
  }

  static MXQ_INLINE F32 total(const F32* sums, int vector) { return sums[vector]; }

  template <class Part>
  static MXQ_INLINE const Part& decode(const Part& w) {
    return w;
  }

  template <int kRows, int kVectors>
  static MXQ_INLINE void add_part(Sums<kVectors>* sums, const Step* x, const WeightPart<kGroup, kVectors>& w) {
    unroll<kGroups>([&](auto g) MXQ_LAMBDA {
      add_group<kRows>(sums, x, w.part, g, w.factors[g], [&](int quad, int plane, int v) MXQ_LAMBDA {
        return operand(w.quads[g * kQuads + quad][v], plane);
      });
    });
  }

  // The vector that meets one plane of the activations, for a quad of weights.
  static MXQ_INLINE I32 operand(U8 quad, int plane) {
    return kArithmetic != kWords ? I32(quad) : plane ? I32(U16(quad) >> 8) : I32(U16(quad) & 0xFF);
  }

  // Adds the products of one group of a part to a tile of sums: kRows rows of activations by kVectors vectors of
  // outputs. weights(quad, plane, vector) gives an operand().
  template <int kRows, int kVectors, class Weights>
  static MXQ_INLINE void add_group(F32 (*sums)[kVectors], const Step* x, uint64_t part, int group, const F32* factors,
                                   Weights weights) {
    // Moved by `part` words, index 0 of every field is the part's, at a constant distance from one register.
    const Group* const first = opaque(reinterpret_cast<const Group*>(x[0][group].quads[0][0] + part));
    I32 totals[kRows][kVectors][kTotals];
    unroll<kRows * kTotals>([&](auto i) MXQ_LAMBDA {
      const I32 start = splat<I32>(first[i / kTotals * kGroups].start[i % kTotals][0]);
      unroll<kVectors>([&](auto v) MXQ_LAMBDA { totals[i / kTotals][v][i % kTotals] = start; });
    });
    unroll<kQuads * kPlanes>([&](auto i) MXQ_LAMBDA {
      constexpr int kQuad = i / kPlanes, kPlane = i % kPlanes;
      I32 w[kVectors];
      unroll<kVectors>([&](auto v) MXQ_LAMBDA { w[v] = weights(kQuad, kPlane, v); });
      unroll<kRows>([&](auto m) MXQ_LAMBDA {
        const int32_t* const inputs = first[m * kGroups].quads[kQuad][kPlane];
        if constexpr (kVectors == 1) {
          accumulate(totals[m][0][kPlane % kTotals], w[0], inputs);
        } else {
          const I32 repeated = splat<I32>(*inputs);
          unroll<kVectors>([&](auto v) MXQ_LAMBDA { accumulate(totals[m][v][kPlane % kTotals], w[v], repeated); });
        }
      });
    });
    unroll<kRows>([&](auto m) MXQ_LAMBDA {
      const F32 scale = splat<F32>(first[m * kGroups].scale[0]);
      unroll<kVectors>([&](auto v) MXQ_LAMBDA {
        sums[m][v] = mul_add(to_float(finish(totals[m][v])) * scale, factors[v], sums[m][v]);
      });
    });
  }

 private:
  // `inputs` is a vector, or points to the word for all lanes.
  template <class Inputs>
  static MXQ_INLINE void accumulate(I32& total, I32 weights, Inputs inputs) {
    total =
        kArithmetic == kWords ? dot16(total, weights, repeated(inputs)) : I32(dot8(Partial(total), weights, inputs));
  }

  static MXQ_INLINE I32 repeated(I32 inputs) { return inputs; }
  static MXQ_INLINE I32 repeated(const int32_t* inputs) { return splat<I32>(*inputs); }

  static MXQ_INLINE I32 finish(const I32 (&totals)[kTotals]) {
    if constexpr (kArithmetic == kTwoBytes) return finish8(Partial(totals[0])) + finish8(Partial(totals[1]), 256);
    return kArithmetic == kWords ? totals[0] : finish8(Partial(totals[0]));
  }

  // Inputs times `multiplier` round to integers of at most `limit`, and each of those stands for `unit`.
  struct Scale {
    F32 multiplier, unit;
    float limit;
  };

  MXQ_INLINE Scale scale_for(I32 amax) const {
    constexpr float kLargest = 127 * 256 + 127;  // of two signed bytes
    if (!rounding_.is_int8()) return {kLargest / F32(amax), F32(amax) * (1 / kLargest), kLargest};
    // An int8 element is a multiple of 1/64.
    const mxq_format& format = *rounding_.format;
    if (format.scale_type == MXQ_SCALE_E8M0) {
      const BlockScale<I32> scale = e8m0_scale(amax, I32{}, scale_rule(format));
      return {scale.multiplier * 64.f, decode_e8m0(scale.byte) * (1.f / 64), 127};
    }
    const float tensor_scale = rounding_.tensor_scale;
    const BlockScale<I32> scale = e4m3_scale(amax, tensor_scale, format.scale_rule == MXQ_CEIL, element(kInt8));
    return {scale.multiplier * 64.f, decode_e4m3(scale.byte, splat<F32>(tensor_scale), false) * (1.f / 64), 127};
  }

  // Writes the fields of a Group, in its order, for the kGroup inputs of each lane. Returns the lanes out of range.
  MXQ_INLINE I32 round_group(const F32* inputs, int32_t (*fields)[kLanes]) const {
    I32 amax = {}, offsets[kTotals] = {};
    unroll<kGroup>([&](auto j) MXQ_LAMBDA { amax = greater(amax, magnitude_bits(inputs[j])); });
    const Scale scale = scale_for(amax);
    const F32 multiplier = amax != 0 ? scale.multiplier : F32{};
    const U8 offset = splat<U8>(uint8_t(coding_.offset));
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto rounded = [&](int byte) MXQ_LAMBDA {
        return U32(to_integer(saturate(inputs[coding_.input_of(quad, byte)] * multiplier, scale.limit)));
      };
      const U16 even = U16((rounded(0) & 0xFFFF) | rounded(2) << 16),
                odd = U16((rounded(1) & 0xFFFF) | rounded(3) << 16);
      // The low byte counts as signed, so the high one is rounded to nearest.
      const U16 low = (even & 0xFF) | odd << 8, high = (even + 128) >> 8 | ((odd + 128) & 0xFF00);
      unroll<kPlanes>([&](auto plane) MXQ_LAMBDA {
        const I32 field = I32(kArithmetic == kWords ? (plane ? odd : even) : (plane ? high : low));
        store(*fields++, field);
        accumulate(offsets[plane % kTotals], operand(offset, plane), field);
      });
    }
    for (const I32 sum : offsets) store(*fields++, kArithmetic == kWords ? -sum : I32(-Partial(sum)));
    store(*fields, scale.unit * coding_.unit);
    return out_of_range(amax);
  }

  const ByteCoding coding_;
  const ActivationFormat rounding_;
};
