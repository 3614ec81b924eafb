// The Works of one batched product, for the wgmma kernel (kernel.cuh).
#pragma once

#include "sm90a/kernel.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  static constexpr bool kMayGate = true;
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
    const int fewest = sms - sms / 32, alike = sms - sms % order.works();
    if (alike >= fewest) return alike;
    const LinearParams& p = whole.params;
    if (2 * p.batches * p.tokens * p.k < kCachedTokenBytes) return sms;
    // The search takes twice as long as a launch, and a model repeats a few sizes.
    thread_local std::map<std::array<int64_t, 6>, int> known;
    if (known.size() > 1024) known.clear();
    int& best = known[{p.batches, p.tokens, p.n, p.k, whole.tile_tokens, sms}];
    if (best > 0) return best;
    // Memory delivers such tokens once for each place at which some CTA starts.
    const auto places = [&](int ctas) {
      std::vector<std::tuple<int, int, int>> all;
      for (const Place& start : remembered_starts(runs, ctas)) {
        const Work work = order(whole, start.work);
        all.emplace_back(work.batch, work.token, start.stage);
      }
      std::sort(all.begin(), all.end());
      return std::unique(all.begin(), all.end()) - all.begin();
    };
    best = sms;
    auto enough = places(sms) / 2;
    for (int ctas = sms - 1; ctas >= fewest; --ctas) {
      if (const auto count = places(ctas); count <= enough) best = ctas, enough = count / 2;
    }
    return best;
  }

  static constexpr int64_t kCachedTokenBytes = 20'000'000;  // each half of L2 keeps its own copy
};

}  // namespace nvfp4::sm90a
