#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "params.h"

namespace nvfp4 {

// The tensor-core product for every GPU from Ampere on, and any shape. Needs the pointer and the
// strides of the codes to be multiples of 8 bytes. `tile_tokens` is 8, 16, 32 or 64.
void linear_portable(const LinearParams& params, int tile_tokens, cudaStream_t stream);

// Up to kMaxGroups such products, with x in bfloat16, in one launch.
void grouped_portable(const std::vector<LinearParams>& groups, int tile_tokens,
                      cudaStream_t stream);

void experts_portable(const ExpertParams& params, int tile_tokens, cudaStream_t stream);

}  // namespace nvfp4
