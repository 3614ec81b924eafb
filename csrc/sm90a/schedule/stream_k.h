// Stream-K: deals a launch's stages evenly to the SMs, for when whole work tiles would leave many
// idle.
//
// The work tiles lie end to end, and each CTA takes a run of their stages. The CTA that has a work
// tile's first stage owns it, and meets it last; the others that share the work tile meet it first,
// and leave their sums for the owner (handoff.cuh).
#pragma once

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "common/math.h"
#include "sm90a/mainloop/config.h"
#include "sm90a/schedule/step_times.h"

namespace nvfp4::sm90a {

constexpr int kMaxStreamKCtas = 160;

struct Place {
  int work_tile;
  int stage;
};

struct StreamK {
  int ctas = 0;  // none: CTAs take whole work tiles in turn
  Place starts[kMaxStreamKCtas + 1];
  void* flags;
  float4* sums;
  int slot_size;  // of one CTA's sums
};

// Work tiles of one size.
struct TileRun {
  int work_tiles;
  int stages;
  int tile_tokens;

  bool operator<(const TileRun& other) const {
    return std::tie(work_tiles, stages, tile_tokens) <
           std::tie(other.work_tiles, other.stages, other.tile_tokens);
  }

  float time_of(Cost wide, Cost narrow) const {
    return (is_narrow(tile_tokens) ? narrow : wide)(tile_tokens);
  }
  float stage_time() const {
    return std::max(time_of(kDequantizingStage, kNarrowStage), kMultiplyingStage(tile_tokens));
  }
  float store_time() const { return time_of(kStore, kNarrowStore); }
  float send_time() const { return time_of(kSend, kNarrowSend); }
  float collect_time() const { return time_of(kCollect, kNarrowCollect); }
  float whole_time() const { return stages * stage_time() + store_time(); }
};

// Deals stages from the last to the first, so that an owner's senders are known when it is reached.
// Returns each CTA's start, last first, or nothing if `ctas` cannot finish within `limit`.
inline std::vector<Place> deal_stages(const std::vector<TileRun>& runs, int ctas, float limit) {
  std::vector<Place> starts;
  int before = 0;  // the work tiles of earlier runs
  for (const TileRun& run : runs) before += run.work_tiles;
  int senders = 0;
  float left = limit;
  Place end{before, 0};
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    before -= run->work_tiles;
    while (end.work_tile > before || end.stage > 0) {
      const bool fresh = left == limit;
      const int stages = end.stage > 0 ? end.stage : run->stages,
                work_tile = end.work_tile - (end.stage == 0);
      const float owning = run->store_time() + senders * run->collect_time();
      if (const float time = stages * run->stage_time() + owning; time <= left) {
        const int more = std::min(work_tile - before, int((left - time) / run->whole_time()));
        left -= time + more * run->whole_time();
        end = {work_tile - more, 0};
        senders = 0;
        continue;
      }
      // A CTA that does nothing else has to send in time for the owner to finish.
      left -= run->send_time() + (fresh ? owning + run->collect_time() : 0);
      if (const int sent = std::min(stages - 1, int(left / run->stage_time())); sent > 0) {
        end = {work_tile, stages - sent};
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
inline std::vector<Place> plan_starts(const std::vector<TileRun>& runs, int ctas) {
  float low = 0;
  int work_tiles = 0;
  for (const TileRun& run : runs) {
    low += run.work_tiles * run.whole_time() / ctas;
    work_tiles += run.work_tiles;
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
  best.push_back({work_tiles, 0});
  return best;
}

// So many CTAs share so many work tiles, and the next ones do just the same.
struct Pattern {
  int tiles;
  int ctas;
};

// As `plan_starts`. The last tiles may be fewer than a pattern's, and get CTAs in proportion.
inline std::vector<Place> repeated_starts(const TileRun& run, Pattern pattern) {
  std::vector<Place> starts, own;
  for (int first = 0; first < run.work_tiles; first += pattern.tiles) {
    const int tiles = std::min(pattern.tiles, run.work_tiles - first);
    if (first == 0 || tiles < pattern.tiles) {
      own = plan_starts({{tiles, run.stages, run.tile_tokens}},
                        ceil_div(int64_t(tiles) * pattern.ctas, pattern.tiles));
      own.pop_back();
    }
    for (const Place& start : own) starts.push_back({first + start.work_tile, start.stage});
  }
  starts.push_back({run.work_tiles, 0});
  return starts;
}

// Planning takes about as long as a launch, and a model repeats a few sizes.
template <class Key, class Plan>
const auto& remembered(const Key& key, Plan plan) {
  thread_local std::map<Key, decltype(plan())> known;
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() > 1024) known.clear();
  return known[key] = plan();
}

}  // namespace nvfp4::sm90a
