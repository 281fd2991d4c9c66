/* The C interface. The CPU and CUDA libraries both export it; pointers to data refer to the library's own device.
 * Entry points return 0 or a status for mxq_error(), and never abort. mxquant/backends/abi.py mirrors this file. */
#pragma once

#include <stdint.h>

#define MXQ_API __attribute__((visibility("default")))
#define MXQ_ABI_VERSION 2

#ifdef __cplusplus
extern "C" {
#endif

/* Negative statuses are the CUDA runtime's errors, negated. */
enum mxq_status {
  MXQ_OK,
  MXQ_INVALID_ARGUMENT,
  MXQ_OUT_OF_MEMORY,
  MXQ_THREADS_FAILED,
  MXQ_NOT_FUSED,
  MXQ_NEEDS_WORKSPACE
};
enum mxq_dtype { MXQ_FLOAT32, MXQ_BFLOAT16, MXQ_FLOAT16 };
enum mxq_scale_type { MXQ_SCALE_E8M0, MXQ_SCALE_E4M3, MXQ_SCALE_ROW, MXQ_SCALE_FLOAT16, MXQ_SCALE_FLOAT32 };
enum mxq_rounding_mode { MXQ_ROUND_EVEN, MXQ_ROUND_AWAY, MXQ_ROUND_ZERO, MXQ_ROUND_STOCHASTIC, MXQ_ROUND_UP };
enum mxq_scale_rule { MXQ_FLOOR, MXQ_EVEN, MXQ_CEIL, MXQ_RCEIL, MXQ_NEAREST, MXQ_STOCHASTIC, MXQ_SEARCH };
enum mxq_activation { MXQ_IDENTITY, MXQ_SILU, MXQ_GELU_TANH, MXQ_SIGMOID, MXQ_TANH };
enum mxq_row_format { MXQ_ROW_INT8_CPU, MXQ_ROW_INT8_CUDA, MXQ_ROW_FP8_FORWARD, MXQ_ROW_FP8_BACKWARD };

/* The signature of libtorch's torch_parallel_for. */
typedef void (*mxq_task)(int64_t begin, int64_t end, void* state);
typedef int32_t (*mxq_parallel_for)(int64_t begin, int64_t end, int64_t grain, mxq_task task, void* state);

/* Where a call runs. */
typedef struct {
  mxq_parallel_for parallel_for; /* CPU; null runs on the calling thread */
  void* stream;                  /* CUDA */
  int32_t target;                /* CPU: an index for mxq_isa_name(). CUDA: the device. */
  int32_t all_kernels;           /* CUDA: 0 leaves out the tiled casts, the tensor-core product and stacks */
} mxq_context;

/* mxquant.formats.Format. */
typedef struct {
  int32_t element; /* a row of common/elements.h */
  int32_t block_size;
  int32_t scale_type;
  int32_t scale_rule;
  int32_t hadamard;
  int32_t reciprocal;
  int32_t fbgemm;
  int32_t interleaved;
  int32_t rowwise;   /* each row has a tensor scale of its own; such rows are read, but never cast */
  float fixed_scale; /* a calibrated tensor scale, or 0 to take it from the values */
  int32_t q5_0;      /* CPU only: a cast keeps e2m3 within 15 eighths, under a tensor scale that is a power of two */
} mxq_format;

/* mxquant.CustomFormat, laid over the [length, inner] matrices of an mxq_dense. */
typedef struct {
  int64_t block_height, block_width;
  int32_t transposed; /* the format's axis is `length`, not `inner`; this orders the noise and the search's sums */
  int32_t ebits, mbits, bias, max_code, twos_complement;
  int32_t scale_type; /* any but MXQ_SCALE_ROW */
  int32_t scale_rule;
  int32_t rounding;
} mxq_custom_format;

/* A contiguous array [outer, length, inner], aligned to its dtype, whose blocks run along `length`.
 * It stands for outer * inner rows, in that order. */
typedef struct {
  void* data;
  int64_t outer, length, inner;
  int32_t dtype;
} mxq_dense;

/* Contiguous rows of whole blocks, at any alignment. Their number and length come from the call's dense operands. */
typedef struct {
  const mxq_format* format;
  uint8_t* data;
  void* scales;        /* a byte a block; with MXQ_SCALE_ROW a float a row; unused if interleaved */
  float* tensor_scale; /* with MXQ_SCALE_E4M3: one, or if the format is rowwise, one a row */
} mxq_packed;

typedef struct {
  const int64_t* seed; /* for `stochastic` and MXQ_STOCHASTIC */
  const float* signs;  /* null, or block_size factors that are applied before the rotation */
  int64_t first_index; /* of the first element, for the noise; a multiple of the block size */
  int32_t stochastic;
} mxq_rounding;

/* Contiguous values of one mxq_dtype. `data` is null where there are none. */
typedef struct {
  const void* data;
  int32_t dtype;
} mxq_values;

/* A linear layer, or a stack of them that lie one after another. */
typedef struct {
  mxq_packed weight; /* [outputs, inputs]; its format is null if the weight is `dense` instead */
  mxq_values dense, bias;
  const mxq_format* activations; /* null, or what the input is rounded to */
  int64_t inputs, outputs;
} mxq_matrix;

/* How the CUDA tensor-core product divides its work; see cuda/product_stages.cuh. Tests and benchmarks set it. */
typedef struct {
  int32_t outputs; /* of a thread block, a multiple of 16; 0 leaves the whole tiling to the library */
  int32_t slice_bits, stages, splits;
} mxq_tiling;

/* out[rows, outputs] = x[rows, inputs] * matrix^T + bias, all in `dtype`. With a stack, group i of x's rows meets
 * matrix i. */
typedef struct {
  mxq_matrix matrix;
  const void* x;
  void* out;
  int64_t rows, groups;
  const int32_t* ends; /* where each group ends, or null if they are of one size; later rows are not written */
  void* workspace;     /* aligned to 16 bytes */
  int64_t workspace_bytes;
  int32_t dtype;
  mxq_tiling tiling;
} mxq_product;

typedef struct {
  int64_t begin, end;
} mxq_range;

/* A mixture of gated MLPs. The router has an output for each expert, and the other matrices are stacks. */
typedef struct {
  mxq_matrix router, gate_up, down;
  int32_t top_k;       /* 0 if the layer has no experts */
  int32_t renormalize; /* the softmax is over the chosen experts, not over all */
  int32_t clamped;     /* gate and up alternate and are clamped to `limit`; otherwise the gates come first */
  float alpha, limit;
  int32_t activation; /* an mxq_activation, unless `clamped` */
  mxq_values scales;  /* null, or a factor for each expert's output */
} mxq_experts;

/* How a KV cache stores a row, which is one token's key or value in one head: in an mxq_dtype, or in one of these.
 * They hold codes, zero-padded to a multiple of 16 values, and then scales. */
enum mxq_cache_format {
  MXQ_CACHE_INT16 = 3, /* a float for the row */
  MXQ_CACHE_MXINT8,    /* an e8m0 byte for each 32 values */
  MXQ_CACHE_MXFP8,     /* the same */
  MXQ_CACHE_NVFP4      /* an e4m3 byte for each 16 values, then a float for the row */
};

/* One layer's keys and values, each [sequences, key_heads, capacity] rows. Row 0 is the token at position `first`. */
typedef struct {
  void *keys, *values;
  int64_t first, capacity;
  int32_t format;
} mxq_cache;

typedef struct {
  int64_t heads, key_heads, head_size;
  int64_t window;   /* the keys that a token sees, its own included; 0 for all */
  mxq_values sinks; /* a score for each head, which joins its softmax */
  float scale;      /* of each product of a query and a key */
} mxq_attention;

/* Contiguous float32 [sequences, tokens, width] in one of a step's buffers. The width is 0 if there is no operand. */
typedef struct {
  int32_t buffer, width;
} mxq_operand;

/* One op of a program. cpu/program.h lists the names, and each op's function says what the other fields mean to it. */
typedef struct {
  char name[16]; /* padded with zeros */
  mxq_operand inputs[5], outputs[4];
  int64_t sizes[4];
  float factors[4];
  mxq_values values[2];
  const mxq_matrix* matrices;
  int32_t matrix_count;
  int32_t state; /* an index into the step's caches or states */
} mxq_op;

/* New tokens for a program. */
typedef struct {
  float* const* buffers;
  int64_t sequences, tokens;
  int64_t position;    /* of the first new token */
  const int64_t* ids;  /* [sequences, tokens], if the program embeds them */
  const uint8_t* mask; /* null, or [sequences, mask_pitch] by position, with 0 for padding */
  int64_t mask_pitch;
  const int32_t* last_seen; /* null, or [sequences, tokens]: the last new token that each one attends to */
  const mxq_cache* caches;  /* the new tokens are appended */
  float* const* states;     /* of recurrent ops, each [sequences, ...]; they are updated in place */
} mxq_step;

/* Each setting applies to the distribution that the ones before it leave. */
typedef struct {
  float temperature;
  int64_t top_k; /* 0 for all */
  double top_p;
  float min_p;
} mxq_sampling;

/* One block of GPTQ. `round_block` in mxquant/accuracy/gptq/blocks.py describes the arrays. */
typedef struct {
  const float *target, *feedback, *costs, *scales;
  float *values, *choices;
  int64_t outputs;
  int32_t size, candidates;
  mxq_format format; /* gives the element type and its range */
} mxq_block_rounding;

MXQ_API int32_t mxq_abi_version(void);

/* The digest of the sources that the library was built from; see CMakeLists.txt. */
MXQ_API const char* mxq_sources(void);

MXQ_API const char* mxq_error(int32_t status);

/* Writes the data, block scales and tensor scale. Row scales are read. */
MXQ_API int32_t mxq_cast(const mxq_context* context, const mxq_dense* x, const mxq_packed* out,
                         const mxq_rounding* rounding);

/* CUDA only: mxq_cast to the nearest codes of a row-scaled format, which also writes the scales: each row's own, or
 * with `share_scale` the same for all. Returns MXQ_NOT_FUSED if the caller must find the scales and call mxq_cast. */
MXQ_API int32_t mxq_cast_rows(const mxq_context* context, const mxq_dense* x, const mxq_packed* out,
                              int32_t share_scale);

MXQ_API int32_t mxq_dequantize(const mxq_context* context, const mxq_packed* packed, const mxq_dense* out);

/* out[rows, outputs] = x[rows, inputs] * weight[outputs, inputs]^T + bias. x, bias and out share a dtype; bias and
 * activations may be null. Returns MXQ_NOT_FUSED if the library leaves this case to the caller. */
MXQ_API int32_t mxq_linear(const mxq_context* context, const mxq_packed* weight, const mxq_format* activations,
                           const void* x, const void* bias, void* out, int64_t rows, int64_t inputs, int64_t outputs,
                           int32_t dtype);

/* CPU only: writes x's values in a custom format to `out`, another array like x. Stochastic rules need `seed`. */
MXQ_API int32_t mxq_fake_quantize(const mxq_context* context, const mxq_dense* x, void* out,
                                  const mxq_custom_format* format, const int64_t* seed);

/* CPU only. */
MXQ_API int32_t mxq_round_block(const mxq_context* context, const mxq_block_rounding* job);

/* CPU only: mxq_linear for a layer that was described once. */
MXQ_API int32_t mxq_layer_linear(const mxq_context* context, const mxq_matrix* matrix, const void* x, const void* bias,
                                 void* out, int64_t rows, int32_t dtype);

/* CPU only: multiplies rows ranges[i] of x by matrix i of a stack. Other rows of `out` are not written. */
MXQ_API int32_t mxq_grouped_linear(const mxq_context* context, const mxq_matrix* stack, const void* x, void* out,
                                   const mxq_range* ranges, int64_t groups, int32_t dtype);

/* CPU only: runs ops in order. The caller vouches that the sizes of each op's operands agree. */
MXQ_API int32_t mxq_run_ops(const mxq_context* context, const mxq_op* ops, int64_t count, const mxq_step* step);

/* CPU only: a token for each row of float32 logits. It is drawn with the row's number in [0, 1), or is the likeliest if
 * `uniforms` is null. It is -1 if the row has a NaN, or is to be sampled and has no finite maximum. */
MXQ_API int32_t mxq_choose_tokens(const mxq_context* context, const mxq_dense* logits, const mxq_sampling* settings,
                                  const double* uniforms, int64_t* tokens);

/* CUDA only: mxq_linear on tensor cores, and for stacks. If the workspace is too small, it launches nothing, sets
 * workspace_bytes and returns MXQ_NEEDS_WORKSPACE. */
MXQ_API int32_t mxq_multiply(const mxq_context* context, mxq_product* call);

/* CUDA only: 0 if the driver and the context's device can run this library's kernels. Launches nothing. */
MXQ_API int32_t mxq_probe(const mxq_context* context);

/* FBGEMM's row-wise formats (common/rowwise.h), for dense arrays with inner == 1. `data` may have any alignment. */
MXQ_API int32_t mxq_encode_rows(const mxq_context* context, const mxq_dense* x, uint8_t* data, int32_t format);
MXQ_API int32_t mxq_decode_rows(const mxq_context* context, const mxq_dense* out, const uint8_t* data, int32_t format);

/* CPU only: the instruction sets that this machine can run, fastest first; null past the last. */
MXQ_API const char* mxq_isa_name(int32_t index);

/* CPU only: the fastest instruction set that this machine can run, if the build left it out; otherwise null. */
MXQ_API const char* mxq_missing_isa(void);

/* CPU only: asks Linux for huge pages under the range. If `is_written`, it copies the contents to them now, which keeps
 * their addresses. This is only a hint, and cannot fail. */
MXQ_API void mxq_use_huge_pages(void* data, int64_t bytes, int32_t is_written);

/* CPU only: writes ebits, mbits, bias, max_code, has_inf and twos_complement of an element type. */
MXQ_API int32_t mxq_element(int32_t index, int32_t* fields);

#ifdef __cplusplus
}
#endif
