// What the TMA kernels share about reading an NVFP4 matrix in place.
#pragma once

#include "common/addressing.cuh"
#include "common/math.h"
#include "common/tma.cuh"

namespace nvfp4 {

// For wide codes (CopyForms).
inline CUtensorMap map_codes(const Fp4Matrix& matrix, int64_t rows, int64_t k, int64_t batches,
                             int box_bytes, int box_rows,
                             CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE) {
  require(rows <= 1 << 30, "TMA takes at most 2^30 rows of codes");
  return make_tensor_map(
      {matrix.codes, k / 2, rows, batches, matrix.row_stride, matrix.batch_stride}, box_bytes,
      box_rows, swizzle);
}

// The first `threads` threads bring some rows, from k_begin to k_end, into L2. That is safe
// while earlier kernels still run: L2 sees their writes. kSkewed codes are aligned only to 8 bytes.
template <bool kSkewed>
__device__ void prefetch_rows(const Fp4Matrix& matrix, int batch, int first_row, int rows,
                              int k_begin, int k_end, int threads) {
  const int k = k_end - k_begin;
  const bool linear = matrix.scale_layout == ScaleLayout::kLinear;
  const int step = linear ? 64 : 4;
  for (int row = first_row + threadIdx.x / 4; row < first_row + rows; row += threads / 4) {
    const uint8_t* codes = code_row(matrix, batch, row) + k_begin / 2;
    const int skew = kSkewed ? uintptr_t(codes) % 16 : 0;
    if (threadIdx.x % 4 == 0) prefetch_range(codes - skew, kSkewed ? (k / 2 + 8) & ~15 : k / 2);
    if (!linear && row % 8 != 0) continue;  // eight rows' blocked scales share their lines
    const uint8_t* scales = scale_row(matrix, batch, row);
    for (int block = threadIdx.x % 4 * step; block < k / kBlockSize; block += 4 * step) {
      prefetch_to_l2(scales + scale_column(matrix, k_begin / kBlockSize + block));
    }
  }
}

}  // namespace nvfp4
