// Split K across a cluster, for Hopper and later.
//
// The CTAs along the grid's x are a cluster, and each takes a part of K. They send their sums
// straight into the owner's shared memory, which adds them in rank order: there is no scratch
// buffer and no atomic, so the bits never vary.
#pragma once

#include "common/tma.cuh"

namespace nvfp4 {

constexpr int kMaxSplits = 8;

__device__ inline int split_count() { return gridDim.x; }
__device__ inline int split_rank() { return blockIdx.x; }

// Counts the bytes that other CTAs have sent. It serves once a launch.
class Inbox {
 public:
  // Called by every thread at the start, ahead of a barrier.
  __device__ void open() {
    if (split_count() == 1) return;
    if (threadIdx.x == 0) {
      arrived_.init(1);
      publish_barriers();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // Called by every thread that sends, before it does. Returns once all inboxes are open.
  __device__ void get_ready(int incoming_bytes) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x == 0) arrived_.arrive_and_expect(incoming_bytes);
  }

  // `slot` is where the value would be in this CTA's own shared memory.
  __device__ void send(int rank, const float* slot, float value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     address_in(rank, shared_address(slot))),
                 "f"(value), "r"(address_in(rank, arrived_.address()))
                 : "memory");
  }

  __device__ void send(int rank, const float4* slot, float4 values) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(address_in(rank, shared_address(slot))),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
        "r"(address_in(rank, arrived_.address()))
        : "memory");
  }

  __device__ void wait() { arrived_.wait(0); }

  // Sends `value` to rank 0, and there returns the sum of all ranks' values. `slots` has room for
  // one value of each other rank, `stride` apart.
  __device__ float sum_in_rank_0(float* slots, int stride, float value) {
    if (split_rank() > 0) {
      send(0, slots + (split_rank() - 1) * stride, value);
      return 0;
    }
    wait();
    for (int other = 0; other < split_count() - 1; ++other) value += slots[other * stride];
    return value;
  }

 private:
  __device__ static uint32_t address_in(int rank, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  Barrier arrived_;
};

}  // namespace nvfp4
