// The Works of one batched product, for the wgmma kernel (kernel.cuh).
#pragma once

#include "sm90a/kernel.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.works(); }
  __device__ Work work(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

template <class Schedule>
void launch_dense(const Schedule& schedule, int works, const WgmmaConfig& config,
                  cudaStream_t stream) {
  if (schedule.problem.params.x.type == FloatType::kFloat16) {
    launch_schedule<FloatType::kFloat16>(schedule, works, config, stream);
  } else {
    launch_schedule<FloatType::kBFloat16>(schedule, works, config, stream);
  }
}

}  // namespace nvfp4::sm90a
