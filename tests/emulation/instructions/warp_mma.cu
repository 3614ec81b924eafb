// SM120's mma.sync.m16n8k64 on e2m1 codes, with four ue4m3 scales for each row and column.
#include "common.cuh"

// Lane 4g + t has k = 8t on in a0, a1 and b0, and k = 32 + 8t on in a2, a3 and b1. The selectors
// say which lanes of its quad hold the scales.
INSTRUCTION float4 mma_nvfp4(uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                             uint32_t b1, float c0, float c1, float c2, float c3, uint32_t a_scales,
                             uint32_t a_selector, uint32_t b_scales, uint32_t b_selector) {
  const uint32_t upper_scales = __shfl_sync(kWholeWarp, a_scales, 2 * a_selector, 4);
  const uint32_t lower_scales = __shfl_sync(kWholeWarp, a_scales, 2 * a_selector + 1, 4);
  const uint32_t column_scales = __shfl_sync(kWholeWarp, b_scales, b_selector, 4);
  float4 sums{c0, c1, c2, c3};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int block = 2 * half + lane_id() % 4 / 2;
    uint32_t upper[4], lower[4], column[4];
    scale_codes(half ? a2 : a0, upper_scales, block, upper);
    scale_codes(half ? a3 : a1, lower_scales, block, lower);
    scale_codes(half ? b1 : b0, column_scales, block, column);
    multiply(sums, upper, lower, column);
    multiply(sums, upper + 2, lower + 2, column + 2);
  }
  return sums;
}
