// Where codes and scales are. In both layouts a scale's address is a row part plus a column part.
#pragma once

#include "params.h"

namespace nvfp4 {

__device__ inline const uint8_t* code_row(const Fp4Matrix& matrix, int64_t batch, int64_t row) {
  return matrix.codes + batch * matrix.batch_stride + row * matrix.row_stride;
}

__device__ inline const uint8_t* scale_row(const Fp4Matrix& matrix, int64_t batch, int64_t row) {
  const uint8_t* scales = matrix.scales + batch * matrix.scale_batch_stride;
  if (matrix.scale_layout == ScaleLayout::kLinear) return scales + row * matrix.scale_row_stride;
  return scales + (row >> 7) * matrix.scale_row_stride + (row & 31) * 16 + (row >> 5 & 3) * 4;
}

// Four neighbouring scales of a row, a quad, are contiguous in both layouts.
__device__ inline int scale_quad_stride(const Fp4Matrix& matrix) {
  return matrix.scale_layout == ScaleLayout::kLinear ? 4 : 512;
}

__device__ inline int64_t scale_column(const Fp4Matrix& matrix, int block) {
  return int64_t(block >> 2) * scale_quad_stride(matrix) + (block & 3);
}

}  // namespace nvfp4
