// A circular queue of shared-memory slots between a producer and consumer warps.
#pragma once

#include "common/tma.cuh"

namespace nvfp4 {

constexpr int kMaxSlots = 8;

struct alignas(128) PipeBarriers {
  Barrier full[kMaxSlots];
  Barrier empty[kMaxSlots];

  // Called by every warp, ahead of a barrier. Warps share the work, not lanes: those would set up
  // their barriers one after another, at 30 ns each.
  __device__ void init(int slots, int producer_arrivals, int consumer_arrivals) {
#pragma unroll 1
    for (int slot = warp_index(); slot < slots; slot += blockDim.x / 32) {
      if (!elect_one()) continue;
      full[slot].init(producer_arrivals);
      empty[slot].init(consumer_arrivals);
      publish_barriers();
    }
  }
};

// One thread's place in the queue. A thread either only produces or only consumes.
class Pipe {
 public:
  __device__ Pipe(PipeBarriers& barriers, uint8_t* slots, int slot_bytes, int count)
      : barriers_(barriers), slots_(slots), slot_bytes_(slot_bytes), count_(count) {}

  __device__ uint8_t* wait_until_free() {
    barriers_.empty[index_].wait(parity_ ^ 1);
    return slots_ + index_ * slot_bytes_;
  }

  __device__ Barrier& full_barrier() { return barriers_.full[index_]; }

  __device__ const uint8_t* wait_until_full() {
    barriers_.full[index_].wait(parity_);
    return slots_ + index_ * slot_bytes_;
  }

  // Called by every consumer thread. If TMA fills the slot and the thread has read it with ordinary
  // loads, fence_async_proxy() must come first, or the refill can overtake the loads. One lane
  // could arrive for its warp, but racecheck cannot follow that.
  __device__ void release() { barriers_.empty[index_].arrive(); }

  // One arrival for the warp, for a slot that only wgmma reads.
  __device__ void release_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) release();
  }

  __device__ Barrier& empty_barrier() { return barriers_.empty[index_]; }

  __device__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  PipeBarriers& barriers_;
  uint8_t* slots_;
  int slot_bytes_;
  int count_;
  int index_ = 0;
  int parity_ = 0;
};

}  // namespace nvfp4
