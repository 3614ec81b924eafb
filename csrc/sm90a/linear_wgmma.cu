// One batched product on the wgmma kernel (kernel.cuh).
#include "sm90a/linear_wgmma.h"

#include "sm90a/dense_schedule.cuh"

namespace nvfp4 {

using namespace sm90a;

void linear_wgmma(const LinearParams& p, const WgmmaConfig& config, cudaStream_t stream) {
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const Problem problem = make_problem(p, config);
  const DenseSchedule schedule{problem, TileOrder(problem)};
  launch_schedule<OrderedReader>(schedule, schedule.order.works(), config, stream);
}

int wgmma_cluster_capacity(int size) {
  require(size >= 1 && size <= kMaxSplits, "a cluster has 1 to 8 CTAs");
  const DeviceInfo& device = current_device();
  if (size == 1) return device.sm_count;
  static std::atomic<int> known[kMaxDevices][kMaxSplits];
  int capacity = known[device.index][size - 1];
  if (capacity == 0) {
    // Every tile's kernel takes a whole SM, so any of them gives the answer.
    constexpr auto kKernel =
        wgmma_kernel<OrderedReader<FloatType::kBFloat16, false>, 64, DenseSchedule>;
    allow_all_shared_memory<kKernel>(device);
    const LaunchConfig config(
        {unsigned(size), kThreads, device.shared_bytes_per_cta, unsigned(size)}, nullptr, false);
    check_cuda(cudaOccupancyMaxActiveClusters(&capacity, kKernel, &config), "counting clusters");
    known[device.index][size - 1] = capacity;
  }
  return capacity;
}

static void launch_call(const LinearParams& p, const Call& call) {
  const auto [tile_tokens, splits] = call.config<2>();
  linear_wgmma(p, {tile_tokens, splits}, call.stream);
}
const Registered<LinearParams> kRegistered("wgmma", launch_call);

}  // namespace nvfp4
