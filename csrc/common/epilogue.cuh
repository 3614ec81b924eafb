// Applying factors and rounding results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/ptx.cuh"
#include "params.h"

namespace nvfp4 {

__device__ inline float read_factor(const Factor& factor) {
  return factor.pointer ? __uint_as_float(load_bytes<4>(factor.pointer)) : factor.value;
}

// The 16-bit type is a run-time choice: outputs are few, and it halves the number of kernels.
__device__ inline void store_output(const OutputMatrix& out, int64_t batch, int64_t row,
                                    int64_t column, float value) {
  const int64_t index =
      batch * out.batch_stride + row * out.row_stride + column * out.column_stride;
  static_cast<uint16_t*>(out.data)[index] = out.type == FloatType::kFloat16
                                                ? __half_as_ushort(__float2half_rn(value))
                                                : __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

}  // namespace nvfp4
