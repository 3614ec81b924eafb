// Several products in one launch of the portable kernel (kernel.cuh): their tiles, group after
// group. Stream-K needs them all to have one K.
#include "common/work/groups.cuh"
#include "sm80/tiled/shapes.cuh"

namespace nvfp4::sm80 {
namespace {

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
  multiply_tiles<FloatType::kBFloat16, Shape, Terms::kOfGroups>(tiles, shares, workspace, shared);
}

template <class Shape>
void launch_as(const std::vector<LinearParams>& groups, const Call& call) {
  GroupList<DenseTiles<Shape>> list;
  bool has_one_k = true;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "grouped products take x in bfloat16");
    check_terms(p, Terms::kOfGroups);
    const DenseTiles<Shape> group{make_problem<Shape>(p), TileOrder<Shape>(p)};
    list.add(group, group.order.count());
    has_one_k &= group.problem.stages == list.groups[0].problem.stages;
  }
  const auto [shape, workspace] = Launch<Shape>(call, list.size());
  const Shares shares =
      Shares::of(list.size(), list.groups[0].problem.stages, shape.grid.x, workspace && has_one_k);
  launch_dependent<grouped_portable_kernel<Shape>>(shape, call.stream, list, shares, workspace);
}

void launch(const std::vector<LinearParams>& groups, const Call& call) {
  with_shape<Tile16x128, Tile64x128, Tile128x128>(
      call, [&](auto shape) { launch_as<decltype(shape)>(groups, call); });
}

const Registered<std::vector<LinearParams>> kRegistered("portable", launch);

}  // namespace
}  // namespace nvfp4::sm80
