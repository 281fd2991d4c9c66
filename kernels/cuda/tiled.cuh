// The fast cast and dequantize of every element type, beside bfloat16 and float16. They give the general kernels'
// bytes.
#pragma once

#include "spans.cuh"

namespace mxq::tiled {

// How a piece is scaled: by the e8m0 scale of the block that it lies in; as one rotated block under such a scale; as
// two blocks under e4m3 scales; or by its row's float32 scale.
enum Kind { kPlain, kRotated, kTwoLevel, kRowScaled };

inline Kind kind_of(const mxq_format& format) {
  if (format.scale_type == MXQ_SCALE_E8M0) return format.hadamard ? kRotated : kPlain;
  return format.scale_type == MXQ_SCALE_E4M3 ? kTwoLevel : kRowScaled;
}

// A block has up to 2^kMostBlockBits pieces.
constexpr int kMostBlockBits = 3;

inline int32_t block_bits(const mxq_format& format) { return __builtin_ctz(greater(format.block_size / kPiece, 1)); }

inline bool serves(const mxq_context& context, const mxq_dense& x, const mxq_packed& packed) {
  const mxq_format& f = *packed.format;
  if (!context.all_kernels || !has_whole_pieces(x, packed) || !(x.inner == 1 || ColumnSpan::serves(x, f))) return false;
  // The kernel finds a piece's row by a 32-bit division.
  if ((f.rowwise || f.scale_type == MXQ_SCALE_ROW) && Shape(x).pieces > UINT32_MAX) return false;
  if (f.scale_type == MXQ_SCALE_E8M0) return f.hadamard ? f.block_size == kPiece : f.block_size >= kPiece;
  return !f.hadamard && (f.scale_type == MXQ_SCALE_ROW || (f.block_size == kPiece / 2 && aligned(packed.scales, 2)));
}

// Beyond `serves`: the noise of a piece must come from one stream, and its codes must end on a whole chunk.
// Only the stochastic kernel takes signs, as gradients have them.
inline bool serves_cast(const mxq_context& context, const mxq_dense& x, const mxq_packed& out,
                        const mxq_rounding& rounding) {
  return serves(context, x, out) && kind_of(*out.format) != kRowScaled && out.format->scale_rule < MXQ_STOCHASTIC &&
         rounding.first_index % kPiece == 0 && (rounding.stochastic ? aligned(rounding.signs, 16) : !rounding.signs) &&
         Shape(x).pieces * kPiece * element(out.format->element).bits() % 128 == 0;
}

// Raises `amax` to the largest finite maximum of a block of 16.
int32_t raise_amax(const mxq_context& context, const mxq_dense& x, float* amax);

// Reads the tensor scale.
int32_t cast(const mxq_context& context, const mxq_dense& x, const mxq_packed& out, const mxq_rounding& rounding);

int32_t dequantize(const mxq_context& context, const mxq_packed& packed, const mxq_dense& out);

}  // namespace mxq::tiled
