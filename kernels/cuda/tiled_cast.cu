// One template for the fast casts. The dtype and the element are run-time values, except that e2m1 has kernels of its
// own where arithmetic is the limit. benchmarks/sass.py counts the instructions.
#include <type_traits>

#include "../common/random.h"
#include "encoder.cuh"
#include "tiled.cuh"

namespace mxq::tiled {
namespace {

struct Cast {
  const uint4* x;
  uint4* data;
  uint8_t* scales;
  const float* tensor_scale;
  Shape shape;
  int32_t dtype, bits;
  int32_t block_bits;  // a block has 2^block_bits pieces
  bool round_up;
  mxq_rounding rounding;
  ScaleRule rule;
  Element element;
  Encoder encoder;
};

// Rotates a piece, and returns its largest magnitude. One value that is not finite spoils all the sums. A finite sum
// may overflow at the end, which clipping mends.
MXQ_DEVICE int32_t rotate_piece(float (&values)[kPiece], const float* signs) {
  constexpr Rotation kRotation = rotation(kPiece);
  if (signs) {
#pragma unroll
    for (int i = 0; i < kPiece; i += 4) {
      const float4 four = load<float4>(signs + i);
      values[i] *= four.x, values[i + 1] *= four.y, values[i + 2] *= four.z, values[i + 3] *= four.w;
    }
  }
  start_rotation(values, kRotation);
  float largest = fabsf(values[0]);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) largest = fmaxf(largest, fabsf(values[i])), values[i] *= kRotation.after;
  return magnitude_bits(finish_rotation(largest, kRotation));
}

// `Encoder::position` for e2m1, of m = magnitude * multiplier, where the multiplier is a power of two. Half the code is
// the least of m, m / 2 + 1 and m / 4 + 2 (kept between 3 and 3.5), and adding kBase rounds each to the code's last
// place. This moves most of the work from the integer unit to the float unit, which has twice the throughput.
template <int kFraction>
MXQ_DEVICE uint32_t e2m1_position(float magnitude, float multiplier) {
  constexpr float kBase = 1 << (22 - kFraction);
  const float low = fmaf(magnitude, multiplier, kBase), middle = fmaf(magnitude, multiplier / 2, kBase + 1);
  const float high = fmaf(__saturatef(fmaf(magnitude, multiplier / 2, -2.f)), 0.5f, kBase + 3);
  return lesser(lesser(as_uint(low), as_uint(middle)), as_uint(high));
}

// The codes of four values, without signs, a byte each. Bit 7 of a byte means nothing.
template <Kind kKind, bool kStochastic, bool kE2m1>
MXQ_DEVICE uint32_t encode_four(const Encoder& encoder, const float* values, const BlockScale<int32_t>& scale,
                                Stream stream) {
  static_assert(kNoiseBits == 16);
  constexpr bool kExact = kStochastic && kKind == kPlain;
  uint32_t positions[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t noise = random_bits(stream.state + i / 2 * kGolden, stream.key);
    if (kExact) {
      // This cancels the hash's last step, which costs less after its halves have moved to bytes 1 and 2.
      const uint32_t hash = noise ^ noise >> 16, high = permute(hash, encoder.nudge, 0x5324);
      const float clipped = fminf(fabsf(values[i]), encoder.largest * decode_e8m0(scale.byte));
      positions[i] =
          encoder.exact_position(clipped, scale.multiplier) + (i % 2 ? high : high ^ permute(hash, 0, 0x4104));
    } else {
      constexpr int kFraction = kStochastic ? kNoiseBits : 0;
      const float magnitude = fabsf(values[i]);
      positions[i] = !kE2m1              ? encoder.position(magnitude * scale.multiplier)
                     : kKind == kRotated ? e2m1_position<kFraction>(magnitude, scale.multiplier)
                                         : e2m1_position<kFraction>(magnitude * scale.multiplier, 1);
      if (kStochastic) positions[i] += noise >> i % 2 * 16 & 0xFFFF;
    }
  }
  return gather(positions, kExact ? 3 : kStochastic ? 2 : 0);
}

// Moves four 6-bit codes from a byte each into the low three bytes: bytes 1 and 3 come to count 64 times instead of
// 256, and then the upper half 2^12 times instead of 2^16.
MXQ_DEVICE uint32_t join_sixes(uint32_t bytes) {
  const uint32_t twelves = bytes - permute(bytes, 0, 0x4341) * (256 - 64);
  return twelves - (twelves >> 16) * ((1 << 16) - (1 << 12));
}

// Four codes of a sign and a magnitude, as int8.
MXQ_DEVICE uint32_t to_twos_complement(uint32_t bytes) {
  const uint32_t negative = permute(bytes, 0, 0xBA98), negated = (0x80808080 - (bytes & 0x7F7F7F7F)) ^ 0x80808080;
  return (negated & negative) | (bytes & ~negative);
}

// Packs a piece's codes, which come a byte each, into `to`.
MXQ_DEVICE void pack_piece(const Cast& cast, uint32_t bits, uint32_t (&bytes)[kPiece / 4], uint8_t* to) {
  if (bits == 4) {
    const auto word = [&](int i) {
      return permute(bytes[i] + (bytes[i] >> 4), bytes[i + 1] + (bytes[i + 1] >> 4), 0x6420);
    };
    store(to, uint4{word(0), word(2), word(4), word(6)});
  } else if (bits == 6) {
    uint32_t words[6];
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const int first = i + i / 3;
      const uint32_t selector = i % 3 == 0 ? 0x4210 : i % 3 == 1 ? 0x5421 : 0x6542;
      words[i] = permute(join_sixes(bytes[first]), join_sixes(bytes[first + 1]), selector);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) store(to + 8 * i, uint2{words[2 * i], words[2 * i + 1]});
  } else {
    if (cast.element.twos_complement) {
#pragma unroll
      for (uint32_t& word : bytes) word = to_twos_complement(word);
    }
    store(to, uint4{bytes[0], bytes[1], bytes[2], bytes[3]});
    store(to + 16, uint4{bytes[4], bytes[5], bytes[6], bytes[7]});
  }
}

MXQ_DEVICE void store_piece(const Cast& cast, uint32_t bits, const ColumnSpan& span, Tile&,
                            uint32_t (&bytes)[kPiece / 4]) {
  if (span.live) pack_piece(cast, bits, bytes, reinterpret_cast<uint8_t*>(cast.data) + span.piece * (4 * bits));
}

// Codes of 6 and 8 bits pass through `tile`, so that neighbouring lanes store neighbouring chunks. The whole warp must
// call it.
MXQ_DEVICE void store_piece(const Cast& cast, uint32_t bits, const RowSpan& span, Tile& tile,
                            uint32_t (&bytes)[kPiece / 4]) {
  uint4* const data = cast.data + int64_t(blockIdx.x) * (kThreads / 4 * bits);
  if (bits == 4) {
    if (span.live) pack_piece(cast, 4, bytes, reinterpret_cast<uint8_t*>(data + threadIdx.x));
    return;
  }
  __syncwarp();
  pack_piece(cast, bits, bytes, reinterpret_cast<uint8_t*>(tile.slots) + lane_index() * (4 * bits));
  __syncwarp();
  const uint32_t warp_chunks = kWarp / 4 * bits, first = warp_index() * warp_chunks;
  const uint32_t end = lesser(span.count * bits / 4, first + warp_chunks), chunk = first + lane_index();
  if (chunk < end) store(data + chunk, tile.slots[lane_index()]);
  if (chunk + kWarp < end) store(data + chunk + kWarp, tile.slots[lane_index() + kWarp]);
}

template <Kind kKind, bool kStochastic, bool kE2m1, class Pieces>
__global__ void __launch_bounds__(kThreads, Pieces::kCastBlocks) tiled_cast_kernel(const Cast cast) {
  constexpr int kBlocks = kKind == kTwoLevel ? 2 : 1, kSize = kPiece / kBlocks;
  __shared__ Tile tiles[kWarps];
  if (Pieces::is_outside(cast.shape)) return;
  const Pieces span(cast.shape);
  const int64_t piece = span.piece;
  const int32_t block_bits = kKind == kPlain ? cast.block_bits : 0;
  Pair pairs[kPiece / 2];
  span.read(cast.x, tiles, pairs);

  // The values are widened as late as they can be, since they take twice the registers.
  float values[kPiece];
  if (kKind == kRotated) widen_pairs(pairs, cast.dtype, values);
  BlockScale<int32_t> scales[kBlocks];
  uint32_t finite[kBlocks], scale_bytes = 0;
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    int32_t amax = kKind == kRotated ? rotate_piece(values, kStochastic ? cast.rounding.signs : nullptr)
                                     : amax_of<kSize / 2>(pairs + i * kSize / 2, cast.dtype);
#pragma unroll
    for (int bit = 0; bit < kMostBlockBits; ++bit) {
      if (bit < block_bits) amax = greater(amax, __shfl_xor_sync(kAllLanes, amax, 1 << bit));
    }
    scales[i] = kKind == kTwoLevel ? e4m3_scale(amax, load<float>(cast.tensor_scale), cast.round_up, cast.element)
                                   : e8m0_scale(amax, 0, cast.rule);
    finite[i] = amax < kInfBits ? ~0u : 0, scale_bytes |= scales[i].byte << 8 * i;
  }

  Stream stream = {};
  if (kStochastic)
    stream = element_stream(load<int64_t>(cast.rounding.seed), cast.rounding.first_index + piece * kPiece);
  const uint32_t magnitudes = cast.element.magnitude_mask() * 0x01010101, signs = magnitudes + 0x01010101;
  uint32_t bytes[kPiece / 4];
  const auto encode = [&](int32_t dtype) {
    if (kKind != kRotated) widen_pairs(pairs, dtype, values);
#pragma unroll
    for (int i = 0; i < kPiece; i += 4) {
      const Stream four = {stream.state + i / 2 * kGolden, stream.key};
      const uint32_t codes = encode_four<kKind, kStochastic, kE2m1>(cast.encoder, values + i, scales[i / kSize], four);
      const auto tops = [&](int j) {
        return kKind == kRotated ? permute(as_uint(values[j]), as_uint(values[j + 1]), 0x7632) : pairs[j / 2];
      };
      const uint32_t negative = negative_bytes(tops(i), tops(i + 2));
      bytes[i / 4] = (codes & (magnitudes & finite[i / kSize])) | (negative & (signs & finite[i / kSize]));
    }
  };
  // With the dtype as a constant, the compiler can widen each value just before its use.
  kKind != kRotated&& cast.dtype == MXQ_FLOAT16 ? encode(MXQ_FLOAT16) : encode(MXQ_BFLOAT16);
  using ScaleBytes = std::conditional_t<kBlocks == 2, uint16_t, uint8_t>;
  if (span.live && !(threadIdx.x & ((1 << block_bits) - 1))) {
    store(cast.scales + (piece >> block_bits) * kBlocks, ScaleBytes(scale_bytes));
  }
  store_piece(cast, kE2m1 ? 4 : cast.bits, span, tiles[warp_index()], bytes);
}

// A thread reads this many chunks, and shares each block of 16 with its neighbour.
constexpr int kAmaxChunks = 8;

__global__ void __launch_bounds__(kThreads)
    tiled_amax_kernel(const uint4* x, int64_t chunks, int32_t dtype, int* amax) {
  // This pass goes backward, so that the cast finds the start of the input in the L2 cache.
  const int64_t first = int64_t(gridDim.x - 1 - blockIdx.x) * kThreads * kAmaxChunks;
  const uint32_t count = uint32_t(lesser<int64_t>(chunks - first, kThreads * kAmaxChunks));
  uint4 loaded[kAmaxChunks] = {};
#pragma unroll
  for (int i = 0; i < kAmaxChunks; ++i) {
    if (i * kThreads + threadIdx.x < count) loaded[i] = load<uint4>(x + first + threadIdx.x + i * kThreads);
  }
  int32_t largest = 0;
#pragma unroll
  for (const uint4& chunk : loaded) {
    const Pair pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    const int32_t of_block = reduce_max(amax_of<4>(pairs, dtype), 2);
    if (of_block < kInfBits) largest = greater(largest, of_block);
  }
  largest = block_max(largest);
  if (threadIdx.x == 0) atomicMax(amax, largest);
}

__global__ void __launch_bounds__(kThreads) column_amax_kernel(const uint4* x, Shape shape, int32_t dtype, int* amax) {
  __shared__ Tile tiles[kWarps];
  if (ColumnSpan::is_outside(shape)) return;
  Pair pairs[kPiece / 2];
  ColumnSpan(shape).read(x, tiles, pairs);
  const int32_t first = amax_of<kPiece / 4>(pairs, dtype), second = amax_of<kPiece / 4>(pairs + kPiece / 4, dtype);
  const int32_t largest = block_max(greater(first < kInfBits ? first : 0, second < kInfBits ? second : 0));
  if (threadIdx.x == 0) atomicMax(amax, largest);
}

template <Kind kKind, bool kE2m1, class Pieces>
auto cast_kernel_for(bool stochastic) {
  return stochastic ? tiled_cast_kernel<kKind, true, kE2m1, Pieces> : tiled_cast_kernel<kKind, false, kE2m1, Pieces>;
}

template <class Pieces>
int32_t launch_cast(const mxq_context& context, const mxq_dense& x, const mxq_format& format, const Cast& call) {
  const bool e2m1 = format.element == kE2M1, stochastic = call.rounding.stochastic;
  auto kernel = cast_kernel_for<kPlain, false, Pieces>(stochastic);
  if (kind_of(format) == kRotated) {
    kernel = e2m1 ? cast_kernel_for<kRotated, true, Pieces>(stochastic)
                  : cast_kernel_for<kRotated, false, Pieces>(stochastic);
  } else if (kind_of(format) == kTwoLevel) {
    kernel = e2m1 ? cast_kernel_for<kTwoLevel, true, Pieces>(stochastic)
                  : cast_kernel_for<kTwoLevel, false, Pieces>(stochastic);
  }
  return launch_blocks(context, Pieces::grid(x), {}, kernel, call);
}

}  // namespace

int32_t raise_amax(const mxq_context& context, const mxq_dense& x, float* amax) {
  if (x.inner > 1) {
    return launch_blocks(context, ColumnSpan::grid(x), {}, column_amax_kernel, static_cast<const uint4*>(x.data),
                         Shape(x), x.dtype, reinterpret_cast<int*>(amax));
  }
  const int64_t chunks = x.outer * x.length / 8;
  return launch(context, ceil_div(chunks, kAmaxChunks), tiled_amax_kernel, static_cast<const uint4*>(x.data), chunks,
                x.dtype, reinterpret_cast<int*>(amax));
}

int32_t cast(const mxq_context& context, const mxq_dense& x, const mxq_packed& out, const mxq_rounding& rounding) {
  const mxq_format& format = *out.format;
  const Element e = element(format.element);
  const Cast call = {static_cast<const uint4*>(x.data),
                     reinterpret_cast<uint4*>(out.data),
                     static_cast<uint8_t*>(out.scales),
                     out.tensor_scale,
                     Shape(x),
                     x.dtype,
                     e.bits(),
                     block_bits(format),
                     format.scale_rule == MXQ_CEIL,
                     rounding,
                     scale_rule(format),
                     e,
                     Encoder(e, rounding.stochastic ? kNoiseBits : 0)};
  return (x.inner == 1 ? launch_cast<RowSpan> : launch_cast<ColumnSpan>)(context, x, format, call);
}

}  // namespace mxq::tiled
