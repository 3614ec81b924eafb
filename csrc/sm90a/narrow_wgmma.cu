// A layer, sorted experts, or a mixture's first product, on narrow_kernel.cuh. An expert's Work is
// a tile of rows of one piece of its tokens (common/experts.cuh).
#include "common/routing.cuh"
#include "sm90a/dense_schedule.cuh"
#include "sm90a/narrow_kernel.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

template <bool kMaps>
struct LayerSchedule : DenseSchedule {
  static constexpr bool kHasExperts = false;
  static constexpr bool kMapsTokens = kMaps;

  __device__ bool static_weight() const { return false; }
  __device__ int row_of_x(const Shared&, int token) const { return token; }
};

// The table is an ExpertTable, built from offsets; or a RoutedTable, from a Routing.
template <class Table, class Source>
struct PieceSchedule {
  static constexpr bool kMayGate = true;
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
        prefetch_tile<true>({work(table, blockIdx.x), 0});
      __syncwarp();
    });
  }

  __device__ int size(const Table& table) const { return table.pieces() * row_tiles.value(); }
  __device__ bool static_weight() const { return false; }
  __device__ int row_of_x(const Table& table, int token) const { return table.token_at(token); }

  __device__ Work work(const Table& table, unsigned index) const {
    const ExpertPiece piece = table[row_tiles.take_from(index)];
    // So they take the warp's uniform registers. The others are scarce.
    const auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    return {&problem, uniform(piece.expert), int(index) * kTileRows, uniform(piece.token),
            uniform(piece.token_end)};
  }
};

NarrowConfig config_of(const Call& call) {
  const auto [tile_tokens, splits, ctas_per_sm] = call.config<3>();
  require(tile_tokens == 8 || tile_tokens == 16, "a narrow tile has 8 or 16 tokens");
  return {tile_tokens, splits, ctas_per_sm};
}

template <int kTokens, bool kMaps>
void launch_layer_as(const LinearParams& p, const NarrowConfig& config, cudaStream_t stream) {
  const WgmmaConfig tile{kTokens, config.splits};
  const Problem problem = with_paired_rows(
      kMaps ? problem_with_tokens(p, tile) : weight_problem(p, tile, kTokens, p.tokens <= kTokens));
  const LayerSchedule<kMaps> schedule{{problem, TileOrder(problem)}};
  launch_narrow<kTokens>(schedule, schedule.order.works(), config, stream);
}

// Gathering 16 tokens takes so many instructions that it holds up the consumers. TMA saves up to 5%
// where memory is faster than that allows, as an H200's is, but costs an H100 up to 3%.
bool memory_outruns_gathering() {
  constexpr float kRateWhileGathering = 27e3;  // bytes a microsecond, for one SM
  const DeviceInfo& device = current_device();
  return device.memory_rate > kRateWhileGathering * device.sm_count;
}

void launch_layer(const LinearParams& p, const Call& call) {
  const NarrowConfig config = config_of(call);
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const auto launch = config.tile_tokens == 8      ? launch_layer_as<8, false>
                      : memory_outruns_gathering() ? launch_layer_as<16, true>
                                                   : launch_layer_as<16, false>;
  launch(p, config, call.stream);
}

template <int kTokens, class Table, class Source>
void launch_pieces(const LinearParams& p, const Source& source, const Call& call) {
  const NarrowConfig config = config_of(call);
  check_experts({p});
  require(config.splits == 1, "experts do not split K");
  const int row_tiles = ceil_div(p.n, kTileRows);
  const PieceSchedule<Table, Source> schedule{
      with_paired_rows(weight_problem(p, {kTokens}, kTokens, true)), source, Divisor(row_tiles)};
  launch_narrow<kTokens>(schedule, most_pieces(p, kTokens) * row_tiles, config, call.stream);
}

void launch_sorted(const ExpertParams& params, const Call& call) {
  const auto launch = config_of(call).tile_tokens == 8
                          ? launch_pieces<8, ExpertTable, const int32_t*>
                          : launch_pieces<16, ExpertTable, const int32_t*>;
  launch(params.linear, params.offsets, call);
}

void launch_routed(const RoutedParams& params, const Call& call) {
  require(params.linear.tokens <= kMaxRoutedPairs, "a CTA sorts at most 1,024 ids");
  launch_pieces<8, RoutedTable>(params.linear, params.routing, call);
}

const Registered<LinearParams> kLayer("wgmma_narrow", launch_layer);
const Registered<ExpertParams> kSorted("wgmma_narrow", launch_sorted);
const Registered<RoutedParams> kRouted("wgmma_narrow", launch_routed);

}  // namespace
}  // namespace nvfp4
