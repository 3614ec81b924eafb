// One block of 16 values to NVFP4, with the arithmetic of docs/formats.md.
#pragma once

#include <cuda_fp8.h>

#include "common/format/convert.cuh"
#include "params.h"

namespace nvfp4 {

template <FloatType kType>
__device__ void load_block(const void* x, int64_t block, float (&values)[kBlockSize]) {
  constexpr int kLoads = kType == FloatType::kFloat32 ? 4 : 2;
  uint32_t words[kLoads][4];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    load_shared_line(words[i], static_cast<const uint4*>(x) + block * kLoads + i);
#pragma unroll
  for (int i = 0; i < 4 * kLoads; ++i) {
    const uint32_t word = words[i / 4][i % 4];
    if constexpr (kType == FloatType::kFloat32) {
      values[i] = __uint_as_float(word);
    } else if constexpr (kType == FloatType::kFloat16) {
      values[2 * i] = __low2float(bit_cast<__half2>(word));
      values[2 * i + 1] = __high2float(bit_cast<__half2>(word));
    } else {
      values[2 * i] = __uint_as_float(word << 16);
      values[2 * i + 1] = __uint_as_float(word & 0xFFFF0000u);
    }
  }
}

// As integers, magnitudes keep their order, and a NaN is the largest. A word holds one float32, or
// two of 16 bits.
__device__ inline uint32_t larger_magnitudes(uint32_t most, uint32_t word, bool is_wide) {
  return is_wide ? max(most, word & 0x7FFFFFFF) : __vmaxu2(most, word & 0x7FFF7FFF);
}

__device__ inline float scale_that_fits(float largest, float top) {
  const float scale = __fdiv_rn(largest, top);
  return scale == 0 ? 1 : scale;
}

__device__ inline float amax_of(const float (&values)[kBlockSize]) {
  float amax = 0;
#pragma unroll
  for (float value : values) amax = max_keeping_nan(amax, fabsf(value));
  return amax;
}

__device__ inline uint32_t block_scale(float amax, float global_scale) {
  const float ideal = __fdiv_rn(amax, __fmul_rn(6.0f, global_scale));
  if (amax == 0 || ideal == 0) return 0x38;  // 1
  return __nv_cvt_float_to_fp8(max_keeping_nan(ideal, 0x1p-9f), __NV_SATFINITE, __NV_E4M3) & 0x7F;
}

// The code of a magnitude up to 6. Codes lie on three lines, and each multiply-add rounds its line
// to a whole number of the smallest subnormal, ties to even.
__device__ inline uint32_t magnitude_code(float y) {
  constexpr float kUnit = 0x1p-149f;
  return min(
      min(__float_as_uint(__fmul_rn(y, 2 * kUnit)), __float_as_uint(fmaf(y, kUnit, 2 * kUnit))),
      __float_as_uint(fmaf(0.5f * y, kUnit, 4 * kUnit)));
}

// Of eight values, for a step far from overflow and underflow. Two corrections make the product
// with the rounded reciprocal the correctly rounded quotient, at less than half a division's cost.
__device__ inline uint32_t word_of_codes(const float* x, float step, float reciprocal) {
  float y[8], signs[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float magnitude = fminf(fabsf(x[i]), 6 * step);
    y[i] = magnitude * reciprocal;
    y[i] = fmaf(fmaf(-y[i], step, magnitude), reciprocal, y[i]);
    y[i] = fmaf(fmaf(-y[i], step, magnitude), reciprocal, y[i]);
    // Negative exactly when x / step is, and does not round to zero.
    signs[i] = fmaf(x[i], 0x1p100f, step * 0x1p-50f);
  }
  uint32_t codes = 0;
#if __CUDA_ARCH__ >= 1000
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] = copysignf(y[i], signs[i]);
  asm("{.reg .b8 a, b, c, d;"
      "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;"
      "mov.b32 %0, {a, b, c, d};}"
      : "=r"(codes)
      : "f"(y[0]), "f"(y[1]), "f"(y[2]), "f"(y[3]), "f"(y[4]), "f"(y[5]), "f"(y[6]), "f"(y[7]));
#else
#pragma unroll
  for (int i = 7; i >= 0; --i)
    codes = __funnelshift_l(__float_as_uint(signs[i]), codes, 1) * 8 + magnitude_code(y[i]);
#endif
  return codes;
}

static __device__ __noinline__ uint32_t code_by_division(float x, float step) {
  const float y = __fdiv_rn(x, step);
  return isnan(y) ? 0 : (y < 0 ? 8 : 0) | magnitude_code(fminf(fabsf(y), 6.0f));
}

__device__ inline uint2 block_codes(const float (&values)[kBlockSize], uint32_t scale,
                                    float global_scale) {
  const float step = __fmul_rn(__low2float(scale_pair(scale)), global_scale);
  if (step >= 0x1p-60f && step <= 0x1p60f) {
    const float reciprocal = __frcp_rn(step);
    return {word_of_codes(values, step, reciprocal), word_of_codes(values + 8, step, reciprocal)};
  }
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i)
    words[i / 8] |= code_by_division(values[i], step) << i % 8 * 4;
  return {words[0], words[1]};
}

}  // namespace nvfp4
