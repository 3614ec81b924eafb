// What the TMA kernels share about reading an NVFP4 matrix in place.
#pragma once

#include "common/addressing.cuh"
#include "common/math.h"
#include "common/tma.cuh"

namespace nvfp4 {

inline CUtensorMap map_codes(const Fp4Matrix& matrix, int64_t rows, int64_t k, int64_t batches,
                             int box_bytes, int box_rows,
                             CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE) {
  require(k > 0 && k % 64 == 0 && k <= 1 << 30 && rows <= 1 << 30,
          "the TMA kernels need K to be a multiple of 64, and sizes up to 2^30");
  require(aligned_to(16, matrix.codes, matrix.row_stride, matrix.batch_stride) &&
              aligned_to(4, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride),
          "the TMA kernels need codes aligned to 16 bytes and scales to 4");
  return make_tensor_map(
      {matrix.codes, k / 2, rows, batches, matrix.row_stride, matrix.batch_stride}, box_bytes,
      box_rows, swizzle);
}

// Whether 16 scales of a row can be copied at once, and not just four.
inline bool allows_wide_scales(const Fp4Matrix& matrix, int64_t k) {
  return matrix.scale_layout == ScaleLayout::kLinear &&
         aligned_to(16, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride, k / 16);
}

// The first `threads` threads bring some rows, from k_begin to k_end, into L2. That is safe
// while earlier kernels still run: L2 sees their writes.
__device__ inline void prefetch_rows(const Fp4Matrix& matrix, int batch, int first_row, int rows,
                                     int k_begin, int k_end, int threads) {
  const int k = k_end - k_begin;
  const bool linear = matrix.scale_layout == ScaleLayout::kLinear;
  const int step = linear ? 64 : 4;
  for (int row = first_row + threadIdx.x / 4; row < first_row + rows; row += threads / 4) {
    if (threadIdx.x % 4 == 0) prefetch_range(code_row(matrix, batch, row) + k_begin / 2, k / 2);
    if (!linear && row % 8 != 0) continue;  // eight rows' blocked scales share their lines
    const uint8_t* scales = scale_row(matrix, batch, row);
    for (int block = threadIdx.x % 4 * step; block < k / kBlockSize; block += 4 * step) {
      prefetch_to_l2(scales + scale_column(matrix, k_begin / kBlockSize + block));
    }
  }
}

}  // namespace nvfp4
