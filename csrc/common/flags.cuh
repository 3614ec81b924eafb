// Flags in a workspace, by which one CTA tells another that its sums are in L2.
//
// Clearing them first would cost a launch. So a raised flag is 64 bits that no arithmetic makes,
// which fresh memory will not hold, and its one reader lowers it again.
#pragma once

#include <cstdint>

namespace nvfp4 {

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
  static constexpr uint64_t kRaised = 0x7FA3'5C91'FF96'E24D;  // two signalling NaNs
  unsigned long long bits_;
};

}  // namespace nvfp4
