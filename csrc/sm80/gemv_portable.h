#pragma once

#include <cuda_runtime_api.h>

#include "params.h"

namespace nvfp4 {

struct PortableGemvConfig {
  int threads = 256;       // a power of two from 32 to 512
  int lanes_per_row = 32;  // a power of two up to `threads`
  int rows_per_lane = 4;   // 2, 3 or 4
  int tiles_per_cta = 1;
  bool stage_vector = false;  // dequantise it once, into shared memory: 2 rows, K up to 28,672
};

// The GEMV for every GPU from Ampere on, and any shape. Needs the pointers and strides of codes
// to be multiples of 8 bytes.
void gemv_portable(const ProductParams& params, const PortableGemvConfig& config,
                   cudaStream_t stream);

}  // namespace nvfp4
