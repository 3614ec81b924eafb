// Several products in one launch of the portable kernel (tile_kernel.cuh): their tiles, group after
// group. They are spread only if all have one K.
#include "common/groups.cuh"
#include "sm80/tile_shapes.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kCtasPerSm)
    grouped_portable_kernel(const __grid_constant__ GroupList<DenseTiles<Shape>> list,
                            const __grid_constant__ Shares shares, uint8_t* workspace) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  const auto tiles = [&](int number) {
    const DenseTiles<Shape>& group = list.find(number);
    return group.order(group.problem, number);
  };
  multiply_tiles<FloatType::kBFloat16, Shape, false>(tiles, shares, workspace, shared);
}

template <class Shape>
void launch(const std::vector<LinearParams>& groups, const PortableConfig& config,
            cudaStream_t stream) {
  GroupList<DenseTiles<Shape>> list;
  bool spread = config.workspace;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "grouped products take x in bfloat16");
    if (p.tokens == 0 || p.n == 0 || p.batches == 0) continue;
    const DenseTiles<Shape> group{make_problem<Shape>(p), TileOrder<Shape>(p)};
    list.add(group, group.order.count());
    spread &= group.problem.stages == list.groups[0].problem.stages;
  }
  if (list.size() == 0) return;
  const LaunchShape shape = launch_shape<Shape>(config, list.size());
  const Shares shares =
      Shares::of(list.size(), list.groups[0].problem.stages, shape.grid.x, spread);
  launch_dependent<grouped_portable_kernel<Shape>>(shape, stream, list, shares,
                                                   static_cast<uint8_t*>(config.workspace));
}

}  // namespace

void grouped_portable(const std::vector<LinearParams>& groups, const PortableConfig& config,
                      cudaStream_t stream) {
  with_shape<Tile16x128, Tile64x128, Tile128x128>(
      config, [&](auto shape) { launch<decltype(shape)>(groups, config, stream); });
}

void grouped_portable(const std::vector<LinearParams>& groups, int tile_tokens,
                      cudaStream_t stream) {
  grouped_portable(groups, config_for(tile_tokens), stream);
}

static void launch_call(const std::vector<LinearParams>& groups, const Call& call) {
  grouped_portable(groups, config_of(call), call.stream);
}
const Registered<std::vector<LinearParams>> kRegistered("portable", launch_call);

}  // namespace nvfp4
