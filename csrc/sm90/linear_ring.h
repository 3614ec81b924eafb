#pragma once

#include <cuda_runtime_api.h>

#include "common/ring_config.h"
#include "params.h"

namespace nvfp4 {

struct LinearRingConfig {
  RingConfig ring;
  int token_slots = 1;   // slabs of the tokens in shared memory
  int share_tokens = 0;  // whether pairs of CTAs share the loads of tokens, where they can
};

// The product for up to 16 tokens, on the TMA ring, for compute capability 9.0 and later. Needs
// K a multiple of 32, and codes aligned to 16 bytes; or one token. plan_launch has the rest.
void linear_ring(const LinearParams& params, const LinearRingConfig& config, cudaStream_t stream);

struct ExpertRingConfig {
  int warps = 16;
  int stages = 4;
  int workers = 0;
  int tile_tokens = 8;  // up to 16; an expert with more has its weight read once for each tile
};

void experts_ring(const ExpertParams& params, const ExpertRingConfig& config, cudaStream_t stream);

}  // namespace nvfp4
