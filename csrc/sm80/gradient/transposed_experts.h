#pragma once

#include <cuda_runtime_api.h>

#include "params.h"

namespace nvfp4 {

// out[tokens, n] = x[tokens, k] x weight[k, n] for each expert: the gradient of a layer's input.
// So `k` counts the weight's rows, and may be any number; x has zeros up to a multiple of 8.
// The only term is `row_scales`, which are those rows'. `out` is compact, and of the type of x.
void transposed_experts(const ExpertParams& params, cudaStream_t stream);

}  // namespace nvfp4
