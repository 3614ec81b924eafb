// Where codes and scales are. In both layouts a scale's address is a row part plus a column part.
#pragma once

#include "params.h"

namespace nvfp4 {

// In the blocked layout: from a row to the next within 32, and from four blocks to the next four.
constexpr int kBlockedRowStride = 16;
constexpr int kBlockedQuadStride = 512;

NVFP4_ANYWHERE inline const uint8_t* code_row(const Fp4Matrix& matrix, int64_t batch, int64_t row) {
  return matrix.codes + batch * matrix.batch_stride + row * matrix.row_stride;
}

NVFP4_ANYWHERE inline const uint8_t* scale_row(const Fp4Matrix& matrix, int64_t batch,
                                               int64_t row) {
  const uint8_t* scales = matrix.scales + batch * matrix.scale_batch_stride;
  if (matrix.scale_layout == ScaleLayout::kLinear) return scales + row * matrix.scale_row_stride;
  return scales + (row >> 7) * matrix.scale_row_stride + (row & 31) * kBlockedRowStride +
         (row >> 5 & 3) * 4;
}

// Four neighbouring scales of a row, a quad, are contiguous in both layouts.
NVFP4_ANYWHERE inline int scale_quad_stride(const Fp4Matrix& matrix) {
  return matrix.scale_layout == ScaleLayout::kLinear ? 4 : kBlockedQuadStride;
}

NVFP4_ANYWHERE inline int64_t scale_column(const Fp4Matrix& matrix, int block) {
  return int64_t(block >> 2) * scale_quad_stride(matrix) + (block & 3);
}

}  // namespace nvfp4
