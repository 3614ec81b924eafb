// What the TMA kernels share about reading an NVFP4 matrix in place.
#pragma once

#include "common/format/addressing.cuh"
#include "common/math.h"
#include "common/ptx/tma.cuh"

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

}  // namespace nvfp4
