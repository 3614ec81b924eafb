// Experts on the portable kernel (kernel.cuh). A tile is some rows of one piece of an expert's
// tokens (common/work/experts.cuh), so the tiles and the CTAs' shares are only known on the device.
#include "common/work/experts.cuh"
#include "sm80/tiled/shapes.cuh"

namespace nvfp4::sm80 {
namespace {

// The table follows the stages.
template <FloatType kType, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kCtasPerSm)
    experts_portable_kernel(const __grid_constant__ Problem problem, const int32_t* offsets,
                            Divisor row_tiles, uint8_t* workspace) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  auto& table = *reinterpret_cast<ExpertTable*>(shared + Shape::kSharedBytes);
  table.build_early(problem.params, offsets, Shape::kTokens, [] {});
  const int count = table.pieces() * ceil_div(int(problem.params.n), Shape::kRows);
  const Shares shares = Shares::of(count, problem.stages, gridDim.x, workspace);
  const auto tiles = [&](unsigned number) {
    const ExpertPiece piece = table[row_tiles.take_from(number)];
    return Tile{&problem, piece.expert, int(number) * Shape::kRows, piece.token,
                min(piece.token_end - piece.token, Shape::kTokens)};
  };
  multiply_tiles<kType, Shape, Terms::kOfExperts>(tiles, shares, workspace, shared);
}

template <FloatType kType, class Shape>
void launch_as(const ExpertParams& params, const Call& call) {
  static_assert(Shape::kSharedBytes + sizeof(ExpertTable) <= kLeastSharedBytes);
  const LinearParams& p = params.linear;
  const int64_t row_tiles = ceil_div(p.n, Shape::kRows),
                tiles = most_pieces(p, Shape::kTokens) * row_tiles;
  require(tiles <= 1 << 30, "too many tiles for the portable kernel");
  const auto [shape, workspace] = Launch<Shape>(call, tiles, sizeof(ExpertTable));
  launch_dependent<experts_portable_kernel<kType, Shape>>(
      shape, call.stream, make_problem<Shape>(p), params.offsets, Divisor(row_tiles), workspace);
}

void launch(const ExpertParams& params, const Call& call) {
  check_experts(params);
  with_shape<Tile8x64, Tile16x128, Tile16x256, Tile32x256, Tile64x256>(call, [&](auto shape) {
    const auto launcher = params.linear.x.type == FloatType::kFloat16
                              ? launch_as<FloatType::kFloat16, decltype(shape)>
                              : launch_as<FloatType::kBFloat16, decltype(shape)>;
    launcher(params, call);
  });
}

const Registered<ExpertParams> kRegistered("portable", launch);

}  // namespace
}  // namespace nvfp4::sm80
