// The Works of one batched product, for the wgmma kernel (kernel.cuh).
#pragma once

#include "sm90a/kernel.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  static constexpr bool kMayGate = true;
  static constexpr bool kAligned = false;
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.works(); }
  __device__ Work work(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

struct SpreadSchedule : DenseSchedule {
  Spread spread;

  SpreadSchedule(const Problem& whole, int ctas, const GroupedWgmmaConfig& config)
      : DenseSchedule{whole, TileOrder(whole)} {
    const WorkRun run{order.works(), int(ceil_div(whole.params.k, kStageK)), whole.tile_tokens};
    spread = make_spread({run}, ctas, config);
  }
};

}  // namespace nvfp4::sm90a
