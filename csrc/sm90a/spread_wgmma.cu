// One batched product on the wgmma kernel (kernel.cuh), with its stages spread evenly over the SMs
// (spread.h). A kernel of one CTA goes ahead, and clears the flags.
#include "sm90a/dense_schedule.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

__global__ void clear_flags_kernel(uint4* flags) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  flags[threadIdx.x] = {};
}

}  // namespace

void linear_wgmma_spread(const LinearParams& p, const GroupedWgmmaConfig& config,
                         cudaStream_t stream) {
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const WgmmaConfig tile{config.tile_tokens};
  // A CTA that shared its SM with the first kernel would start late.
  const int ctas = std::max(current_device().sm_count - 1, 1);
  const SpreadSchedule schedule(make_problem(p, tile), ctas, config);
  launch_dependent<clear_flags_kernel>({1, kSpreadFlagBytes / sizeof(uint4)}, stream,
                                       static_cast<uint4*>(config.workspace));
  launch_schedule<OrderedReader>(schedule, schedule.spread.ctas, tile, stream);
}

static void launch_call(const LinearParams& p, const Call& call) {
  linear_wgmma_spread(p, {call.config<1>()[0], call.workspace, call.workspace_bytes}, call.stream);
}
const Registered<LinearParams> kRegistered("wgmma_spread", launch_call);

}  // namespace nvfp4
