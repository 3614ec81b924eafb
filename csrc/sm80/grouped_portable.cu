// Groups and experts on mma.sync. CTAs take tiles (mma_tile.cuh) from the whole list in turn.
#include <algorithm>

#include "common/experts.cuh"
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "sm80/linear_portable.h"
#include "sm80/mma_tile.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

// Enough CTAs to balance the load, and few enough that building the experts' table stays cheap.
constexpr int kExpertCtasPerSm = 8;

template <class Tile>
__global__ void __launch_bounds__(kTileThreads)
    grouped_portable_kernel(const __grid_constant__ GroupList<LinearParams> list) {
  extern __shared__ __align__(16) uint8_t shared[];
  int index = blockIdx.x;
  const LinearParams& p = list.find(index);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Tile::numbered(p, index, shared).run();
}

template <class Tile>
__global__ void __launch_bounds__(kTileThreads)
    experts_portable_kernel(const __grid_constant__ ExpertParams params) {
  extern __shared__ __align__(16) uint8_t shared[];
  auto& table = *reinterpret_cast<ExpertTable*>(shared + Tile::kSharedBytes);
  table.build(params, Tile::kTileTokens);
  let_next_kernel_start();
  const int64_t row_tiles = ceil_div(params.linear.n, Tile::kRows);
  for (int64_t index = blockIdx.x; index < table.pieces() * row_tiles; index += gridDim.x) {
    const ExpertPiece piece = table[index / row_tiles];
    Tile(params.linear, piece.expert, index % row_tiles * Tile::kRows, piece.token, piece.token_end,
         shared)
        .run();
  }
}

}  // namespace

void grouped_portable(const std::vector<LinearParams>& groups, int tile_tokens,
                      cudaStream_t stream) {
  with_tile<FloatType::kBFloat16>(tile_tokens, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    GroupList<LinearParams> list;
    for (const LinearParams& p : groups) {
      check_tile_operands(p);
      require(p.x.type == FloatType::kBFloat16, "grouped products take x in bfloat16");
      list.add(p, Tile::count(p));
    }
    if (list.size() == 0) return;
    launch_dependent<grouped_portable_kernel<Tile>>(
        {unsigned(list.size()), kTileThreads, Tile::kSharedBytes}, stream, list);
  });
}

void experts_portable(const ExpertParams& params, int tile_tokens, cudaStream_t stream) {
  const LinearParams& p = params.linear;
  check_experts(params);
  check_tile_operands(p);
  if (p.tokens == 0 || p.n == 0) return;
  with_tile(p.x.type, tile_tokens, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    const int64_t tiles = most_pieces(p, tile_tokens) * ceil_div(p.n, Tile::kRows);
    const unsigned ctas = std::min<int64_t>(tiles, kExpertCtasPerSm * current_device().sm_count);
    launch_dependent<experts_portable_kernel<Tile>>(
        {ctas, kTileThreads, Tile::kSharedBytes + sizeof(ExpertTable)}, stream, params);
  });
}

static void launch_groups(const std::vector<LinearParams>& p, const Call& call) {
  grouped_portable(p, call.config<1>()[0], call.stream);
}
const Registered<std::vector<LinearParams>> kGroups("portable", launch_groups);

static void launch_experts(const ExpertParams& p, const Call& call) {
  experts_portable(p, call.config<1>()[0], call.stream);
}
const Registered<ExpertParams> kExperts("portable", launch_experts);

}  // namespace nvfp4
