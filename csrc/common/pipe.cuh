// A circular queue of shared-memory slots between a producer and consumer warps.
#pragma once

#include "common/tma.cuh"

namespace nvfp4 {

constexpr int kMaxSlots = 16;

struct PipeBarriers {
  Barrier full[kMaxSlots];
  Barrier empty[kMaxSlots];

  // Called by the CTA's first warp, ahead of a barrier.
  __device__ void init(int producer_arrivals, int consumer_warps) {
    if (threadIdx.x < kMaxSlots) {
      full[threadIdx.x].init(producer_arrivals);
      empty[threadIdx.x].init(consumer_warps);
      fence_async_proxy();
    }
  }
};

// One thread's place in the queue. A thread either only produces or only consumes.
template <class Slot>
class Pipe {
 public:
  __device__ Pipe(PipeBarriers& barriers, Slot* slots, int count)
      : barriers_(barriers), slots_(slots), count_(count) {}

  __device__ Slot& wait_until_free() {
    barriers_.empty[index_].wait(parity_ ^ 1);
    return slots_[index_];
  }

  __device__ Barrier& full_barrier() { return barriers_.full[index_]; }

  __device__ const Slot& wait_until_full() {
    barriers_.full[index_].wait(parity_);
    return slots_[index_];
  }

  // Called by a whole warp. If TMA fills the slot and the warp has read it with ordinary loads,
  // fence_async_proxy() must come first, or the refill can overtake the loads.
  __device__ void release() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barriers_.empty[index_].arrive();
  }

  __device__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  PipeBarriers& barriers_;
  Slot* slots_;
  int count_;
  int index_ = 0;
  int parity_ = 0;
};

}  // namespace nvfp4
