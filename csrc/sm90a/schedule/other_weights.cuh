// Launching a dense kernel whose weight has stages of its own kind, and not WeightStage.
#pragma once

#include "common/host/launch.cuh"
#include "sm90a/mainloop/queues.cuh"
#include "sm90a/mainloop/tile_output.cuh"
#include "sm90a/schedule/dense.cuh"

namespace nvfp4::sm90a {

template <FloatType kType_, int kTokens_>
struct TileForm {
  static constexpr FloatType kType = kType_;
  static constexpr int kTokens = kTokens_;
};

// Calls body(schedule) with the one that the configuration names. `codes` maps the weight.
template <class Body>
void with_dense_schedule(const LinearParams& p, const CUtensorMap& codes, const Call& call,
                         Body body) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  require(config.tile_tokens % 64 == 0 &&
              config.tile_tokens == tile_that_holds(config.tile_tokens) &&
              config.order == TokenOrder::kNatural && config.ctas_per_sm == 1,
          "invalid configuration for the wgmma kernel");
  check_sizes(p, config);
  const int loaded_tokens = tokens_to_load(p, config);
  const Problem problem{
      codes,         map_tokens(p, loaded_tokens), p, {}, pairs_of(p), config.tile_tokens,
      loaded_tokens, Divisor(config.splits)};
  if (!config.stream_k) return body(DenseSchedule{problem, TileOrder(problem)});
  body(StreamKSchedule(problem, call.workspace(stream_k_bytes(config.tile_tokens))));
}

// Calls launch(form, shape, slots) with the TileForm of the problem.
template <class Stage, class Schedule, class Launch>
void launch_with_stages(const Schedule& schedule, int most_stages, const Call& call,
                        Launch launch) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  const int bytes = current_device().shared_bytes_per_cta;
  const int room = bytes - kHeaderBytes<Schedule> - inbox_bytes(config);
  const int stage_bytes = sizeof(Stage), token_bytes = slot_bytes(config.tile_tokens);
  const int stages = std::clamp((room - 3 * token_bytes) / stage_bytes, 2, most_stages);
  const Slots slots{stages, std::min(kMaxSlots, (room - stages * stage_bytes) / token_bytes),
                    kMaxSlots, token_bytes, stage_bytes};
  require(slots.tokens >= 2, "this tile leaves no room for so many splits");
  const dim3 grid = grid_of(schedule, schedule.order.work_tiles(), config);
  const LaunchShape shape{grid, kThreads, bytes, {1, grid.y}};
  for_each_tile_size([&](auto size) {
    constexpr int kSize = decltype(size)::kValue;
    if constexpr (kSize % 64 == 0) {
      if (kSize != config.tile_tokens) return;
      if (schedule.problem.params.x.type == FloatType::kFloat16) {
        launch(TileForm<FloatType::kFloat16, kSize>{}, shape, slots);
      } else {
        launch(TileForm<FloatType::kBFloat16, kSize>{}, shape, slots);
      }
    }
  });
}

}  // namespace nvfp4::sm90a
