// What both libraries know about the C interface's records: their sizes, their checks and the status messages.
#pragma once

#include "../mxquant.h"
#include "lanes.h"

// The build defines this. Libraries that tests compile by other means have none.
#ifndef MXQ_SOURCES
#define MXQ_SOURCES ""
#endif

namespace mxq {

MXQ_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

MXQ_INLINE constexpr int32_t payload_bytes(const mxq_format& format) {
  return format.block_size * element(format.element).bits() / 8;
}

// The distance between the payloads of neighbouring blocks.
MXQ_INLINE constexpr int32_t block_stride(const mxq_format& format) {
  return payload_bytes(format) + format.interleaved;
}

// The largest finite value of a dense dtype.
MXQ_INLINE float dtype_limit(int32_t dtype) {
  return dtype == MXQ_FLOAT16 ? 65504.f : as_float(dtype == MXQ_BFLOAT16 ? 0x7F7F0000 : kMaxBits);
}

MXQ_INLINE bool valid_dtype(int32_t dtype) { return dtype >= MXQ_FLOAT32 && dtype <= MXQ_FLOAT16; }

MXQ_INLINE bool valid(const mxq_format* f) {
  return f && f->element >= 0 && f->element < kElementCount && f->block_size >= 16 && f->block_size <= 256 &&
         (f->block_size & (f->block_size - 1)) == 0 && f->scale_type >= MXQ_SCALE_E8M0 &&
         f->scale_type <= MXQ_SCALE_ROW && f->scale_rule >= MXQ_FLOOR && f->scale_rule <= MXQ_SEARCH &&
         (!f->fbgemm || element(f->element).bits() == 4) && (!f->rowwise || f->scale_type == MXQ_SCALE_E4M3) &&
         (f->interleaved == 0 || (f->interleaved == 1 && f->scale_type == MXQ_SCALE_E8M0));
}

MXQ_INLINE bool valid(const mxq_dense* x) {
  return x && x->outer >= 0 && x->length >= 0 && x->inner >= 0 && valid_dtype(x->dtype);
}

MXQ_INLINE bool valid(const mxq_packed* p) {
  // Without rows, a rowwise format has no tensor scale to point to.
  return p && valid(p->format) && (p->format->scale_type != MXQ_SCALE_E4M3 || p->tensor_scale || p->format->rowwise);
}

MXQ_INLINE bool valid(const mxq_rounding* r, const mxq_format& format) {
  return r && !format.rowwise && r->first_index >= 0 && r->first_index % format.block_size == 0 &&
         (r->seed || !(r->stochastic || format.scale_rule == MXQ_STOCHASTIC));
}

MXQ_INLINE bool valid(const mxq_custom_format* f, const int64_t* seed) {
  return f && f->block_height > 0 && f->block_width > 0 && f->ebits >= 1 && f->ebits <= 7 && f->mbits >= 0 &&
         f->mbits <= 23 && f->bias >= 0 && f->bias < 64 && f->max_code >> f->mbits > 0 &&
         f->max_code >> f->mbits < 1 << f->ebits && f->scale_type >= MXQ_SCALE_E8M0 &&
         f->scale_type <= MXQ_SCALE_FLOAT32 && f->scale_type != MXQ_SCALE_ROW && f->scale_rule >= MXQ_FLOOR &&
         f->scale_rule <= MXQ_SEARCH && f->rounding >= MXQ_ROUND_EVEN && f->rounding <= MXQ_ROUND_UP &&
         (seed || (f->rounding != MXQ_ROUND_STOCHASTIC && f->scale_rule != MXQ_STOCHASTIC));
}

MXQ_INLINE const char* status_message(int32_t status) {
  switch (status) {
    case MXQ_OK:
      return "no error";
    case MXQ_INVALID_ARGUMENT:
      return "invalid argument";
    case MXQ_OUT_OF_MEMORY:
      return "out of memory";
    case MXQ_THREADS_FAILED:
      return "the thread pool failed";
    case MXQ_NOT_FUSED:
      return "no fused kernel for this case";
    case MXQ_NEEDS_WORKSPACE:
      return "the workspace is too small";
    default:
      return "unknown status";
  }
}

}  // namespace mxq
