// The C entry points: check the arguments, choose the instruction set, call.
#include "checks.h"
#include "isa.h"

namespace mxq {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;  // null if the build left the set out
  bool runs_here;
};

#if defined(__x86_64__)
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
         __builtin_cpu_supports("avx512vnni");
}
#endif

// Fastest first. CMakeLists.txt defines the macros.
const Isa kIsas[] = {
#if defined(__x86_64__)
    {"avx512", MXQ_HAS_AVX512 ? &kAvx512 : nullptr, has_avx512()},
    {"avx2", MXQ_HAS_AVX2 ? &kAvx2 : nullptr, has_avx2()},
#elif defined(__aarch64__)
    {"neon", MXQ_HAS_NEON ? &kNeon : nullptr, true},
#endif
    {"portable", MXQ_HAS_PORTABLE ? &kPortable : nullptr, true},
};

// Counts only the sets that were built and that this machine can run.
const Isa* find_isa(int32_t index) {
  for (const Isa& isa : kIsas) {
    if (isa.kernels && isa.runs_here && index-- == 0) return &isa;
  }
  return nullptr;
}

const Kernels* kernels_for(const mxq_context* context) {
  const Isa* isa = context ? find_isa(context->target) : nullptr;
  return isa ? isa->kernels : nullptr;
}

}  // namespace
}  // namespace mxq

using namespace mxq;

int32_t mxq_abi_version(void) { return MXQ_ABI_VERSION; }

const char* mxq_sources(void) { return MXQ_SOURCES; }

const char* mxq_error(int32_t status) { return status_message(status); }

const char* mxq_isa_name(int32_t index) { return find_isa(index) ? find_isa(index)->name : nullptr; }

const char* mxq_missing_isa(void) {
  const Isa* fastest = kIsas;
  while (!fastest->runs_here) ++fastest;
  return fastest->kernels ? nullptr : fastest->name;
}

int32_t mxq_element(int32_t index, int32_t* fields) {
  if (index < 0 || index >= kElementCount || !fields) return MXQ_INVALID_ARGUMENT;
  const Element e = element(index);
  const int32_t row[] = {e.ebits, e.mbits, e.bias, e.max_code, e.has_inf, e.twos_complement};
  memcpy(fields, row, sizeof row);
  return MXQ_OK;
}

int32_t mxq_cast(const mxq_context* context, const mxq_dense* x, const mxq_packed* out, const mxq_rounding* rounding) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !valid(x) || !valid(out) || !valid(rounding, *out->format)) return MXQ_INVALID_ARGUMENT;
  return kernels->cast(*context, *x, *out, *rounding);
}

int32_t mxq_dequantize(const mxq_context* context, const mxq_packed* packed, const mxq_dense* out) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !valid(packed) || !valid(out)) return MXQ_INVALID_ARGUMENT;
  return kernels->dequantize(*context, *packed, *out);
}

int32_t mxq_fake_quantize(const mxq_context* context, const mxq_dense* x, void* out, const mxq_custom_format* format,
                          const int64_t* seed) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !valid(x) || !valid(format, seed)) return MXQ_INVALID_ARGUMENT;
  return kernels->fake_quantize(*context, *x, out, *format, seed);
}

int32_t mxq_linear(const mxq_context* context, const mxq_packed* weight, const mxq_format* activations, const void* x,
                   const void* bias, void* out, int64_t rows, int64_t inputs, int64_t outputs, int32_t dtype) {
  if (!weight) return MXQ_INVALID_ARGUMENT;
  const mxq_matrix matrix = {*weight, {}, {}, activations, inputs, outputs};
  return mxq_layer_linear(context, &matrix, x, bias, out, rows, dtype);
}

int32_t mxq_layer_linear(const mxq_context* context, const mxq_matrix* matrix, const void* x, const void* bias,
                         void* out, int64_t rows, int32_t dtype) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !matrix || !is_valid(*matrix) || rows < 0 || !valid_dtype(dtype)) return MXQ_INVALID_ARGUMENT;
  Linear call = {*matrix, x, out, rows, dtype};
  call.bias = {bias, dtype};
  return kernels->linear(*context, call);
}

int32_t mxq_grouped_linear(const mxq_context* context, const mxq_matrix* stack, const void* x, void* out,
                           const mxq_range* ranges, int64_t groups, int32_t dtype) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !stack || !is_valid(*stack) || groups < 0 || (groups && !ranges) || !valid_dtype(dtype))
    return MXQ_INVALID_ARGUMENT;
  for (int64_t i = 0; i < groups; ++i) {
    if (ranges[i].begin < (i ? ranges[i - 1].end : 0) || ranges[i].end < ranges[i].begin) return MXQ_INVALID_ARGUMENT;
  }
  return kernels->grouped_linear(*context, {*stack, x, out, 0, dtype}, ranges, groups);
}

int32_t mxq_run_ops(const mxq_context* context, const mxq_op* ops, int64_t count, const mxq_step* step) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !ops || !step || !is_valid(*step)) return MXQ_INVALID_ARGUMENT;
  for (int64_t i = 0; i < count; ++i) {
    if (!is_valid(ops[i], *step)) return MXQ_INVALID_ARGUMENT;
  }
  return kernels->run_ops(*context, ops, count, *step);
}

int32_t mxq_choose_tokens(const mxq_context* context, const mxq_dense* logits, const mxq_sampling* settings,
                          const double* uniforms, int64_t* tokens) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !valid(logits) || logits->dtype != MXQ_FLOAT32 || logits->inner != 1 || !logits->length ||
      !settings || !tokens)
    return MXQ_INVALID_ARGUMENT;
  return kernels->choose_tokens(*context, *logits, *settings, uniforms, tokens);
}

int32_t mxq_encode_rows(const mxq_context* context, const mxq_dense* x, uint8_t* data, int32_t format) {
  const Kernels* kernels = kernels_for(context);
  return kernels && valid_rows(x, format) ? kernels->encode_rows(*context, *x, data, format) : MXQ_INVALID_ARGUMENT;
}

int32_t mxq_decode_rows(const mxq_context* context, const mxq_dense* out, const uint8_t* data, int32_t format) {
  const Kernels* kernels = kernels_for(context);
  return kernels && valid_rows(out, format) ? kernels->decode_rows(*context, *out, data, format) : MXQ_INVALID_ARGUMENT;
}

int32_t mxq_round_block(const mxq_context* context, const mxq_block_rounding* job) {
  const Kernels* kernels = kernels_for(context);
  if (!kernels || !job || job->size < 1 || job->size > 256 || job->candidates < 1 || job->outputs < 0 ||
      !valid(&job->format))
    return MXQ_INVALID_ARGUMENT;
  return kernels->round_block(*context, *job);
}
