#pragma once

#include "common/host/registry.h"
#include "params.h"

namespace nvfp4 {

// What a product in e4m3 reads, in a call's workspace and in this order.
struct Fp8Operands {
  uint8_t* tokens;  // rows of `pitch` bytes, padded with zeros
  int64_t pitch;
  float* token_scales;
  float* row_factors;  // [batches, n]: what multiplies a row before it is rounded
  float* row_scales;   // the problem's, over those
};

// For the wgmma kernel: one launch, with k in that kernel's order. x has one batch.
Fp8Operands prepare_fp8_operands(const LinearParams& p, const Call& call);

}  // namespace nvfp4
