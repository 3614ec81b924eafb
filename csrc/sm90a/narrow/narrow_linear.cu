// One batched product on the narrow kernel (kernel.cuh): in whole tiles, by split-K or by stream-K.
#include "sm90a/narrow/kernel.cuh"
#include "sm90a/schedule/dense.cuh"

namespace nvfp4::sm90a {
namespace {

template <class Works, bool kMaps>
struct LayerSchedule : Works {
  static constexpr bool kHasExperts = false;
  static constexpr bool kMapsTokens = kMaps;

  __device__ bool static_weight() const { return false; }
  __device__ int row_of_x(const DenseSchedule::Shared&, int token) const { return token; }
};

template <bool kStreamK, int kTokens, bool kMaps>
void launch_layer_as(const LinearParams& p, const WgmmaConfig& config, const Call& call) {
  const Problem problem = with_paired_rows(kMaps ? problem_with_tokens(p, config)
                                                 : weight_problem(p, config, kTokens, false));
  if constexpr (kStreamK) {
    const LayerSchedule<StreamKSchedule, kMaps> schedule{
        {problem, call.workspace(stream_k_bytes(kTokens))}};
    launch_narrow<kTokens>(schedule, schedule.order.work_tiles(), config, call.stream);
  } else {
    const LayerSchedule<DenseSchedule, kMaps> schedule{{problem, TileOrder(problem)}};
    launch_narrow<kTokens>(schedule, schedule.order.work_tiles(), config, call.stream);
  }
}

// Gathering 16 tokens takes so many instructions that it holds up the consumers. TMA saves up to 5%
// where memory is faster than that allows, as an H200's is, but costs an H100 up to 3%.
template <bool kStreamK>
auto launcher_for(int tile_tokens) {
  return tile_tokens == 8    ? launch_layer_as<kStreamK, 8, false>
         : has_fast_memory() ? launch_layer_as<kStreamK, 16, true>
                             : launch_layer_as<kStreamK, 16, false>;
}

void launch(const LinearParams& p, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  const int tile = config.tile_tokens;
  require(is_narrow(tile), "a narrow tile has 8 or 16 tokens");
  (config.stream_k ? launcher_for<true>(tile) : launcher_for<false>(tile))(p, config, call);
}

const Registered<LinearParams> kRegistered("wgmma_narrow", launch);

}  // namespace
}  // namespace nvfp4::sm90a
