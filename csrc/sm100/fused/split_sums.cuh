// How the CTAs that split a tile's K add their sums.
//
// Each warp leaves its sums of 32 rows in L2, and counts itself in. The last to do so adds them all
// in a fixed order, so none waits for another and the bits never vary. Zeroing the counters would
// cost a launch. So a count stands under a mark that fresh memory will not hold, and the last warp
// takes the mark away again.
#pragma once

#include "common/math.h"
#include "common/ptx/sm80.cuh"
#include "params.h"

namespace nvfp4::sm100 {

constexpr int kPassTokens = 64;

class SplitSums {
 public:
  __host__ __device__ SplitSums(const PackedParams& p, int splits, uint8_t* workspace)
      : pitch_(ceil_div(p.n, 32) * 32),
        tokens_(p.tokens),
        splits_(splits),
        counters_(reinterpret_cast<unsigned long long*>(workspace)) {}

  int64_t bytes() const { return 8 * counters() + sizeof(float) * splits_ * tokens_ * pitch_; }

  // For a whole warp. Returns whether it was the last, and then `sums` holds the totals.
  __device__ bool add(int split, int token, int row, float (&sums)[kPassTokens]) const {
    float* parts = reinterpret_cast<float*>(counters_ + counters()) + token * pitch_ + row;
    const int wanted = tokens_ - token;
#pragma unroll
    for (int i = 0; i < kPassTokens; ++i) {
      if (i < wanted) __stcg(parts + (split * tokens_ + i) * pitch_, sums[i]);
      sums[i] = 0;
    }
    __threadfence();
    __syncwarp();
    const bool is_last =
        threadIdx.x % 32 == 0 && arrive(counters_ + (token / kPassTokens * pitch_ + row) / 32);
    if (!__any_sync(kWholeWarp, is_last)) return false;
    __syncwarp();
    __threadfence();
#pragma unroll 1
    for (int other = 0; other < splits_; ++other, parts += tokens_ * pitch_) {
#pragma unroll
      for (int i = 0; i < kPassTokens; ++i)
        sums[i] += i < wanted ? __uint_as_float(load_afresh<4>(parts + i * pitch_)) : 0;
    }
    return true;
  }

 private:
  static constexpr unsigned long long kMark = 0x7FA5'3C19'FF9B'6200;  // two signalling NaNs

  __host__ __device__ int64_t counters() const {
    return ceil_div(tokens_, kPassTokens) * (pitch_ / 32);
  }

  __device__ bool arrive(unsigned long long* counter) const {
    for (unsigned long long guess = 0;;) {
      const int count = (guess >> 8 == kMark >> 8 ? guess & 0xFF : 0) + 1;
      const unsigned long long found =
          atomicCAS(counter, guess, count < splits_ ? kMark + count : 0);
      if (found == guess) return count >= splits_;
      guess = found;
    }
  }

  int64_t pitch_;
  int64_t tokens_;
  int splits_;
  unsigned long long* counters_;
};

}  // namespace nvfp4::sm100
