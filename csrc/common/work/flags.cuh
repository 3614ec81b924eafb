// Flags in a workspace, by which one CTA tells another that its sums are in L2.
//
// Clearing them first would cost a launch. So a raised flag is 64 bits that no arithmetic makes,
// which fresh memory will not hold, and its one reader lowers it again.
#pragma once

#include <cstdint>

#include "common/ptx/sm80.cuh"

namespace nvfp4 {

constexpr uint64_t kRaised = 0x7FA3'5C91'FF96'E24D;  // two signalling NaNs

class Flag {
 public:
  __device__ void raise() {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&bits_), "l"(kRaised) : "memory");
  }

  __device__ bool is_raised() const {
    uint64_t seen;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(&bits_) : "memory");
    return seen == kRaised;
  }

  __device__ void lower() { __stcg(&bits_, 0); }

 private:
  unsigned long long bits_;
};

// Two sums with a flag of their own, so that neither side needs a fence. The 16 bytes move as one:
// these accesses assemble as PTX's atomic ones of type .b128 do, which CUDA 12.1 lacks.
struct alignas(16) FlaggedPair {
  float2 sums;
  uint64_t flag;

  __device__ void send(float2 values) { store(bit_cast<uint64_t>(values), kRaised); }
  __device__ void clear() { store(0, 0); }

  __device__ FlaggedPair look() const {
    uint64_t values, seen;
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(values), "=l"(seen)
                 : "l"(this)
                 : "memory");
    return {bit_cast<float2>(values), seen};
  }

 private:
  __device__ void store(uint64_t values, uint64_t bits) {
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(this), "l"(values), "l"(bits)
                 : "memory");
  }
};

}  // namespace nvfp4
