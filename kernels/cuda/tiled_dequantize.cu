// One template for the fast dequantize. benchmarks/sass.py counts the instructions.
#include "../common/scales.h"
#include "decoder.cuh"
#include "dense.cuh"
#include "tiled.cuh"

namespace mxq::tiled {
namespace {

struct Dequantize {
  const uint8_t *data, *scales;
  const float* tensor_scale;
  uint4* out;
  Shape shape;
  int32_t bits, dtype;
  int32_t block_bits;  // a block has 2^block_bits pieces
  float safe_scale;    // under scales up to this one, no value can overflow
  bool reciprocal, rowwise;
  Decoder decoder;  // to bfloat16
};

// The scales of a piece's two halves.
template <Kind kKind>
MXQ_DEVICE void load_scales(const Dequantize& call, int64_t piece, float (&scales)[2]) {
  const auto row = [&] { return uint32_t(piece) / call.shape.row_pieces; };
  if (kKind == kTwoLevel) {
    const int32_t bytes = load<uint16_t>(call.scales + 2 * piece);
    const float tensor_scale = load<float>(call.tensor_scale + (call.rowwise ? row() : 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) scales[i] = decode_e4m3(bytes >> 8 * i, tensor_scale, call.reciprocal);
  } else if (kKind == kRowScaled) {
    scales[0] = scales[1] = load<float>(reinterpret_cast<const float*>(call.scales) + row());
  } else {
    scales[0] = scales[1] = decode_e8m0<int32_t>(load<uint8_t>(call.scales + (piece >> call.block_bits)));
  }
}

// The loads of codes and scales are issued together, so that a thread waits for memory once.
template <Kind kKind, int kBits>
MXQ_DEVICE void load_piece(const Dequantize& call, int64_t piece, Pair (&tiny)[kPiece / 2], float (&scales)[2]) {
  const uint8_t* const from = call.data + piece * (kPiece / 8 * kBits);
  const PieceCodes<kBits> loaded = PieceCodes<kBits>::at(from);
  load_scales<kKind>(call, piece, scales);
  const PieceCodes<kBits> codes = loaded.in_order(from);
#pragma unroll
  for (int i = 0; i < kPiece / 2; ++i) tiny[i] = call.decoder.tiny(codes, i);
}

// Turns a piece's elements into its values. Saturating takes up to half of the instructions, and few scales need it.
template <Kind kKind, bool kSaturate>
MXQ_DEVICE void scale_piece(float (&values)[kPiece], const float (&scales)[2], float limit) {
  const float first_limit = kKind == kRotated ? dtype_limit(MXQ_FLOAT32) : limit;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    // No finite element is above the limit, so only an infinite one lifts it.
    const float scaled = values[i] * scales[i / 16];
    values[i] = kSaturate ? clamp(scaled, fmaxf(fabsf(values[i]), first_limit)) : scaled;
  }
  if (kKind != kRotated) return;
  constexpr Rotation kRotation = rotation(kPiece);
  start_rotation(values, kRotation);
  const float after = kRotation.after + values[0] * 0.f;  // NaN if any value was not finite
#pragma unroll
  for (float& value : values) value = kSaturate ? clamp(value * after, limit) : value * after;
}

template <Kind kKind, class Pieces>
__global__ void __launch_bounds__(kThreads) tiled_dequantize_kernel(const Dequantize call) {
  __shared__ Tile tiles[kWarps];
  if (Pieces::is_outside(call.shape)) return;
  const Pieces span(call.shape);
  const int64_t piece = span.piece;
  Pair pairs[kPiece / 2];
  float scales[2], values[kPiece];
  if (call.bits == 4) {
    load_piece<kKind, 4>(call, piece, pairs, scales);
  } else if (call.bits == 6) {
    load_piece<kKind, 6>(call, piece, pairs, scales);
  } else {
    load_piece<kKind, 8>(call, piece, pairs, scales);
  }
  const Pair unit = bf16_power(call.decoder.shrink), offset = bf16::multiply(call.decoder.offset, unit);
#pragma unroll
  for (Pair& pair : pairs) pair = bf16::fma(pair, unit, offset);
  widen_pairs(pairs, MXQ_BFLOAT16, values);
  if (fabsf(scales[0]) <= call.safe_scale && fabsf(scales[1]) <= call.safe_scale) {
    scale_piece<kKind, false>(values, scales, 0);
  } else {
    scale_piece<kKind, true>(values, scales, dtype_limit(call.dtype));
  }
  narrow_pairs(values, call.dtype, pairs);
  span.write(call.out, tiles, pairs);
}

template <class Pieces>
int32_t launch_dequantize(const mxq_context& context, const mxq_dense& out, Kind kind, const Dequantize& call) {
  constexpr void (*kKernels[])(Dequantize) = {
      tiled_dequantize_kernel<kPlain, Pieces>, tiled_dequantize_kernel<kRotated, Pieces>,
      tiled_dequantize_kernel<kTwoLevel, Pieces>, tiled_dequantize_kernel<kRowScaled, Pieces>};
  return launch_blocks(context, Pieces::grid(out), {}, kKernels[kind], call);
}

}  // namespace

int32_t dequantize(const mxq_context& context, const mxq_packed& packed, const mxq_dense& out) {
  const mxq_format& format = *packed.format;
  const Element e = element(format.element);
  // int8's code -128 is beyond the element's maximum, and a rotation can enlarge a value by the square root of 32.
  const float largest = as_float(e.max_bits()) * (format.hadamard ? 8 : 2);
  const Dequantize call = {packed.data,
                           static_cast<const uint8_t*>(packed.scales),
                           packed.tensor_scale,
                           static_cast<uint4*>(out.data),
                           Shape(out),
                           e.bits(),
                           out.dtype,
                           block_bits(format),
                           dtype_limit(out.dtype) / largest,
                           format.reciprocal != 0,
                           format.rowwise != 0,
                           Decoder(e, MXQ_BFLOAT16)};
  return (out.inner == 1 ? launch_dequantize<RowSpan> : launch_dequantize<ColumnSpan>)(context, out, kind_of(format),
                                                                                       call);
}

}  // namespace mxq::tiled
