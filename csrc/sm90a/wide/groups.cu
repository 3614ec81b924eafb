// Several products in one launch of the wide kernel (kernel.cuh): their work tiles, group after
// group, the largest first. Each group's tokens are cut evenly, into the smallest tiles that hold
// them.
#include <vector>

#include "common/work/groups.cuh"
#include "sm90a/wide/kernel.cuh"

namespace nvfp4::sm90a {
namespace {

struct GroupSchedule {
  struct Group {
    Problem problem;
    TileOrder order;
  };
  static constexpr Terms kTerms = Terms::kOfGroups;
  static constexpr bool kAligned = false;
  struct Shared {};

  GroupList<Group> list;
  StreamK stream_k;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return list.size(); }
  __device__ bool static_weight() const { return false; }

  __device__ WorkTile work_tile(const Shared&, int index) const {
    const Group& group = list.find(index);
    return group.order(group.problem, index);
  }
};

// For shuffled tokens, whose K is never odd. Groups' tiles are short, so the tests for that at the
// start of each would cost them 5%.
struct AlignedGroupSchedule : GroupSchedule {
  static constexpr bool kAligned = true;
};

// The configuration's tile is the largest that a group may take.
void launch(const std::vector<LinearParams>& groups, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  require(
      config.tile_tokens > 0 && config.splits == 1 && config.order != TokenOrder::kShuffledByCopy,
      "invalid configuration for the wgmma kernel");
  std::vector<Problem> problems;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "groups take x in bfloat16");
    check_terms(p, GroupSchedule::kTerms);
    problems.push_back(
        make_problem(p, {tile_that_holds(even_share(p.tokens, config.tile_tokens))}));
  }
  const auto size = [](const Problem* x) { return std::pair(x->tile_tokens, x->params.k); };
  std::vector<const Problem*> sorted;
  for (const Problem& problem : problems) sorted.push_back(&problem);
  std::stable_sort(sorted.begin(), sorted.end(), [&](auto a, auto b) { return size(a) > size(b); });

  AlignedGroupSchedule schedule;
  std::vector<TileRun> runs;
  int token_bytes = 0;
  for (const Problem* problem : sorted) {
    const TileOrder order(*problem);
    const int work_tiles = order.work_tiles();
    schedule.list.add({*problem, order}, work_tiles);
    runs.push_back({work_tiles, int(ceil_div(problem->params.k, kStageK)), problem->tile_tokens});
    token_bytes = std::max(token_bytes, slot_bytes(problem->tile_tokens));
  }
  if (config.stream_k) {
    const int ctas = most_stream_k_ctas(), largest = runs[0].tile_tokens;
    const auto& starts = remembered(std::pair(ctas, runs), [&] { return plan_starts(runs, ctas); });
    schedule.stream_k = make_stream_k(starts, largest, call.workspace(stream_k_bytes(largest)));
  }
  const int work_tiles = schedule.list.size();
  if (config.order == TokenOrder::kNatural) {
    return launch_tiles<OrderedReader<FloatType::kBFloat16, false>, kOwnTile, GroupSchedule>(
        schedule, work_tiles, config, token_bytes, call.stream);
  }
  require(std::all_of(sorted.begin(), sorted.end(), [](auto x) { return x->forms.is_aligned(); }),
          "shuffled tokens need K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  launch_tiles<ShuffledReader<FloatType::kBFloat16, true>, kOwnTile>(schedule, work_tiles, config,
                                                                     token_bytes, call.stream);
}

const Registered<std::vector<LinearParams>> kRegistered("wgmma", launch);

}  // namespace
}  // namespace nvfp4::sm90a
