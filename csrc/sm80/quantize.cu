// One thread quantises one block of 16 values.
#include <cuda_fp8.h>

#include <algorithm>
#include <climits>

#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "common/math.h"
#include "sm80/convert.h"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;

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

__device__ float max_keeping_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ uint32_t block_scale(const float (&values)[kBlockSize], float global_scale) {
  float amax = 0;
#pragma unroll
  for (float value : values) amax = max_keeping_nan(amax, fabsf(value));
  const float ideal = __fdiv_rn(amax, __fmul_rn(6.0f, global_scale));
  if (amax == 0 || ideal == 0) return 0x38;  // 1
  return __nv_cvt_float_to_fp8(max_keeping_nan(ideal, 0x1p-9f), __NV_SATFINITE, __NV_E4M3) & 0x7F;
}

template <int kHalf>
__device__ float sum_by_halves(float (&terms)[kBlockSize]) {
#pragma unroll
  for (int i = 0; i < kHalf; ++i) terms[i] = __fadd_rn(terms[i], terms[i + kHalf]);
  if constexpr (kHalf > 1) sum_by_halves<kHalf / 2>(terms);
  return terms[0];
}

// Each operation rounds as in core/scale_search.py: the multiply-adds have exact products.
__device__ float squared_error(const float (&magnitudes)[kBlockSize], uint32_t scale_byte) {
  const float scale = __low2float(scale_pair(scale_byte)), reciprocal = __frcp_rn(scale);
  float errors[kBlockSize];
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i) {
    const float y = fminf(__fmul_rn(magnitudes[i], reciprocal), 6.0f);
    // A sum with 2^22 of these keeps as many of y's bits as e2m1 does.
    const float binade = fmaxf(__uint_as_float(__float_as_uint(y) & 0x7F800000u), 1.0f);
    const float rounded = __fmaf_rn(binade, -0x1p22f, __fmaf_rn(binade, 0x1p22f, y));
    const float error = __fmaf_rn(rounded, scale, -magnitudes[i]);
    errors[i] = __fmul_rn(error, error);
  }
  return sum_by_halves<kBlockSize / 2>(errors);
}

// Of equal errors, the nearest scale wins, and then the smallest.
__device__ uint32_t best_scale(const float (&values)[kBlockSize], float global_scale, int nearest) {
  float magnitudes[kBlockSize];
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i) magnitudes[i] = fabsf(__fdiv_rn(values[i], global_scale));
  int best = nearest;
  float least = squared_error(magnitudes, nearest);
#pragma unroll 1
  for (int offset = -2; offset <= 6; offset += offset == -1 ? 2 : 1) {
    const int candidate = min(max(nearest + offset, 0x01), 0x7E);
    const float error = squared_error(magnitudes, candidate);
    if (error < least) {
      best = candidate;
      least = error;
    }
  }
  return best;
}

// The code of a magnitude up to 6. Codes lie on three lines, and each multiply-add rounds its line
// to a whole number of the smallest subnormal, ties to even.
__device__ uint32_t magnitude_code(float y) {
  constexpr float kUnit = 0x1p-149f;
  return min(
      min(__float_as_uint(__fmul_rn(y, 2 * kUnit)), __float_as_uint(fmaf(y, kUnit, 2 * kUnit))),
      __float_as_uint(fmaf(0.5f * y, kUnit, 4 * kUnit)));
}

// For a step far from overflow and underflow. Two corrections make the product with the rounded
// reciprocal the correctly rounded quotient, at less than half the cost of a division.
__device__ uint32_t append_code(uint32_t codes, float x, float step, float reciprocal) {
  const float magnitude = fminf(fabsf(x), 6 * step);
  float y = magnitude * reciprocal;
  y = fmaf(fmaf(-y, step, magnitude), reciprocal, y);
  y = fmaf(fmaf(-y, step, magnitude), reciprocal, y);
  // Negative exactly when x / step is, and does not round to zero.
  const float sign = fmaf(x, 0x1p100f, step * 0x1p-50f);
  return __funnelshift_l(__float_as_uint(sign), codes, 1) * 8 + magnitude_code(y);
}

__device__ __noinline__ uint32_t code_by_division(float x, float step) {
  const float y = __fdiv_rn(x, step);
  return isnan(y) ? 0 : (y < 0 ? 8 : 0) | magnitude_code(fminf(fabsf(y), 6.0f));
}

template <FloatType kType, bool kSearch>
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(const void* x, int64_t blocks, int row_blocks, const RowValues global_scales,
                    uint2* codes, uint8_t* scales) {
  const int64_t block = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (block >= blocks) return;
  float values[kBlockSize];
  load_block<kType>(x, block, values);
  const int64_t row = global_scales.row_stride == 0 ? 0 : block / row_blocks;
  const float global_scale = read_scale(global_scales, 0, row);
  uint32_t scale = block_scale(values, global_scale);
  if constexpr (kSearch) scale = best_scale(values, global_scale, scale);
  const float step = __fmul_rn(__low2float(scale_pair(scale)), global_scale);

  uint32_t words[2] = {};
  if (step >= 0x1p-60f && step <= 0x1p60f) {
    const float reciprocal = __frcp_rn(step);
#pragma unroll
    for (int i = kBlockSize - 1; i >= 0; --i)
      words[i / 8] = append_code(words[i / 8], values[i], step, reciprocal);
  } else {
#pragma unroll
    for (int i = 0; i < kBlockSize; ++i)
      words[i / 8] |= code_by_division(values[i], step) << i % 8 * 4;
  }
  codes[block] = {words[0], words[1]};
  scales[block] = scale;
}

template <FloatType kType, bool kSearch>
constexpr auto kLauncher = launch_dependent<quantize_kernel<kType, kSearch>, const void*, int64_t,
                                            int, RowValues, uint2*, uint8_t*>;

template <bool kSearch>
auto launcher(FloatType type) {
  return type == FloatType::kFloat32   ? kLauncher<FloatType::kFloat32, kSearch>
         : type == FloatType::kFloat16 ? kLauncher<FloatType::kFloat16, kSearch>
                                       : kLauncher<FloatType::kBFloat16, kSearch>;
}

}  // namespace

void quantize(const void* x, FloatType type, int64_t rows, int64_t k,
              const RowValues& global_scales, uint8_t* codes, uint8_t* scales, cudaStream_t stream,
              bool search) {
  const int64_t blocks = rows * (k / kBlockSize), ctas = ceil_div(blocks, kThreads);
  require(k % kBlockSize == 0 && k / kBlockSize <= INT_MAX && ctas <= INT_MAX &&
              aligned_to(16, x) && aligned_to(8, codes),
          "quantize needs whole blocks, x aligned to 16 bytes and codes to 8");
  if (blocks == 0) return;
  const auto launch = search ? launcher<true>(type) : launcher<false>(type);
  launch({unsigned(ctas), kThreads}, stream, x, blocks, k / kBlockSize, global_scales,
         reinterpret_cast<uint2*>(codes), scales);
}

}  // namespace nvfp4
