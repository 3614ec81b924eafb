// A batched product on mma.sync. CTAs take tiles (mma_tile.cuh) in turn.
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
    linear_portable_kernel(const __grid_constant__ LinearParams p) {
  extern __shared__ __align__(16) uint8_t shared[];
  wait_for_earlier_kernels();
  let_next_kernel_start();
  for (int64_t index = blockIdx.x; index < Tile::count(p); index += gridDim.x)
    Tile::numbered(p, index, shared).run();
}

}  // namespace

void linear_portable(const LinearParams& p, int tile_tokens, cudaStream_t stream) {
  check_tile_operands(p);
  with_tile(p.x.type, tile_tokens, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const unsigned ctas = std::min<int64_t>(Tile::count(p), INT_MAX);
    if (ctas > 0)
      launch_dependent<linear_portable_kernel<Tile>>({ctas, kTileThreads, Tile::kSharedBytes},
                                                     stream, p);
  });
}

static void launch_call(const LinearParams& p, const Call& call) {
  linear_portable(p, call.config<1>()[0], call.stream);
}
const Registered<LinearParams> kRegistered("portable", launch_call);

}  // namespace nvfp4
