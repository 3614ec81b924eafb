// The work tiles of one batched product.
#pragma once

#include <cmath>
#include <set>

#include "sm90a/schedule/tile_walk.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  static constexpr Terms kTerms = Terms::kOfLayers;
  static constexpr bool kAligned = false;
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.work_tiles(); }
  __device__ WorkTile work_tile(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

struct StreamKSchedule : DenseSchedule {
  StreamK stream_k;

  StreamKSchedule(const Problem& whole, uint8_t* workspace)
      : DenseSchedule{whole, TileOrder(whole)} {
    const std::vector<TileRun> runs{
        {order.work_tiles(), int(ceil_div(whole.params.k, kStageK)), whole.tile_tokens}};
    stream_k = make_stream_k(runs, ctas_for(whole, order, runs, most_stream_k_ctas()), workspace);
  }

  // CTAs that move in step share their tokens through L2, which is worth a few idle SMs.
  static int ctas_for(const Problem& whole, const TileOrder& order,
                      const std::vector<TileRun>& runs, int sms) {
    if (const int alike = sms - sms % order.work_tiles(); alike >= sms - sms / 32) return alike;
    const LinearParams& p = whole.params;
    if (2 * p.batches * p.tokens * p.k < kCachedTokenBytes) return sms;
    return remembered(std::tuple(p.batches, p.tokens, p.n, p.k, whole.tile_tokens, sms), [&] {
      int best = sms;
      float least = INFINITY;
      for (int ctas = sms; ctas >= sms - sms / 8 && runs[0].stage_time() / ctas < least; --ctas) {
        const float time = stage_time(whole, order, runs, ctas) / ctas;
        if (time < least) least = time, best = ctas;
      }
      return best;
    });
  }

  // Tokens that L2 cannot keep come from memory once for each place at which some CTA starts.
  static float stage_time(const Problem& whole, const TileOrder& order,
                          const std::vector<TileRun>& runs, int ctas) {
    std::set<std::tuple<int, int, int>> places;
    for (const Place& start : plan_starts(runs, ctas)) {
      const WorkTile work_tile = order(whole, start.work_tile);
      places.emplace(work_tile.batch, work_tile.token, start.stage);
    }
    const float bytes =
        places.size() * kStageSteps * step_bytes(whole.loaded_tokens) + ctas * sizeof(WeightStage);
    return std::max(runs[0].stage_time(), bytes / kMemoryRate);
  }

  static constexpr int64_t kCachedTokenBytes = 20'000'000;  // each half of L2 keeps its own copy
  static constexpr float kMemoryRate = 3e6;                 // bytes a microsecond
};

}  // namespace nvfp4::sm90a
