// The Works of one batched product, for the wgmma kernel (kernel.cuh).
#pragma once

#include <array>
#include <cmath>
#include <set>

#include "sm90a/kernel.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  static constexpr Terms kTerms = Terms::kAll;
  static constexpr bool kAligned = false;
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.works(); }
  __device__ Work work(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

struct SpreadSchedule : DenseSchedule {
  Spread spread;

  SpreadSchedule(const Problem& whole, const GroupedWgmmaConfig& config)
      : DenseSchedule{whole, TileOrder(whole)} {
    const std::vector<WorkRun> runs{
        {order.works(), int(ceil_div(whole.params.k, kStageK)), whole.tile_tokens}};
    const int sms = std::min(current_device().sm_count, kMaxSpreadCtas);
    spread = make_spread(runs, ctas_for(whole, order, runs, sms), config);
  }

  // CTAs that move in step share their tokens through L2, which is worth a few idle SMs.
  static int ctas_for(const Problem& whole, const TileOrder& order,
                      const std::vector<WorkRun>& runs, int sms) {
    if (const int alike = sms - sms % order.works(); alike >= sms - sms / 32) return alike;
    const LinearParams& p = whole.params;
    if (2 * p.batches * p.tokens * p.k < kCachedTokenBytes) return sms;
    // The search can take longer than many launches, and a model repeats a few sizes.
    thread_local std::map<std::array<int64_t, 6>, int> known;
    if (known.size() > 1024) known.clear();
    int& best = known[{p.batches, p.tokens, p.n, p.k, whole.tile_tokens, sms}];
    if (best > 0) return best;
    float least = INFINITY;
    for (int ctas = sms; ctas >= sms - sms / 8 && runs[0].stage_time() / ctas < least; --ctas) {
      const float time = stage_time(whole, order, runs, ctas) / ctas;
      if (time < least) least = time, best = ctas;
    }
    return best;
  }

  // Tokens that L2 cannot keep come from memory once for each place at which some CTA starts.
  static float stage_time(const Problem& whole, const TileOrder& order,
                          const std::vector<WorkRun>& runs, int ctas) {
    std::set<std::tuple<int, int, int>> places;
    for (const Place& start : plan_starts(runs, ctas)) {
      const Work work = order(whole, start.work);
      places.emplace(work.batch, work.token, start.stage);
    }
    const float bytes =
        places.size() * kStageSteps * step_bytes(whole.loaded_tokens) + ctas * sizeof(WeightStage);
    return std::max(runs[0].stage_time(), bytes / kMemoryRate);
  }

  static constexpr int64_t kCachedTokenBytes = 20'000'000;  // each half of L2 keeps its own copy
  static constexpr float kMemoryRate = 3e6;                 // bytes a microsecond
};

}  // namespace nvfp4::sm90a
