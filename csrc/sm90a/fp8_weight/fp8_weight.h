#pragma once

#include "params.h"

namespace nvfp4 {

// A layer whose `weight.codes` are e4m3, with rows aligned to 16 bytes and no block scales. The
// only terms are `row_scales` and `bias`.
struct Fp8WeightParams : LinearParams {};

}  // namespace nvfp4
