// Several products in one launch of the wgmma kernel (kernel.cuh): their Works, group after group.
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
  GroupSchedule schedule;
  for (const LinearParams& p : groups) {
    require(p.x.type == FloatType::kBFloat16, "grouped products take x in bfloat16");
    if (p.tokens == 0 || p.n == 0 || p.batches == 0) continue;
    const Problem problem = make_problem(p, config);
    const TileOrder order = TileOrder::of(p, config);
    schedule.list.add({problem, order}, p.batches * order.row_tiles * order.token_tiles);
  }
  if (schedule.list.size() > 0)
    launch_schedule<FloatType::kBFloat16>(schedule, schedule.list.size(), config, stream);
}

}  // namespace nvfp4
