// A layer on narrow_kernel.cuh: in whole tiles, whose K a cluster may split; or with its stages
// spread evenly over the SMs (spread.h).
#include "sm90a/dense_schedule.cuh"
#include "sm90a/narrow_kernel.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

template <class Works, bool kMaps>
struct LayerSchedule : Works {
  static constexpr bool kHasExperts = false;
  static constexpr bool kMapsTokens = kMaps;

  __device__ bool static_weight() const { return false; }
  __device__ int row_of_x(const DenseSchedule::Shared&, int token) const { return token; }
};

template <bool kSpread, int kTokens, bool kMaps>
void launch_layer_as(const LinearParams& p, const NarrowConfig& config, const Call& call) {
  const WgmmaConfig tile{kTokens, config.splits};
  const Problem problem = with_paired_rows(
      kMaps ? problem_with_tokens(p, tile) : weight_problem(p, tile, kTokens, p.tokens <= kTokens));
  if constexpr (kSpread) {
    const LayerSchedule<SpreadSchedule, kMaps> schedule{
        {problem, {kTokens, call.workspace, call.workspace_bytes}}};
    launch_narrow<kTokens>(schedule, schedule.spread.ctas, config, call.stream);
  } else {
    const LayerSchedule<DenseSchedule, kMaps> schedule{{problem, TileOrder(problem)}};
    launch_narrow<kTokens>(schedule, schedule.order.works(), config, call.stream);
  }
}

// Gathering 16 tokens takes so many instructions that it holds up the consumers. TMA saves up to 5%
// where memory is faster than that allows, as an H200's is, but costs an H100 up to 3%.
bool memory_outruns_gathering() {
  constexpr float kRateWhileGathering = 27e3;  // bytes a microsecond, for one SM
  const DeviceInfo& device = current_device();
  return device.memory_rate > kRateWhileGathering * device.sm_count;
}

template <bool kSpread>
void launch_layer(const LinearParams& p, const Call& call) {
  const NarrowConfig config =
      kSpread ? NarrowConfig{call.config<1>()[0], 1, 1} : narrow_config(call);
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const auto launch = config.tile_tokens == 8      ? launch_layer_as<kSpread, 8, false>
                      : memory_outruns_gathering() ? launch_layer_as<kSpread, 16, true>
                                                   : launch_layer_as<kSpread, 16, false>;
  launch(p, config, call);
}

const Registered<LinearParams> kWholeTiles("wgmma_narrow", launch_layer<false>);
const Registered<LinearParams> kSpreadTiles("wgmma_narrow_spread", launch_layer<true>);

}  // namespace
}  // namespace nvfp4
