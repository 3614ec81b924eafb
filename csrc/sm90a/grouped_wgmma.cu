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
  static constexpr Terms kTerms = Terms::kOfGroups;
  static constexpr bool kAligned = false;
  struct Shared {};

  GroupList<Group> list;
  Spread spread;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return list.size(); }
  __device__ bool static_weight() const { return false; }

  __device__ Work work(const Shared&, int index) const {
    const Group& group = list.find(index);
    return group.order(group.problem, index);
  }
};

// For shuffled tokens, whose K is never odd. Groups' tiles are short, so the tests for that at the
// start of each would cost them 5%.
struct AlignedGroupSchedule : GroupSchedule {
  static constexpr bool kAligned = true;
};

}  // namespace

void grouped_wgmma(const std::vector<LinearParams>& groups, const GroupedWgmmaConfig& config,
                   cudaStream_t stream) {
  require(config.tile_tokens > 0, "invalid configuration for the wgmma kernel");
  std::vector<Problem> problems;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "groups take x in bfloat16");
    check_terms(p, GroupSchedule::kTerms);
    if (p.tokens == 0 || p.n == 0 || p.batches == 0) continue;
    problems.push_back(
        make_problem(p, {tile_that_holds(even_share(p.tokens, config.tile_tokens))}));
  }
  if (problems.empty()) return;
  const auto size = [](const Problem* x) { return std::pair(x->tile_tokens, x->params.k); };
  std::vector<const Problem*> sorted;
  for (const Problem& problem : problems) sorted.push_back(&problem);
  std::stable_sort(sorted.begin(), sorted.end(), [&](auto a, auto b) { return size(a) > size(b); });

  AlignedGroupSchedule schedule;
  std::vector<WorkRun> runs;
  int token_bytes = 0;
  for (const Problem* problem : sorted) {
    const TileOrder order(*problem);
    const int works = order.works();
    schedule.list.add({*problem, order}, works);
    runs.push_back({works, int(ceil_div(problem->params.k, kStageK)), problem->tile_tokens});
    token_bytes = std::max(token_bytes, slot_bytes(problem->tile_tokens));
  }
  const int largest = sorted[0]->tile_tokens;
  if (config.workspace) schedule.spread = make_spread(runs, current_device().sm_count, config);
  const int works = config.workspace ? schedule.spread.ctas : schedule.list.size();
  if (!config.shuffled) {
    return launch_tiles<OrderedReader<FloatType::kBFloat16, false>, kOwnTile, GroupSchedule>(
        schedule, works, {largest}, token_bytes, stream);
  }
  require(std::all_of(sorted.begin(), sorted.end(), [](auto x) { return x->forms.is_aligned(); }),
          "shuffled tokens need K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  launch_tiles<ShuffledReader<FloatType::kBFloat16, true>, kOwnTile>(schedule, works, {largest},
                                                                     token_bytes, stream);
}

// A workspace makes it spread.
static void launch_call(const std::vector<LinearParams>& p, const Call& call) {
  const auto [tile_tokens, shuffled] = call.config<2>();
  grouped_wgmma(p, {tile_tokens, call.workspace, call.workspace_bytes, shuffled != 0}, call.stream);
}
const Registered<std::vector<LinearParams>> kRegistered("wgmma", launch_call);

}  // namespace nvfp4
