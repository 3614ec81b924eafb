#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "params.h"

namespace nvfp4 {

constexpr int kPortableFlagBytes = 128;

struct PortableConfig {
  int tile_tokens;  // tile_shapes.cuh lists the tiles
  int tile_rows;
  int ctas;  // 0 fills the GPU
  // With a workspace, CTAs share tiles so that they finish together. For each CTA it holds
  // kPortableFlagBytes, and four bytes for each sum of a tile. It need not be cleared.
  void* workspace;
  int64_t workspace_bytes;
};

// The tensor-core product for every GPU from Ampere on, and any shape. Needs the pointer and the
// strides of the codes to be multiples of 8 bytes.
void linear_portable(const LinearParams& params, const PortableConfig& config, cudaStream_t stream);

// Up to kMaxGroups such products, with x in bfloat16, in one launch.
void grouped_portable(const std::vector<LinearParams>& groups, const PortableConfig& config,
                      cudaStream_t stream);

void experts_portable(const ExpertParams& params, const PortableConfig& config,
                      cudaStream_t stream);

// The same three with no workspace. `tile_tokens` is 8, 16, 32 or 64.
void linear_portable(const LinearParams& params, int tile_tokens, cudaStream_t stream);
void grouped_portable(const std::vector<LinearParams>& groups, int tile_tokens,
                      cudaStream_t stream);
void experts_portable(const ExpertParams& params, int tile_tokens, cudaStream_t stream);

}  // namespace nvfp4
