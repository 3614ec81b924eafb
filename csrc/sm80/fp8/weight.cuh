// Reading an FP8 weight's codes and scales, with no conversion that Ampere lacks.
#pragma once

#include "common/epilogue/values.cuh"
#include "common/format/dequantizers.cuh"
#include "sm80/fp8/weight.h"

namespace nvfp4 {

// Codes 0 and 1, or 2 and 3, of a word, exactly. Moved into the type's fields, a code is worth a
// power of two of its value, subnormals too.
template <FloatType kType>
__device__ inline uint32_t widen_pair(uint32_t word, int pair) {
  constexpr bool kIsHalf = kType == FloatType::kFloat16;
  constexpr int kShift = kIsHalf ? 7 : 4;
  constexpr uint32_t kMagnitudes = 0x007F007Fu << kShift;
  constexpr uint32_t kFactors = kIsHalf ? 0x5C005C00u : 0x7B807B80u;  // 2^8 or 2^120
  const uint32_t sign_extended = prmt(word, 0, pair == 0 ? 0x9180 : 0xB3A2);
  const uint32_t bits = sign_extended << kShift & (kMagnitudes | 0x80008000u);
  // All ones, a NaN in either type, where the code is a NaN.
  const uint32_t nans =
      __heq2_mask(__habs2(bit_cast<__half2>(bits)), bit_cast<__half2>(kMagnitudes));
  return OrderedDequantizer<kType>::fma(bits, kFactors, nans);
}

__device__ inline int first_scale_of(const Fp8Weight& weight, int row) {
  return weight.block_rows.divide(row) * weight.scale_row_stride;
}

__device__ inline void prefetch_scale(const Fp8Weight& weight, int row, int column) {
  const int64_t index = first_scale_of(weight, row) + weight.block_columns.divide(column);
  const bool is_byte = weight.scale_type == FloatType::kFloat8;
  prefetch_to_l2(is_byte ? static_cast<const uint8_t*>(weight.scales) + index
                         : element_at(weight.scales, weight.scale_type, index));
}

// The bits of some rows' scales at a column. All the loads can be under way before `scale_of` uses
// the first.
template <int kCount>
__device__ inline void load_scales(const Fp8Weight& weight, const int (&firsts)[kCount], int column,
                                   uint32_t (&bits)[kCount]) {
  const int block = weight.block_columns.divide(column);
  const auto load_as = [&](auto* scales) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      bits[i] = load_bytes<sizeof(*scales)>(scales + (firsts[i] + block));
  };
  if (weight.scale_type == FloatType::kFloat32) {
    load_as(static_cast<const uint32_t*>(weight.scales));
  } else if (weight.scale_type == FloatType::kFloat8) {
    load_as(static_cast<const uint8_t*>(weight.scales));
  } else {
    load_as(static_cast<const uint16_t*>(weight.scales));
  }
}

__device__ inline float scale_of(const Fp8Weight& weight, uint32_t bits) {
  if (weight.scale_type != FloatType::kFloat8) return float_of(bits, weight.scale_type);
  // The mantissa's top bit makes 2^-127 of 0, and a NaN of 255.
  return __uint_as_float(bits << 23 | (bits == 0 || bits == 255) << 22);
}

}  // namespace nvfp4
