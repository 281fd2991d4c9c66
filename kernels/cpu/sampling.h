// Choosing a token from a row of logits. Top-k and top-p need only a threshold, which bisection finds without sorting.
#pragma once

#include "elementwise.h"

MXQ_INLINE float largest_lane(F32 v) {
  return across_lanes(v, [](F32 a, F32 b) MXQ_LAMBDA { return greater(a, b); })[0];
}

// The first of the largest logits, or -1 if any is NaN.
int64_t first_maximum(const float* logits, int64_t count) {
  const int64_t whole = count / kLanes * kLanes;
  F32 maxima = splat<F32>(-kInfinity);
  I32 invalid = {};
  for (int64_t i = 0; i < whole; i += kLanes) {
    const F32 x = load<F32>(logits + i);
    maxima = greater(x, maxima), invalid |= x != x;
  }
  float maximum = largest_lane(maxima);
  for (int64_t i = whole; i < count; ++i) maximum = greater(logits[i], maximum), invalid[0] |= logits[i] != logits[i];
  if (any(invalid)) return -1;
  int64_t index = 0;
  while (index < whole && !any(load<F32>(logits + index) == maximum)) index += kLanes;
  while (logits[index] != maximum) ++index;
  return index;
}

// Sums in float32 run over this many values, and then continue in double precision.
constexpr int64_t kSumBlock = 64 * kLanes;

// The number and the sum of the values from `low` up. `count` is a multiple of kLanes, as it is in what follows.
struct Tally {
  Tally(const float* values, int64_t count, float low) {
    for (int64_t first = 0; first < count; first += kSumBlock) {
      F32 sums = {};
      I32 numbers = {};
      for (int64_t i = first, end = lesser(count, first + kSumBlock); i < end; i += kLanes) {
        const F32 x = load<F32>(values + i);
        sums += x >= low ? x : F32{}, numbers -= x >= low;
      }
      sum += sum_lanes(sums), number += sum_lanes(to_float(numbers));
    }
  }

  double number = 0, sum = 0;
};

// The largest t in [low, high] for which the `measure` of the values from t up reaches `target`.
float find_threshold(const float* values, int64_t count, float low, float high, double Tally::* measure, double target,
                     float* scratch) {
  // Flipping the other bits of a negative float gives an integer with the same order, and flipping them again undoes
  // it.
  const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };
  int64_t first = flip(as_int(low)), last = flip(as_int(high));
  while (first < last) {
    const int64_t middle = first + (last - first + 1) / 2;
    const float t = as_float(flip(middle));
    const Tally tally(values, count, t);
    if (tally.*measure < target) {
      last = middle - 1;
      continue;
    }
    first = middle;
    if (16 * tally.number > count) continue;
    int64_t kept = 0;  // The values below t no longer matter.
    for (int64_t i = 0; i < count; i += kLanes) {
      if (!any(load<F32>(values + i) >= t)) continue;
      for (int64_t j = i; j < i + kLanes; ++j) scratch[kept] = values[j], kept += values[j] >= t;
    }
    while (kept % kLanes) scratch[kept++] = -kInfinity;
    values = scratch, count = kept;
  }
  return as_float(flip(first));
}

// The smallest weight that top-p keeps. If only some of the tokens with that weight are needed, the last ones stay, as
// in transformers, and the others become zero.
float keep_top_p(float* weights, int64_t count, double top_p, float* scratch) {
  const double target = top_p * Tally(weights, count, 0).sum;
  const float low = find_threshold(weights, count, 0x1p-126f, 1, &Tally::sum, target, scratch);
  Tally kept(weights, count, low);
  for (int64_t i = 0; i < count && kept.number > 1 && kept.sum - low >= target; ++i) {
    if (weights[i] == low) weights[i] = 0, kept.sum -= low, --kept.number;
  }
  return low;
}

// The token at the fraction `uniform` of the total of the weights from `low` up.
int64_t draw(const float* weights, int64_t count, float low, double uniform) {
  double left = uniform * Tally(weights, count, low).sum;
  int64_t block = 0, chosen = 0;
  for (int64_t first = 0; first < count; first += kSumBlock) {
    const double sum = Tally(weights + first, lesser(kSumBlock, count - first), low).sum;
    if (sum > 0) block = first;
    if (left < sum) break;
    left -= sum;
  }
  for (int64_t i = block; i < lesser(count, block + kSumBlock) && left >= 0; ++i) {
    if (weights[i] >= low) left -= weights[chosen = i];
  }
  return chosen;
}

// `weights` and `scratch` have room for whole vectors.
int64_t sample(const float* logits, int64_t length, float maximum, const mxq_sampling& settings, double uniform,
               float* weights, float* scratch) {
  const int64_t count = round_up(length, kLanes);
  memcpy(weights, logits, length * sizeof(float));
  for (int64_t i = length; i < count; ++i) weights[i] = -kInfinity;
  float lowest = -kInfinity;
  if (settings.top_k > 0 && settings.top_k < length)
    lowest = find_threshold(weights, count, -kInfinity, maximum, &Tally::number, settings.top_k, scratch);
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 x = load<F32>(weights + i);
    store(weights + i, any(x >= lowest) ? x >= lowest ? exp((x - maximum) / settings.temperature) : F32{} : F32{});
  }
  const float low = settings.top_p < 1 ? keep_top_p(weights, count, settings.top_p, scratch) : 0x1p-126f;
  return draw(weights, count, greater(low, settings.min_p), uniform);
}

int32_t choose_tokens(const mxq_context& context, const mxq_dense& logits, const mxq_sampling& settings,
                      const double* uniforms, int64_t* tokens) {
  const int64_t length = logits.length, padded = round_up(length, kLanes);
  return parallel(context, logits.outer, length / (uniforms ? 1 : 16), [&](int64_t begin, int64_t end) {
    const Scratch<float> scratch(uniforms ? 2 * padded : 0);
    if (!scratch) return MXQ_OUT_OF_MEMORY;
    for (int64_t row = begin; row < end; ++row) {
      const float* const x = static_cast<const float*>(logits.data) + row * length;
      const int64_t best = tokens[row] = first_maximum(x, length);
      if (uniforms && best >= 0) {
        const bool finite = x[best] > -kInfinity && x[best] < kInfinity;
        tokens[row] = finite ? sample(x, length, x[best], settings, uniforms[row], scratch, scratch + padded) : -1;
      }
    }
    return MXQ_OK;
  });
}
