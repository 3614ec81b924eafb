// One thread quantises one block of 16 values.
#include <algorithm>
#include <climits>

#include "common/epilogue/values.cuh"
#include "common/host/launch.cuh"
#include "common/math.h"
#include "sm80/convert/convert.h"
#include "sm80/convert/quantize_block.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;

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
  uint32_t scale = block_scale(amax_of(values), global_scale);
  if constexpr (kSearch) scale = best_scale(values, global_scale, scale);
  codes[block] = block_codes(values, scale, global_scale);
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
