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

  // `p`, on these.
  LinearParams in_place_of(LinearParams p) const {
    require(!p.token_scales.data, "FP8 tokens have scales of their own");
    p.x = {tokens, FloatType::kFloat8, pitch, 0};
    p.token_scales = {token_scales, FloatType::kFloat32, 1};
    p.row_scales = {row_scales, FloatType::kFloat32, 1, p.n};
    return p;
  }
};

// For the wgmma kernels: one launch, with k in their order. x has one batch.
Fp8Operands prepare_fp8_operands(const LinearParams& p, uint8_t* workspace, cudaStream_t stream);
int64_t fp8_operand_bytes(const LinearParams& p);

}  // namespace nvfp4
