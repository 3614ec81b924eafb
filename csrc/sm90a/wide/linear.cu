// One batched product on the wide kernel (kernel.cuh).
#include "sm90a/schedule/dense.cuh"
#include "sm90a/wide/kernel.cuh"
#include "sm90a/wide/variants.h"

namespace nvfp4::sm90a {

static void launch(const LinearParams& p, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  if (config.order != TokenOrder::kNatural) return launch_shuffled(p, config, call);
  if (config.stream_k) return launch_stream_k(p, config, call);
  const Problem problem = make_problem(p, config);
  launch_schedule<OrderedReader>(DenseSchedule{problem, TileOrder(problem)}, config, call.stream);
}

const Registered<LinearParams> kRegistered("wgmma", launch);

int cluster_capacity(int size) {
  require(size >= 1 && size <= kMaxSplits, "a cluster has 1 to 8 CTAs");
  const DeviceInfo& device = current_device();
  if (size == 1) return device.sm_count;
  // Every tile's kernel takes a whole SM, so any of them gives the answer.
  constexpr auto kKernel =
      wgmma_kernel<OrderedReader<FloatType::kBFloat16, false>, 64, DenseSchedule>;
  allow_all_shared_memory<kKernel>(device);
  const LaunchConfig config({unsigned(size), kThreads, device.shared_bytes_per_cta, unsigned(size)},
                            nullptr, false);
  int capacity;
  check_cuda(cudaOccupancyMaxActiveClusters(&capacity, kKernel, &config), "counting clusters");
  return capacity;
}

}  // namespace nvfp4::sm90a
