#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "params.h"

namespace nvfp4 {

struct WgmmaConfig {
  int tile_tokens = 128;  // 32, 64, 96, 128, 160, 192 or 256
  int splits = 1;         // CTAs that share a tile's K, up to 8
};

// A tile of narrow_kernel.cuh.
constexpr bool is_narrow(int tile_tokens) { return tile_tokens == 8 || tile_tokens == 16; }

// The product for many tokens, for compute capability 9.0 alone. Needs the pointer and the strides
// of the codes to be multiples of 8 bytes.
void linear_wgmma(const LinearParams& params, const WgmmaConfig& config, cudaStream_t stream);

constexpr int kMaxSpreadCtas = 160;
constexpr int kSpreadFlagBytes = 64 * kMaxSpreadCtas;

struct GroupedWgmmaConfig {
  int tile_tokens = 128;  // the largest that a group may take
  // With a workspace, the Works' stages are spread evenly over the SMs. It has kSpreadFlagBytes,
  // and 512 bytes for each SM and each token of the largest tile, or 1,024 if that is narrow. It
  // need not be cleared.
  void* workspace = nullptr;
  int64_t workspace_bytes = 0;
  bool shuffled = false;  // groups' x is as dequantize_groups shuffles it, which is faster
};

// Up to kMaxGroups such products, with x in bfloat16, in one launch.
void grouped_wgmma(const std::vector<LinearParams>& groups, const GroupedWgmmaConfig& config,
                   cudaStream_t stream);

// One product, always spread. It needs the workspace.
void linear_wgmma_spread(const LinearParams& params, const GroupedWgmmaConfig& config,
                         cudaStream_t stream);

// With `tile_tokens` at 0, the kernel picks the tile that suits the offsets.
void experts_wgmma(const ExpertParams& params, int tile_tokens, cudaStream_t stream);

// How many clusters of `size` CTAs the current device runs at once. A cluster cannot span two
// groups of SMs, and those differ from card to card.
int wgmma_cluster_capacity(int size);

}  // namespace nvfp4
