// The cast to float8 under row scales, which also finds the scales. A thread block takes a row. If the row fits the
// threads' registers, it is read once.
#include "encoder.cuh"
#include "tiles.cuh"

namespace mxq::row_scaled {
namespace {

// A thread holds this many chunks of 8 values.
constexpr int kHeld = 8, kBatch = kHeld * kThreads;

// Rows that share a scale take three launches, and the scales hold the rows' maxima after the first.
enum Pass { kWhole, kMaxima, kCodes };

struct RowCast {
  const uint4* x;
  uint2* data;
  float* scales;
  int64_t rows;
  int32_t chunks, dtype;  // of a row
  bool power_of_two;
  ScaleRule rule;
  Encoder encoder;

  // The scale of a row whose largest magnitude has the bits `own`, where it must reach up to `amax`.
  MXQ_DEVICE float scale_for(int32_t amax, int32_t own) const {
    const float scale = power_of_two ? decode_e8m0(e8m0_scale(amax, 0, rule).byte) : as_float(amax) / encoder.largest;
    return own >= kInfBits ? as_float(kNanBits) : amax > 0 ? fmaxf(scale, 0x1p-126f) : 1.f;
  }
};

// Correctly rounded division by one number, in a third of the instructions. One correction by the exact remainder is
// enough when the reciprocal is correctly rounded (Markstein). The divisor is first scaled to [1, 2), so that the
// remainder underflows only where the quotient is far below the smallest code.
struct Divisor {
  float power, mantissa, reciprocal;

  MXQ_DEVICE explicit Divisor(float value)
      : power(as_float((254 << 23) - (as_int(value) & kInfBits))), mantissa(value * power), reciprocal(1 / mantissa) {}

  MXQ_DEVICE float divide(float x) const {
    const float scaled = x * power, quotient = scaled * reciprocal;
    return fmaf(fmaf(-quotient, mantissa, scaled), reciprocal, quotient);
  }
};

MXQ_DEVICE uint2 encode_chunk(const RowCast& cast, const uint4& chunk, const Divisor& scale, uint32_t finite) {
  const Pair pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  float values[8];
  widen_pairs(pairs, cast.dtype, values);
  uint32_t words[2];
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    uint32_t positions[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) positions[i] = cast.encoder.position(scale.divide(fabsf(values[4 * word + i])));
    const uint32_t signs = negative_bytes(pairs[2 * word], pairs[2 * word + 1]);
    words[word] = ((gather(positions, 0) & 0x7F7F7F7F) | (signs & 0x80808080)) & finite;
  }
  return {words[0], words[1]};
}

__global__ void __launch_bounds__(kThreads) row_cast_kernel(const RowCast cast, const Pass pass) {
  const int64_t row_start = int64_t(blockIdx.x) * cast.chunks + threadIdx.x;
  const int32_t left = cast.chunks - int32_t(threadIdx.x), last_batch = (cast.chunks - 1) / kBatch * kBatch;
  uint4 held[kHeld];
  const auto hold = [&](int32_t batch) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] = batch + i * kThreads < left ? load<uint4>(cast.x + row_start + batch + i * kThreads) : uint4{};
    }
  };

  float scale;
  if (pass == kCodes) {
    hold(last_batch);
    scale = load<float>(cast.scales + blockIdx.x);
  } else {
    int32_t amax = 0;
    for (int32_t batch = 0; batch <= last_batch; batch += kBatch) {
      hold(batch);
      Pair pairs[4 * kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        pairs[4 * i] = held[i].x, pairs[4 * i + 1] = held[i].y, pairs[4 * i + 2] = held[i].z,
                  pairs[4 * i + 3] = held[i].w;
      }
      amax = greater(amax, amax_of<4 * kHeld>(pairs, cast.dtype));
    }
    amax = block_max(amax);
    scale = pass == kMaxima ? as_float(amax) : cast.scale_for(amax, amax);
    if (threadIdx.x == 0) store(cast.scales + blockIdx.x, scale);
    if (pass == kMaxima) return;
  }

  const Divisor divisor(scale);
  const uint32_t finite = scale == scale ? ~0u : 0;
  for (int32_t batch = last_batch; batch >= 0; batch -= kBatch) {
    if (batch != last_batch) hold(batch);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (batch + i * kThreads >= left) break;
      store(cast.data + row_start + batch + i * kThreads, encode_chunk(cast, held[i], divisor, finite));
    }
  }
}

// One thread block turns the rows' maxima into the scale that they share.
__global__ void __launch_bounds__(kThreads) shared_scale_kernel(const RowCast cast) {
  int32_t amax = 0;
  for (int64_t row = threadIdx.x; row < cast.rows; row += kThreads) {
    if (const int32_t own = as_int(cast.scales[row]); own < kInfBits) amax = greater(amax, own);
  }
  amax = block_max(amax);
  for (int64_t row = threadIdx.x; row < cast.rows; row += kThreads) {
    cast.scales[row] = cast.scale_for(amax, as_int(cast.scales[row]));
  }
}

}  // namespace
}  // namespace mxq::row_scaled

int32_t mxq_cast_rows(const mxq_context* context, const mxq_dense* x, const mxq_packed* out, int32_t share_scale) {
  using namespace mxq;
  using namespace mxq::row_scaled;
  if (!context || !valid(x) || !valid(out) || out->format->scale_type != MXQ_SCALE_ROW) return MXQ_INVALID_ARGUMENT;
  const mxq_format& format = *out->format;
  const bool is_float8 = format.element == kE4M3 || format.element == kE5M2;
  const bool fits = x->outer > 0 && x->outer <= INT32_MAX && x->length > 0 && x->length <= INT32_MAX;
  if (!context->all_kernels || !is_float8 || !fits || !in_pieces(*x, *out)) return MXQ_NOT_FUSED;
  const RowCast cast = {static_cast<const uint4*>(x->data),
                        reinterpret_cast<uint2*>(out->data),
                        static_cast<float*>(out->scales),
                        x->outer,
                        int32_t(x->length / 8),
                        x->dtype,
                        format.scale_rule == MXQ_RCEIL,
                        scale_rule(format),
                        Encoder(element(format.element), 0)};
  const auto run = [&](Pass pass) { return launch(*context, cast.rows * kThreads, row_cast_kernel, cast, pass); };
  if (!share_scale || cast.rows == 1) return run(kWhole);
  if (const int32_t status = run(kMaxima)) return status;
  if (const int32_t status = launch(*context, kThreads, shared_scale_kernel, cast)) return status;
  return run(kCodes);
}
