// Several products in one launch of the wgmma kernel (kernel.cuh): their Works, group after group,
// the largest first. Each group's tokens are cut evenly, into the smallest tiles that hold them.
#include <vector>

#include "common/groups.cuh"
#include "sm90a/kernel.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

struct GroupSchedule {
  struct Group {
    Problem problem;
    TileOrder order;
  };
  struct Shared {};

  GroupList<Group> list;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return list.size(); }
  __device__ bool static_weight() const { return false; }

  __device__ Work work(const Shared&, int index) const {
    const Group& group = list.find(index);
    return group.order(group.problem, index);
  }
};

}  // namespace

void grouped_wgmma(const std::vector<LinearParams>& groups, const WgmmaConfig& config,
                   cudaStream_t stream) {
  require(config.tile_tokens > 0, "invalid configuration for the wgmma kernel");
  std::vector<Problem> problems;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "grouped products take x in bfloat16");
    if (p.tokens == 0 || p.n == 0 || p.batches == 0) continue;
    const int tokens = ceil_div(p.tokens, ceil_div(p.tokens, config.tile_tokens));
    problems.push_back(make_problem(p, {tile_that_holds(tokens), config.splits}));
  }
  const auto cost = [](const Problem& x) { return std::pair(x.tile_tokens, x.params.k); };
  std::vector<const Problem*> sorted;
  for (const Problem& problem : problems) sorted.push_back(&problem);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [&](auto a, auto b) { return cost(*a) > cost(*b); });

  GroupSchedule schedule;
  WgmmaConfig largest{0, config.splits};
  int token_bytes = 0;
  for (const Problem* problem : sorted) {
    const TileOrder order = TileOrder::of(*problem);
    schedule.list.add({*problem, order},
                      problem->params.batches * order.row_tiles * order.token_tiles);
    largest.tile_tokens = std::max(largest.tile_tokens, problem->tile_tokens);
    token_bytes = std::max(token_bytes, slot_bytes(problem->tile_tokens));
  }
  if (!sorted.empty())
    launch_tiles<FloatType::kBFloat16, kOwnTile>(schedule, schedule.list.size(), largest,
                                                 token_bytes, stream);
}

}  // namespace nvfp4
