// One batched product on the portable kernel (kernel.cuh).
#include "sm80/tiled/shapes.cuh"

namespace nvfp4::sm80 {
namespace {

template <FloatType kType, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kCtasPerSm)
    linear_portable_kernel(const __grid_constant__ DenseTiles<Shape> dense,
                           const __grid_constant__ Shares shares, uint8_t* workspace) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  const auto tiles = [&](int number) { return dense.order(dense.problem, number); };
  multiply_tiles<kType, Shape, Terms::kOfLayers>(tiles, shares, workspace, shared);
}

template <FloatType kType, class Shape>
void launch_as(const LinearParams& p, const Call& call) {
  const DenseTiles<Shape> dense{make_problem<Shape>(p), TileOrder<Shape>(p)};
  const auto [shape, workspace] = Launch<Shape>(call, dense.order.count());
  const Shares shares =
      Shares::of(dense.order.count(), dense.problem.stages, shape.grid.x, workspace);
  launch_dependent<linear_portable_kernel<kType, Shape>>(shape, call.stream, dense, shares,
                                                         workspace);
}

void launch(const LinearParams& p, const Call& call) {
  check_terms(p, Terms::kOfLayers);
  with_shape<Tile8x32, Tile8x64, Tile16x32, Tile16x128, Tile32x64, Tile32x128, Tile64x128,
             Tile128x128>(call, [&](auto shape) {
    const auto launcher = p.x.type == FloatType::kFloat16
                              ? launch_as<FloatType::kFloat16, decltype(shape)>
                              : launch_as<FloatType::kBFloat16, decltype(shape)>;
    launcher(p, call);
  });
}

const Registered<LinearParams> kRegistered("portable", launch);

}  // namespace
}  // namespace nvfp4::sm80
