// A batched product on mma.sync. CTAs take tiles (mma_tile.cuh) in turn, tokens fastest, so that
// neighbours share the weight's rows through L2.
#include "sm80/linear_portable.h"

#include <algorithm>
#include <climits>

#include "common/launch.cuh"
#include "sm80/mma_tile.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

template <class Tile>
__global__ void __launch_bounds__(kTileThreads)
    linear_portable_kernel(const __grid_constant__ LinearParams p, int tile_tokens) {
  extern __shared__ __align__(16) uint8_t shared[];
  const int64_t token_tiles = ceil_div(p.tokens, tile_tokens);
  const int64_t row_tiles = ceil_div(p.n, Tile::kRows);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  for (int64_t index = blockIdx.x; index < token_tiles * row_tiles * p.batches;
       index += gridDim.x) {
    const int64_t rows = index / token_tiles;
    Tile(p, rows / row_tiles, rows % row_tiles * Tile::kRows, index % token_tiles * tile_tokens,
         p.tokens, shared)
        .run();
  }
}

}  // namespace

void linear_portable(const LinearParams& p, int tile_tokens, cudaStream_t stream) {
  require(p.k % kBlockSize == 0 && p.k <= 1 << 30, "K must be a multiple of 16, up to 2^30");
  require(aligned_to(8, p.weight.codes, p.weight.row_stride, p.weight.batch_stride),
          "the portable kernel needs codes aligned to 8 bytes");
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const auto launch = [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const int64_t tiles = ceil_div(p.tokens, tile_tokens) * ceil_div(p.n, Tile::kRows) * p.batches;
    launch_dependent<linear_portable_kernel<Tile>>(
        {unsigned(std::min<int64_t>(tiles, INT_MAX)), kTileThreads, Tile::kSharedBytes}, stream, p,
        tile_tokens);
  };
  if (p.x.type == FloatType::kFloat16) {
    with_tile<FloatType::kFloat16>(tile_tokens, launch);
  } else {
    with_tile<FloatType::kBFloat16>(tile_tokens, launch);
  }
}

}  // namespace nvfp4
