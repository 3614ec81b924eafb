// Where codes and scales are. In both layouts a scale's address is a row part plus a column part.
#pragma once

#include "common/error.h"
#include "common/math.h"
#include "params.h"

namespace nvfp4 {

// In the blocked layout: from a row to the next within 32, and from four blocks to the next four.
constexpr int kBlockedRowStride = 16;
constexpr int kBlockedQuadStride = 512;

__device__ inline const uint8_t* code_row(const Fp4Matrix& matrix, int64_t batch, int64_t row) {
  return matrix.codes + batch * matrix.batch_stride + row * matrix.row_stride;
}

__device__ inline const uint8_t* scale_row(const Fp4Matrix& matrix, int64_t batch, int64_t row) {
  const uint8_t* scales = matrix.scales + batch * matrix.scale_batch_stride;
  if (matrix.scale_layout == ScaleLayout::kLinear) return scales + row * matrix.scale_row_stride;
  return scales + (row >> 7) * matrix.scale_row_stride + (row & 31) * kBlockedRowStride +
         (row >> 5 & 3) * 4;
}

// Four neighbouring scales of a row, a quad, are contiguous in both layouts.
__device__ inline int scale_quad_stride(const Fp4Matrix& matrix) {
  return matrix.scale_layout == ScaleLayout::kLinear ? 4 : kBlockedQuadStride;
}

__device__ inline int64_t scale_column(const Fp4Matrix& matrix, int block) {
  return int64_t(block >> 2) * scale_quad_stride(matrix) + (block & 3);
}

// How far past a multiple of kBytes a row's linear scales start.
template <int kBytes>
__device__ inline int scale_skew(const Fp4Matrix& matrix, int batch, int row) {
  if (matrix.scale_layout == ScaleLayout::kBlocked) return 0;
  return (unsigned(uintptr_t(matrix.scales)) + batch * unsigned(matrix.scale_batch_stride) +
          row * unsigned(matrix.scale_row_stride)) %
         kBytes;
}

// What a matrix's alignment allows its copies. A K that is no multiple of 64 spoils it.
struct CopyForms {
  bool wide_codes;            // 16 bytes at a time, and not just 8
  bool wide_scales;           // 16 of a row at a time, and not just a word
  bool loose_scales;          // a row's may start or end within a word
  bool skewed_scales;         // and may start there, being linear
  bool paired_codes = false;  // not wide, but mapped two rows at a time (sm90a/mainloop/tiles.cuh)

  CopyForms() = default;

  CopyForms(const Fp4Matrix& matrix, int64_t k) {
    require(k > 0 && k % kBlockSize == 0 && k <= 1 << 30, "K must be a multiple of 16, up to 2^30");
    const auto codes_align = [&](int bytes) {
      return aligned_to(bytes, matrix.codes, matrix.row_stride, matrix.batch_stride, k / 2);
    };
    const auto scales_align = [&](int bytes, int64_t length) {
      return aligned_to(bytes, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride,
                        length);
    };
    const bool linear = matrix.scale_layout == ScaleLayout::kLinear;
    require(codes_align(8) && (linear || scales_align(4, 0)),
            "codes must be aligned to 8 bytes, and blocked scales to 4");
    wide_codes = codes_align(16);
    wide_scales = linear && scales_align(16, k / kBlockSize);
    loose_scales = !scales_align(4, k / kBlockSize);
    skewed_scales = loose_scales && linear;
  }

  __host__ __device__ bool maps_codes() const { return wide_codes | paired_codes; }
  bool is_aligned() const { return wide_codes && !loose_scales; }
};

}  // namespace nvfp4
