// The activations of a matmul, stored to match the quads of weight_reader.h, and their products with those.
//
// IntegerActivations and FloatActivations have these members:
// - kRoundsToInt8 says whether prepare() itself rounds to a format for which is_int8() holds;
// - prepare(first, rows, floats) stores some rows, or returns false if one is out of range. Each is zero-padded to
//   staged_length(), and all together to a multiple of kStagedMultiple;
// - at(step) points to the first row's Step, and the other rows follow it;
// - Sums<vectors> holds a row's sums for that many vectors of outputs, and total(sums, v) gives the v-th;
// - decode() gives a WeightPart, of up to kMostVectors vectors, the form that the products need;
// - add_part<rows>() adds the products of that to the sums of up to kMostRows rows. These are enough to hide the
//   instructions' latency, and few enough for the registers.
#pragma once

#include "weight_reader.h"

constexpr int kStagedMultiple = 32 * kLanes;

// The format that activations are rounded to, if any, and its tensor scale.
struct ActivationFormat {
  const mxq_format* format;
  float tensor_scale;

  // Whether IntegerActivations rounds to it. Any other is rounded first, and then taken as 16-bit integers.
  bool is_int8() const { return format && format->element == kInt8 && format->block_size <= 32; }
};

// Lanes whose block maximum is too far from 1 for the fast paths, where a scale or a product could leave float32's
// range. NaN and Inf are among them.
MXQ_INLINE I32 out_of_range(I32 amax) { return ((amax < as_int(0x1p-90f)) & (amax != 0)) | (amax > as_int(0x1p90f)); }

template <class StepType>
class ActivationSteps {
 public:
  using Step = StepType;

  ActivationSteps(const Linear& call, const Blocks& b)
      : rows_(call.rows), steps_(ceil_div(b.padded(), kStep)), x_(rows_ * steps_) {}

  bool allocated() const { return x_; }
  int64_t staged_length() const { return steps_ * kStep; }
  MXQ_INLINE Step* at(int64_t step) const { return x_ + step * rows_; }

 protected:
  const int64_t rows_, steps_;

 private:
  const Scratch<Step> x_;
};
