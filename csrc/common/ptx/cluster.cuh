// Cooperation within a cluster, for Hopper and later.
//
// To split K, the CTAs along the grid's y are a cluster, and each takes a part. They send their
// sums straight into the owner's shared memory, which adds them in rank order: there is no scratch
// buffer and no atomic, so the bits never vary.
#pragma once

#include "common/ptx/tma.cuh"

namespace nvfp4 {

constexpr int kMaxSplits = 8;

__device__ inline int split_count() { return gridDim.y; }
__device__ inline int split_rank() { return blockIdx.y; }

__device__ inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Every warp arrives once it has set up its barriers, and waits before it touches another CTA's.
// racecheck holds a waiting warp until all the others wait or end. So a producer that could block
// on that warp waits too.
__device__ inline void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void cluster_wait() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Where an address of this CTA's shared memory is in another CTA of the cluster.
__device__ inline uint32_t address_in(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void arrive_in(int rank, Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, barrier.address()))
      : "memory");
}

// load_range to the same place, and the same barrier, in both CTAs of a pair.
__device__ inline void load_range_for_pair(void* to, const void* from, int bytes,
                                           Barrier& barrier) {
#if __CUDA_ARCH__ < 1200  // later GPUs only emulate it, and are never asked to
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address()), "h"(uint16_t{3})
      : "memory");
#endif
}

// Counts the bytes that other CTAs have sent. It serves once a launch.
class Inbox {
 public:
  // Called by every thread at the start, ahead of a barrier.
  __device__ void open() {
    if (split_count() == 1) return;
    if (warp_index() == 0 && elect_one()) {
      arrived_.init(1);
      publish_barriers();
    }
    __syncwarp();
    cluster_arrive();
  }

  // Called by every warp that sends, before it does. Returns once all inboxes are open.
  __device__ void get_ready(int incoming_bytes) {
    cluster_wait();
    if (threadIdx.x == 0) arrived_.arrive_and_expect(incoming_bytes);
  }

  // `slot` is where the value would be in this CTA's own shared memory.
  __device__ void send(int rank, const float2* slot, float2 values) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
            address_in(rank, shared_address(slot))),
        "f"(values.x), "f"(values.y), "r"(address_in(rank, arrived_.address()))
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

  // Called by whole warps. Each `active` thread sends its value to rank 0, and there gets the sum
  // of all ranks' values. `slots` has room for one value of each other rank, `stride` apart.
  template <class T>
  __device__ T sum_in_rank_0(T* slots, int stride, T value, bool active) {
    if (split_rank() > 0) {
      if (active) send(0, slots + (split_rank() - 1) * stride, value);
    } else if (split_count() > 1) {
      wait();
#pragma unroll 1
      for (int other = 0; other < split_count() - 1; ++other) {
        if (active) value = value + slots[other * stride];
      }
    }
    return value;
  }

 private:
  Barrier arrived_;
};

}  // namespace nvfp4
