// One batched product on the portable kernel (tile_kernel.cuh).
#include "sm80/linear_portable.h"

#include "sm80/tile_shapes.cuh"

namespace nvfp4 {

using namespace sm80;

void linear_portable(const LinearParams& p, const PortableConfig& config, cudaStream_t stream) {
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  with_shape<Tile8x32, Tile8x64, Tile16x32, Tile16x128, Tile32x64, Tile32x128, Tile64x128,
             Tile128x128>(config, [&](auto shape) {
    const auto launch = p.x.type == FloatType::kFloat16
                            ? launch_dense<FloatType::kFloat16, decltype(shape)>
                            : launch_dense<FloatType::kBFloat16, decltype(shape)>;
    launch(p, config, stream);
  });
}

void linear_portable(const LinearParams& p, int tile_tokens, cudaStream_t stream) {
  linear_portable(p, config_for(tile_tokens), stream);
}

static void launch_call(const LinearParams& p, const Call& call) {
  linear_portable(p, config_of(call), call.stream);
}
const Registered<LinearParams> kRegistered("portable", launch_call);

}  // namespace nvfp4
