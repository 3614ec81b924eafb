// Experts on the portable kernel (tile_kernel.cuh). A tile is some rows of one piece of an expert's
// tokens (common/experts.cuh), so the tiles and the CTAs' shares are only known on the device.
#include "common/experts.cuh"
#include "sm80/tile_shapes.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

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
  multiply_tiles<kType, Shape, true>(tiles, shares, workspace, shared);
}

template <FloatType kType, class Shape>
void launch(const ExpertParams& params, const PortableConfig& config, cudaStream_t stream) {
  static_assert(Shape::kSharedBytes + sizeof(ExpertTable) <= kLeastSharedBytes);
  const LinearParams& p = params.linear;
  const int64_t row_tiles = ceil_div(p.n, Shape::kRows),
                tiles = most_pieces(p, Shape::kTokens) * row_tiles;
  require(tiles <= 1 << 30, "too many tiles for the portable kernel");
  launch_dependent<experts_portable_kernel<kType, Shape>>(
      launch_shape<Shape>(config, tiles, sizeof(ExpertTable)), stream, make_problem<Shape>(p),
      params.offsets, Divisor(row_tiles), static_cast<uint8_t*>(config.workspace));
}

}  // namespace

void experts_portable(const ExpertParams& params, const PortableConfig& config,
                      cudaStream_t stream) {
  check_experts(params);
  if (params.linear.tokens == 0 || params.linear.n == 0) return;
  with_shape<Tile8x64, Tile16x128, Tile64x128>(config, [&](auto shape) {
    const auto launcher = params.linear.x.type == FloatType::kFloat16
                              ? launch<FloatType::kFloat16, decltype(shape)>
                              : launch<FloatType::kBFloat16, decltype(shape)>;
    launcher(params, config, stream);
  });
}

void experts_portable(const ExpertParams& params, int tile_tokens, cudaStream_t stream) {
  experts_portable(params, config_for(tile_tokens), stream);
}

static void launch_call(const ExpertParams& params, const Call& call) {
  experts_portable(params, config_of(call), call.stream);
}
const Registered<ExpertParams> kRegistered("portable", launch_call);

}  // namespace nvfp4
