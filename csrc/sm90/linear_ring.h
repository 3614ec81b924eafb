#pragma once

#include <cuda_runtime_api.h>

#include "common/ring_config.h"
#include "params.h"

namespace nvfp4 {

// The product for up to 16 tokens, on the TMA ring, for compute capability 9.0 and later. The
// weight has gemv_ring's requirements.
void linear_ring(const LinearParams& params, const RingConfig& config, cudaStream_t stream);

}  // namespace nvfp4
