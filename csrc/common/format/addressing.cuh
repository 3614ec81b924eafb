// What the alignment of codes and scales allows their copies.
#pragma once

#include "common/error.h"
#include "common/format/addresses.h"
#include "common/math.h"
#include "params.h"

namespace nvfp4 {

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
