// The cast to any format, from any dtype and layout.
#include "../common/random.h"
#include "mxfp4.cuh"
#include "packed.cuh"
#include "tiled.cuh"

namespace mxq {
namespace {

struct Cast {
  Runs x;
  Packed out;
  mxq_rounding rounding;
  ScaleRule rule;
  Element element;
};

// Reads the values that a run's codes are to stand for, and returns the bits of their block's largest magnitude.
MXQ_DEVICE int32_t prepare(const Cast& cast, const Place& at, Run& run) {
  load_run(cast.x.dense, at.offset, at.count, run);
  if (cast.out.format.scale_type == MXQ_SCALE_ROW && at.live) {
    const float scale = cast.out.row_scale(at.row);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] /= scale;
  }
  if (cast.out.format.hadamard) {
    if (cast.rounding.signs) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] *= load<float>(cast.rounding.signs + at.part * kRun + i);
    }
    rotate(run, cast.x.blocking);
  }
  int32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) amax = greater(amax, magnitude_bits(run[i]));
  return reduce_max(amax, cast.x.blocking.lanes);
}

// Each thread takes several runs, since all warps queue for one address at the end.
constexpr int kAmaxRuns = 8;

// Raises the tensor scale, which starts at zero, to the largest finite block maximum.
__global__ void __launch_bounds__(kThreads) amax_kernel(const Cast cast) {
  int32_t largest = 0;
  for (int64_t first = int64_t(blockIdx.x) * kThreads; first < cast.x.total; first += int64_t(gridDim.x) * kThreads) {
    Run run;
    const int32_t amax = prepare(cast, cast.x.place(first + threadIdx.x), run);
    if (amax < kInfBits) largest = greater(largest, amax);
  }
  largest = reduce_max(largest, kWarp);
  if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(cast.out.tensor_scale), largest);
}

__global__ void tensor_scale_kernel(float* amax_then_scale, const Element element, const float fixed) {
  if (thread_index() == 0) *amax_then_scale = fixed > 0 ? fixed : tensor_scale_for(*amax_then_scale, element);
}

MXQ_DEVICE BlockScale<int32_t> choose_scale(const Cast& cast, int32_t amax, int64_t block) {
  const mxq_format& format = cast.out.format;
  if (format.scale_type == MXQ_SCALE_ROW) return {0, 1.f};
  if (format.scale_type == MXQ_SCALE_E4M3) {
    return e4m3_scale(amax, load<float>(cast.out.tensor_scale), format.scale_rule == MXQ_CEIL, cast.element);
  }
  int32_t noise = 0;
  if (format.scale_rule == MXQ_STOCHASTIC) {
    const int64_t first_block = cast.rounding.first_index / kRun >> cast.x.blocking.lane_bits;
    const Stream stream = scale_stream(load<int64_t>(cast.rounding.seed), first_block + block);
    noise = random_bits(stream.state, stream.key);
  }
  return e8m0_scale(amax, noise, cast.rule);
}

// `round(i, magnitude)` gives the code of value i without its sign.
template <class Round>
MXQ_DEVICE Codes encode_each(const Run& run, const Element& e, Round round) {
  Codes codes;
#pragma unroll
  for (int i = 0; i < kRun; ++i) codes.set(i, e.bits(), with_sign(round(i, fabsf(run[i])), run[i], e));
  return codes;
}

MXQ_DEVICE Codes encode_run(const Cast& cast, const Place& at, const Run& run) {
  uint32_t noise[kRun / 2] = {};
  if (cast.rounding.stochastic) {
    const int64_t index = cast.rounding.first_index + at.block * cast.x.blocking.size + at.part * kRun;
    const Stream stream = element_stream(load<int64_t>(cast.rounding.seed), index);
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) noise[i] = random_bits(stream.state + i * kGolden, stream.key);
  }
  Codes codes;
  with_element(cast.out.format.element, [&](auto index) {
    constexpr Element kElement = element(decltype(index)::value);
    const Element e = kElement;
    if (cast.rounding.stochastic) {
      codes = encode_each(run, e, [&](int i, float m) {
        return encode_stochastic(m, int32_t(noise[i / 2] >> i % 2 * kNoiseBits & 0xFFFF), e);
      });
    } else if (kElement.bits() == 4 && cast.out.format.fbgemm) {
      codes = encode_each(run, e, [&](int, float m) { return encode_fbgemm(m, e); });
    } else {
      codes = encode_each(run, e, [&](int, float m) { return encode_nearest(m, e); });
    }
  });
  return codes;
}

__global__ void __launch_bounds__(kThreads) cast_kernel(const Cast cast) {
  const Place at = cast.x.place(thread_index());
  Run run;
  const int32_t amax = prepare(cast, at, run);
  if (!at.live) return;
  const BlockScale<int32_t> scale = choose_scale(cast, amax, at.block);
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] *= scale.multiplier;
  cast.out.store_codes(at.block, at.part, amax < kInfBits ? encode_run(cast, at, run) : Codes{});
  if (at.part == 0 && cast.out.format.scale_type != MXQ_SCALE_ROW) {
    store(cast.out.scale_byte(at.block), uint8_t(scale.byte));
  }
}

int32_t find_tensor_scale(const mxq_context& context, const Cast& cast, bool is_tiled) {
  const float fixed = cast.out.format.fixed_scale;
  if (fixed > 0) return launch(context, 1, tensor_scale_kernel, cast.out.tensor_scale, cast.element, fixed);
  if (const int32_t status = zero(context, cast.out.tensor_scale, sizeof(float))) return status;
  const int32_t status = is_tiled ? tiled::raise_amax(context, cast.x.dense, cast.out.tensor_scale)
                                  : launch(context, ceil_div(cast.x.total, kAmaxRuns), amax_kernel, cast);
  return status ? status : launch(context, 1, tensor_scale_kernel, cast.out.tensor_scale, cast.element, 0.f);
}

}  // namespace
}  // namespace mxq

using namespace mxq;

int32_t mxq_cast(const mxq_context* context, const mxq_dense* x, const mxq_packed* out, const mxq_rounding* rounding) {
  if (!context || !valid(x) || !valid(out) || !valid(rounding, *out->format)) return MXQ_INVALID_ARGUMENT;
  const mxq_format& format = *out->format;
  if (format.scale_rule == MXQ_SEARCH) return MXQ_INVALID_ARGUMENT;  // No kernel searches; the caller uses plain torch.
  if (mxfp4::serves(*x, *out) && format.scale_rule != MXQ_STOCHASTIC) return mxfp4::cast(*context, *x, *out, *rounding);
  const Cast cast = {Runs(*x, format), Packed(*out), *rounding, scale_rule(format), element(format.element)};
  const bool is_tiled = tiled::serves_cast(*context, *x, *out, *rounding);
  if (format.scale_type == MXQ_SCALE_E4M3) {
    if (const int32_t status = find_tensor_scale(*context, cast, is_tiled)) return status;
  }
  return is_tiled ? tiled::cast(*context, *x, *out, *rounding) : launch(*context, cast.x.total, cast_kernel, cast);
}
