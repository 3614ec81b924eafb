// The scales of a weight whose rows are summed over, as in a layer's backward pass.
//
// Row scales cannot wait for the epilogue, so they go into the block scales: as shares of the
// largest, which float16 can hold. Where they are all equal, no weight is rounded.
#pragma once

#include <cfloat>
#include <climits>

#include "common/epilogue/values.cuh"
#include "common/format/dequantizers.cuh"

namespace nvfp4 {

// The bits of the largest magnitude in this thread's share of `count` row scales. Never 0, and a
// NaN if any is.
template <int kThreads>
__device__ uint32_t largest_own_row_scale(const RowValues& row_scales, int batch, int count) {
  constexpr int kLoads = 16;
  const int rows = row_scales.row_stride ? count : 1;
  uint32_t bits = __float_as_uint(FLT_MIN);
#pragma unroll 1
  for (int first = threadIdx.x; first < rows; first += kLoads * kThreads) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const float scale = read_scale(row_scales, batch, min(first + i * kThreads, rows - 1));
      bits = max(bits, __float_as_uint(scale) & INT_MAX);
    }
  }
  return bits;
}

// Four blocks of two neighbouring rows.
struct ScaleQuads {
  uint32_t quads[2] = {};
  float row_scales[2] = {};

  // The two scales of a block, for ShuffledDequantizer. `reciprocal` is of the largest row scale.
  template <FloatType kType>
  __device__ uint32_t pair(int block, float reciprocal) const {
    using Dequantizer = ShuffledDequantizer<kType>;
    constexpr float kEnlargement = 1 / (Dequantizer::kRescale * Dequantizer::kCodeUnit);
    const auto scaled = [&](int row) {
      const float2 two = __half22float2(scale_pair(quads[row] >> block / 2 * 16));
      return (block % 2 ? two.y : two.x) * (row_scales[row] * reciprocal * kEnlargement);
    };
    return round_pair(kType, scaled(0), scaled(1));
  }
};

}  // namespace nvfp4
