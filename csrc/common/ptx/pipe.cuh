// A circular queue of shared-memory slots between a producer and consumer warps.
#pragma once

#include "common/ptx/tma.cuh"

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
  __device__ Pipe(PipeBarriers& barriers, uint8_t* slots, int slot_bytes, int count,
                  int lead = kMaxSlots)
      : barriers_(barriers), slots_(slots), slot_bytes_(slot_bytes), count_(count), lead_(lead) {}

  __device__ int index() const { return index_; }
  __device__ int parity() const { return parity_; }
  __device__ int slot_bytes() const { return slot_bytes_; }
  __device__ uint8_t* slot() const { return slots_ + index_ * slot_bytes_; }

  __device__ uint8_t* wait_until_free() {
    barriers_.empty[index_].wait(parity_ ^ 1);
    return slot();
  }

  // For producers. The first time round, only `lead` slots may be on their way at once.
  __device__ void keep_lead() {
    __builtin_assume(index_ < kMaxSlots);  // so that a pipe with no lead has no test
    if (index_ >= lead_) barriers_.full[index_ - lead_].wait(0);
  }

  __device__ Barrier& full_barrier() { return barriers_.full[index_]; }

  __device__ const uint8_t* wait_until_full() {
    barriers_.full[index_].wait(parity_);
    return slot();
  }

  // Called by every consumer thread. One lane could arrive for its warp, but racecheck cannot
  // follow that.
  __device__ void release() { barriers_.empty[index_].arrive(); }

  // For a slot that TMA fills, whose refill could overtake loads that are still queued. `loaded`
  // depends on all of them, and the barrier's address on it, since threadIdx.y is a 0 that the
  // assembler cannot see through. A fence would take up to 3% of the ring's time.
  __device__ Barrier& empty_barrier_after(uint32_t loaded, uint32_t zero = threadIdx.y) {
    return (&empty_barrier())[loaded & zero];
  }

  __device__ Barrier& empty_barrier() { return empty_barrier(index_); }
  __device__ Barrier& empty_barrier(int index) { return barriers_.empty[index]; }

  __device__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      parity_ ^= 1;
      lead_ = kMaxSlots;
    }
  }

  // For a consumer that has not released these, and takes them again.
  __device__ void go_back(int slots) {
    if ((index_ -= slots) < 0) {
      index_ += count_;
      parity_ ^= 1;
    }
  }

 private:
  PipeBarriers& barriers_;
  uint8_t* slots_;
  int slot_bytes_;
  int count_;
  int lead_;
  int index_ = 0;
  int parity_ = 0;
};

}  // namespace nvfp4
