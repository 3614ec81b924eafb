#pragma once

#include <cuda_runtime_api.h>

#include "params.h"

namespace nvfp4 {

// All three tensors are compact, of one 16-bit type, and aligned to 16 bytes.
struct NormParams {
  const void* x;
  const void* weight;
  void* out;
  FloatType type;
  int64_t rows;
  int64_t width;  // a multiple of 8
  float epsilon;
};

// out = x / sqrt(mean(x^2) + epsilon) * weight for each row, in float32.
void rms_norm(const NormParams& params, cudaStream_t stream);

}  // namespace nvfp4
