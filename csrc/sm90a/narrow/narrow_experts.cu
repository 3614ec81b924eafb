// Sorted experts, or an MoE layer's first product, on kernel.cuh. A work tile is a tile of rows of
// one piece of an expert's tokens (common/work/experts.cuh).
#include "common/work/routing.cuh"
#include "sm90a/narrow/kernel.cuh"

namespace nvfp4::sm90a {
namespace {

// The table is an ExpertTable, built from offsets; or a RoutedTable, from a Routing.
template <class Table, class Source>
struct PieceSchedule {
  static constexpr Terms kTerms = Terms::kOfExperts;
  static constexpr bool kAligned = false;
  static constexpr bool kHasExperts = true;
  static constexpr bool kMapsTokens = false;
  using Shared = Table;

  Problem problem;
  Source source;
  Divisor row_tiles;

  __device__ void prepare(Table& table) const {
    table.build_early(problem.params, source, problem.tile_tokens, [&] {
      if (threadIdx.x < kConsumers && blockIdx.x < size(table))
        prefetch_tile<true>({work_tile(table, blockIdx.x), 0});
      __syncwarp();
    });
  }

  __device__ int size(const Table& table) const { return table.pieces() * row_tiles.value(); }
  __device__ bool static_weight() const { return false; }
  __device__ int row_of_x(const Table& table, int token) const { return table.token_at(token); }

  __device__ WorkTile work_tile(const Table& table, unsigned index) const {
    const ExpertPiece piece = table[row_tiles.take_from(index)];
    // So they take the warp's uniform registers. The others are scarce.
    const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    return {&problem, uniform(piece.expert), int(index) * kTileRows, uniform(piece.token),
            uniform(piece.token_end)};
  }
};

template <int kTokens, class Table, class Source>
void launch_pieces(const LinearParams& p, const Source& source, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  check_experts({p});
  require(config.splits == 1, "experts do not split K");
  const int row_tiles = ceil_div(p.n, kTileRows);
  const PieceSchedule<Table, Source> schedule{
      with_paired_rows(weight_problem(p, {kTokens}, kTokens, true)), source, Divisor(row_tiles)};
  launch_narrow<kTokens>(schedule, most_pieces(p, kTokens) * row_tiles, config, call.stream);
}

void launch_sorted(const ExpertParams& params, const Call& call) {
  const auto launch = WgmmaConfig::of(call).tile_tokens == 8
                          ? launch_pieces<8, ExpertTable, const int32_t*>
                          : launch_pieces<16, ExpertTable, const int32_t*>;
  launch(params.linear, params.offsets, call);
}

void launch_routed(const RoutedParams& params, const Call& call) {
  require(params.linear.tokens <= kMaxRoutedPairs, "a CTA sorts at most 1,024 ids");
  launch_pieces<8, RoutedTable>(params.linear, params.routing, call);
}

const Registered<ExpertParams> kSorted("wgmma_narrow", launch_sorted);
const Registered<RoutedParams> kRouted("wgmma_narrow", launch_routed);

}  // namespace
}  // namespace nvfp4::sm90a
