// One batched product on the wgmma kernel (kernel.cuh), with its stages spread evenly over the SMs
// (spread.h).
#include "sm90a/dense_schedule.cuh"

namespace nvfp4 {

using namespace sm90a;

void linear_wgmma_spread(const LinearParams& p, const GroupedWgmmaConfig& config,
                         cudaStream_t stream) {
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const WgmmaConfig tile{config.tile_tokens};
  const SpreadSchedule schedule(make_problem(p, tile), config);
  launch_schedule<OrderedReader>(schedule, schedule.spread.ctas, tile, stream);
}

static void launch_call(const LinearParams& p, const Call& call) {
  linear_wgmma_spread(p, {call.config<1>()[0], call.workspace, call.workspace_bytes}, call.stream);
}
const Registered<LinearParams> kRegistered("wgmma_spread", launch_call);

}  // namespace nvfp4
