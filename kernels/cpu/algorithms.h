// Every algorithm, over the primitives of the isa_*.cpp that includes this.
#pragma once

#include "cast.h"
#include "dequantize.h"
#include "fake_quantize.h"
#include "linear.h"
#include "program.h"
#include "round_block.h"
#include "rowwise.h"
#include "sampling.h"

constexpr Kernels kKernels = {cast,    dequantize,    fake_quantize, linear_as_team, grouped_linear,
                              run_ops, choose_tokens, encode_rows,   decode_rows,    round_block};
