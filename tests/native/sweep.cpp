// Calls every kernel of the library that it is linked with on ragged sizes, in allocations of exactly their size, for
// the sanitizers to watch. The Python tests check the values; this checks that all of an output, and no more, is
// written.
#include "sweep_decoder.h"
#include "sweep_rows.h"

// Only the CPU library has it.
extern "C" __attribute__((weak)) const char* mxq_isa_name(int32_t index);

namespace {

// Returns the name of the first kernel that fails on one random case, or null.
const char* try_case(const mxq_context& context) {
  mxq_format format = random_format();
  const int64_t length = pick({0, 1, 15, 16, 31, 32, 33, 64, 96, 127, 128, 255, 256, 257, 600, 4096, 4130});
  const bool columns = length < 1000 && !pick(3);
  const int64_t inner = columns ? pick({2, 7, 16, 17, length < 64 ? 530 : 3}) : 1;
  const int64_t outer = columns || length > 1000 ? 1 + pick(2) : pick({0, 1, 3, 16, 17, 67});
  const int64_t rows = outer * inner, blocks = rows * mxq::ceil_div(length, format.block_size);
  const int32_t dtype = pick(3);
  const size_t size = size_of(dtype), shift = pick(2) * size, data_shift = pick({0, 0, 1, 4});
  const bool moderate = pick(3);

  Bytes x = values(shift, rows * length, dtype, moderate), data, dense;
  Bytes scales(format.scale_type == MXQ_SCALE_ROW ? 4 * rows : format.interleaved ? 0 : blocks, 0x3F);
  std::vector<float> signs(format.block_size, -1.f), tensor_scale(1);
  const std::vector<int64_t> seed = {int64_t(pick(1u << 30)) << 20};
  const mxq_rounding rounding = {seed.data(), format.hadamard && pick(2) ? signs.data() : nullptr,
                                 pick({int64_t(0), (int64_t(1) << 33) - 256}), !pick(3)};
  mxq_packed packed = {&format, nullptr, scales.data(),
                       format.scale_type == MXQ_SCALE_E4M3 ? tensor_scale.data() : nullptr};

  const auto cast = [&](uint8_t* out) {
    const mxq_dense from = {x.data() + shift, outer, length, inner, dtype};
    packed.data = out;
    return mxq_cast(&context, &from, &packed, &rounding);
  };
  if (!fills(data, data_shift, blocks * mxq::block_stride(format), cast)) return "cast";
  packed.data = data.data() + data_shift;
  std::vector<float> row_tensor_scales(rows, tensor_scale[0]);
  if (format.scale_type == MXQ_SCALE_E4M3 && pick(2))
    format.rowwise = 1, packed.tensor_scale = row_tensor_scales.data();

  const auto dequantize = [&](uint8_t* out) {
    const mxq_dense to = {out, outer, length, inner, dtype};
    return mxq_dequantize(&context, &packed, &to);
  };
  if (!fills(dense, shift, rows * length * size, dequantize)) return "dequantize";

  const int64_t batch = pick({0, 1, 1, 2, 3, 7, 9, length < 1000 ? 34 : 4});
  const Bytes input = values(shift, batch * length, dtype, moderate), bias = values(0, pick(2) * rows, dtype, true);
  const int32_t scale_type = format.scale_type == MXQ_SCALE_E4M3 ? MXQ_SCALE_E4M3 : MXQ_SCALE_E8M0;
  const mxq_format int8 = {mxq::kInt8, format.block_size, scale_type, MXQ_CEIL, format.hadamard, 0, 0, 0, 0, 0};
  const mxq_format* const activations = pick(4) ? nullptr : &int8;
  bool fused = true;
  const auto linear = [&](uint8_t* out) {
    const int32_t status = mxq_linear(&context, &packed, activations, input.data() + shift,
                                      bias.empty() ? nullptr : bias.data(), out, batch, length, rows, dtype);
    fused = status != MXQ_NOT_FUSED;
    return status;
  };
  return fills(dense, shift, batch * rows * size, linear) || !fused ? nullptr : "linear";
}

}  // namespace

int main() {
  constexpr int kCases = 1200;
  int failures = 0;
  for (int32_t target = 0; mxq_isa_name ? mxq_isa_name(target) != nullptr : target == 0; ++target) {
    const mxq_context context = {nullptr, nullptr, target};
    for (int i = 0; i < kCases; ++i) {
      const char* const kernel = try_case(context);
      if (kernel) printf("%s, case %d: an error, or bytes left unwritten\n", kernel, i), ++failures;
    }
    failures += sweep_rows(context);
    if (mxq_run_ops) failures += sweep_decoder(target);
    printf("%s: %d cases\n", mxq_isa_name ? mxq_isa_name(target) : "cuda", kCases);
  }
  return failures != 0;
}
