// Two ways in which the portable kernel's stages get from their copies to their products.
//
// Each has start(), which every thread calls, and which returns whether that thread multiplies.
// Those that do then call take() for each stage, and release() when done with it.
#pragma once

#include "sm80/tiled/stages.cuh"

namespace nvfp4::sm80 {

template <class Shape>
__device__ int slot_after(int slot) {
  return slot + 1 < Shape::kStages ? slot + 1 : 0;
}

// Every thread copies and multiplies, with a barrier for each stage. Large tiles need this: their
// sums leave no registers for more warps.
template <class Shape, class Tiles>
class SharedPipe {
 public:
  __device__ SharedPipe(const Walk<Tiles>& walk, uint8_t* stages)
      : loader_(walk), stages_(kept(int(shared_address(stages)))) {}

  __device__ bool start() {
    loader_.wait_with_prefetch();
#pragma unroll 1
    for (int slot = 0; slot < Shape::kStages - 1; ++slot) fill(slot);
    return true;
  }

  __device__ uint8_t* take() {
    wait_for_committed_copies<Shape::kStages - 2>();
    __syncthreads();
    fill(slot_);
    slot_ = slot_after<Shape>(slot_);
    return static_cast<uint8_t*>(__cvta_shared_to_generic(stages_ + slot_ * Shape::kStageBytes));
  }

  __device__ void release() {}

 private:
  __device__ void fill(int slot) {
    if (loader_.has_more()) loader_.fill(stages_ + slot * Shape::kStageBytes);
    commit_copies();
  }

  StageLoader<Shape, Tiles> loader_;
  const uint32_t stages_;
  int slot_ = Shape::kStages - 1;  // the last one taken
};

// The last warps only copy. The others then run freely, with far fewer instructions. A slot has two
// mbarriers, which say that it is full and that it is free.
template <class Shape, class Tiles>
class ProducerPipe {
 public:
  __device__ ProducerPipe(const Walk<Tiles>& walk, uint8_t* stages)
      : walk_(walk), stages_(kept(int(shared_address(stages)))) {}

  __device__ bool start() {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int slot = 0; slot < Shape::kStages; ++slot) {
        init(barrier(slot), Shape::kCopiers);
        init(barrier(slot) + kFree, Shape::kConsumers);
      }
    }
    __syncthreads();
    if (warp_index() < Shape::kConsumers / 32) {
      wait_for_earlier_kernels();
      return true;
    }
    produce();
    return false;
  }

  __device__ uint8_t* take() {
    while (!has_passed(barrier(slot_), parity_)) {
    }
    return static_cast<uint8_t*>(__cvta_shared_to_generic(stages_ + slot_ * Shape::kStageBytes));
  }

  __device__ void release() {
    asm volatile(
        "{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier(slot_) + kFree)
        : "memory");
    advance();
  }

 private:
  static constexpr int kFree = 8;  // bytes after the slot's other barrier

  __device__ static void init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }

  // Ampere has no form of this that blocks.
  __device__ static bool has_passed(uint32_t barrier, int parity) {
    uint32_t passed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed;
  }

  __device__ uint32_t barrier(int slot) const {
    return stages_ + Shape::kStages * Shape::kStageBytes + 2 * kFree * slot;
  }

  __device__ void advance() {
    slot_ = slot_after<Shape>(slot_);
    parity_ ^= slot_ == 0;
  }

  __device__ void produce() {
    StageLoader<Shape, Tiles> loader(walk_);
    loader.wait_with_prefetch();
#pragma unroll 1
    for (; loader.has_more(); advance()) {
      // Spinning would take turns from the warps that multiply.
      while (!has_passed(barrier(slot_) + kFree, parity_ ^ 1)) __nanosleep(20);
      loader.fill(stages_ + slot_ * Shape::kStageBytes);
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier(slot_))
                   : "memory");
    }
    wait_for_own_copies();
  }

  const Walk<Tiles> walk_;
  const uint32_t stages_;
  int slot_ = 0;
  int parity_ = 0;
};

template <class Shape, class Tiles>
using StagePipe = std::conditional_t<Shape::kProducerWarps == 0, SharedPipe<Shape, Tiles>,
                                     ProducerPipe<Shape, Tiles>>;

}  // namespace nvfp4::sm80
