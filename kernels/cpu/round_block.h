// GPTQ within one block, under each of several scales. mxquant/accuracy/gptq/blocks.py has the same in plain torch.
// Each lane holds one output's block.
#pragma once

#include "memory.h"

// The element value nearest to x. Adding a number whose last bit is worth one step rounds to a whole step.
MXQ_INLINE F32 nearest_element(F32 x, const Element& e) {
  const F32 largest = splat<F32>(as_float(e.max_bits())), clipped = greater(lesser(x, largest), -largest);
  const F32 binade = F32(greater(I32(clipped) & kInfBits, splat<I32>(e.min_normal_bits())));
  const F32 shift = binade * (1.5f * float(1 << (23 - e.mbits)));
  return (clipped + shift) - shift;
}

// Rounds the blocks of up to kLanes outputs, from `first` on.
inline void round_lanes(const mxq_block_rounding& job, int64_t first) {
  const int64_t count = job.outputs - first;
  const Element e = cast_element(job.format);
  const auto row = [&](const float* matrix, int i)
                       MXQ_LAMBDA { return load_floats(matrix + i * job.outputs + first, count); };
  F32 target[256], errors[256], trial[256], best[256];
  // `value` plus the share of the earlier inputs' errors that input i makes up for.
  const auto corrected = [&](F32 value, int i) MXQ_LAMBDA {
    for (int j = 0; j < i; ++j) value = mul_add(splat<F32>(job.feedback[i * job.size + j]), errors[j], value);
    return value;
  };

  // Losses are in units of the first candidate, so that they neither overflow nor vanish.
  const F32 unit = 1.f / row(job.scales, 0), limit = splat<F32>(1e12f);
  F32 choice = row(job.choices, 0), least = {};
  for (int i = 0; i < job.size; ++i) {
    target[i] = row(job.target, i);
    best[i] = row(job.values, i);
    errors[i] = (target[i] - best[i]) * unit;
    const F32 miss = corrected(errors[i], i);
    least = mul_add(miss * job.costs[i], miss, least);
  }
  for (int k = 0; k < job.candidates; ++k) {
    const F32 scale = row(job.scales, k), multiplier = 1.f / scale, ratio = scale * unit;
    F32 loss = {};
    for (int i = 0; i < job.size; ++i) {
      const F32 scaled = greater(lesser(target[i] * multiplier, limit), -limit), wanted = corrected(scaled, i);
      trial[i] = nearest_element(wanted, e);
      errors[i] = scaled - trial[i];
      const F32 miss = wanted - trial[i];
      loss = mul_add(miss * job.costs[i], miss, loss);
    }
    loss *= ratio * ratio;
    const I32 better = (loss < least) | (choice < 0.f);
    least = better ? loss : least;
    choice = better ? splat<F32>(float(k)) : choice;
    for (int i = 0; i < job.size; ++i) best[i] = better ? trial[i] * scale : best[i];
  }
  store_floats(job.choices + first, choice, count);
  for (int i = 0; i < job.size; ++i) store_floats(job.values + i * job.outputs + first, best[i], count);
}

inline int32_t round_block(const mxq_context& context, const mxq_block_rounding& job) {
  const int64_t cost = int64_t(kLanes) * job.size * job.candidates;
  return for_each(context, ceil_div(job.outputs, kLanes), cost, [&](int64_t i) { round_lanes(job, i * kLanes); });
}
