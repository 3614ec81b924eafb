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

  SpreadSchedule(const Problem& whole, const GroupedWgmmaConfig& config)
      : DenseSchedule{whole, TileOrder(whole)} {
    const WorkRun run{order.works(), int(ceil_div(whole.params.k, kStageK)), whole.tile_tokens};
    // CTAs that cut every Work alike share their tokens through L2, which is worth a few idle SMs.
    const int sms = current_device().sm_count, idle = sms % order.works();
    spread = make_spread({run}, idle <= sms / 32 ? sms - idle : sms, config);
  }
};

}  // namespace nvfp4::sm90a
