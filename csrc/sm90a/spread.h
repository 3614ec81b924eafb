// Spreads a launch's stages evenly over the SMs, for when whole Works would leave many idle.
//
// The Works lie end to end, and each CTA takes a run of their stages. The CTA that has a Work's
// first stage owns it, and meets it last; the others that share the Work meet it first, and leave
// their sums for the owner (handoff.cuh).
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "../nvfp4_gemv/backends/wgmma_costs.h"
#include "sm90a/linear_wgmma.h"

namespace nvfp4::sm90a {

struct Place {
  int work;
  int stage;
};

struct Spread {
  int ctas = 0;  // none: CTAs take whole Works in turn
  Place starts[kMaxSpreadCtas + 1];
  void* flags;
  float4* sums;
  int slot_size;  // of one CTA's sums
};

// Works of one size.
struct WorkRun {
  int works;
  int stages;
  int tile_tokens;

  bool operator<(const WorkRun& other) const {
    return std::tie(works, stages, tile_tokens) <
           std::tie(other.works, other.stages, other.tile_tokens);
  }

  float time_of(Cost wide, Cost narrow) const {
    return (is_narrow(tile_tokens) ? narrow : wide)(tile_tokens);
  }
  float stage_time() const {
    return std::max(time_of(kDecodingStage, kNarrowStage), kMultiplyingStage(tile_tokens));
  }
  float store_time() const { return time_of(kStore, kNarrowStore); }
  float send_time() const { return time_of(kSend, kNarrowSend); }
  float collect_time() const { return time_of(kCollect, kNarrowCollect); }
  float whole_time() const { return stages * stage_time() + store_time(); }
};

// Deals stages from the last to the first, so that an owner's senders are known when it is reached.
// Returns each CTA's start, last first, or nothing if `ctas` cannot finish within `limit`.
inline std::vector<Place> deal_stages(const std::vector<WorkRun>& runs, int ctas, float limit) {
  std::vector<Place> starts;
  int before = 0;  // the Works of earlier runs
  for (const WorkRun& run : runs) before += run.works;
  int senders = 0;
  float left = limit;
  Place end{before, 0};
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    before -= run->works;
    while (end.work > before || end.stage > 0) {
      const bool fresh = left == limit;
      const int stages = end.stage > 0 ? end.stage : run->stages,
                work = end.work - (end.stage == 0);
      const float owning = run->store_time() + senders * run->collect_time();
      if (const float time = stages * run->stage_time() + owning; time <= left) {
        const int more = std::min(work - before, int((left - time) / run->whole_time()));
        left -= time + more * run->whole_time();
        end = {work - more, 0};
        senders = 0;
        continue;
      }
      // A CTA that does nothing else has to send in time for the owner to finish.
      left -= run->send_time() + (fresh ? owning + run->collect_time() : 0);
      if (const int sent = std::min(stages - 1, int(left / run->stage_time())); sent > 0) {
        end = {work, stages - sent};
        ++senders;
      } else if (fresh) {
        return {};
      }
      starts.push_back(end);
      if (int(starts.size()) == ctas) return {};
      left = limit;
    }
  }
  starts.push_back({0, 0});
  return starts;
}

// Each CTA's start, and then the end, for about the earliest finish.
inline std::vector<Place> plan_starts(const std::vector<WorkRun>& runs, int ctas) {
  float low = 0;
  int works = 0;
  for (const WorkRun& run : runs) {
    low += run.works * run.whole_time() / ctas;
    works += run.works;
  }
  float high = low + 4;
  std::vector<Place> best;
  while ((best = deal_stages(runs, ctas, high)).empty()) high += high - low;
  for (int halving = 0; halving < 6; ++halving) {
    const float middle = (low + high) / 2;
    std::vector<Place> starts = deal_stages(runs, ctas, middle);
    (starts.empty() ? low : high) = middle;
    if (!starts.empty()) best = std::move(starts);
  }
  std::reverse(best.begin(), best.end());
  best.push_back({works, 0});
  return best;
}

// Planning takes about as long as a launch, and a model repeats a few sizes.
inline const std::vector<Place>& remembered_starts(const std::vector<WorkRun>& runs, int ctas) {
  thread_local std::map<std::pair<int, std::vector<WorkRun>>, std::vector<Place>> known;
  if (known.size() > 1024) known.clear();
  std::vector<Place>& starts = known[{ctas, runs}];
  if (starts.empty()) starts = plan_starts(runs, ctas);
  return starts;
}

}  // namespace nvfp4::sm90a
