#pragma once

#include <cuda_runtime_api.h>

#include "common/ring_config.h"
#include "params.h"

namespace nvfp4 {

// The GEMV on the TMA ring, for compute capability 9.0 and later. Needs K a multiple of 64, and
// the pointers and strides of codes to be multiples of 16 bytes, and those of scales of 4.
void gemv_ring(const ProductParams& params, const RingConfig& config, cudaStream_t stream);

}  // namespace nvfp4
