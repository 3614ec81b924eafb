// One batched product on the wgmma kernel (kernel.cuh).
#include "sm90a/linear_wgmma.h"

#include "sm90a/kernel.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

struct DenseSchedule {
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.works(); }
  __device__ Work work(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

}  // namespace

void linear_wgmma(const LinearParams& p, const WgmmaConfig& config, cudaStream_t stream) {
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  const Problem problem = make_problem(p, config);
  const DenseSchedule schedule{problem, TileOrder(problem)};
  const int works = schedule.order.works();
  if (p.x.type == FloatType::kFloat16) {
    launch_schedule<FloatType::kFloat16>(schedule, works, config, stream);
  } else {
    launch_schedule<FloatType::kBFloat16>(schedule, works, config, stream);
  }
}

int wgmma_cluster_capacity(int size) {
  require(size >= 1 && size <= kMaxSplits, "a cluster has 1 to 8 CTAs");
  const DeviceInfo& device = current_device();
  if (size == 1) return device.sm_count;
  static std::atomic<int> known[kMaxDevices][kMaxSplits];
  int capacity = known[device.index][size - 1];
  if (capacity == 0) {
    // Every tile's kernel takes a whole SM, so any of them gives the answer.
    constexpr auto kKernel = wgmma_kernel<FloatType::kBFloat16, 32, DenseSchedule>;
    allow_all_shared_memory<kKernel>(device);
    const LaunchConfig config(
        {unsigned(size), kThreads, device.shared_bytes_per_cta, unsigned(size)}, nullptr, false);
    check_cuda(cudaOccupancyMaxActiveClusters(&capacity, kKernel, &config), "counting clusters");
    known[device.index][size - 1] = capacity;
  }
  return capacity;
}

}  // namespace nvfp4
