// The norm ahead of a decoding step's layers. Unlike torch's, it lets the layer start early.
//
// A CTA owns a row, and its threads take turns over pieces of eight values. A thread keeps its
// first piece in registers, so a row of up to 4,096 takes one trip to memory.
#include "sm80/norm/rms_norm.h"

#include <algorithm>
#include <climits>

#include "common/epilogue/values.cuh"
#include "common/host/launch.cuh"
#include "common/math.h"

namespace nvfp4 {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kPieceValues = 8;

template <FloatType kType>
struct Piece {
  uint32_t words[kPieceValues / 2] = {};

  __device__ void load(const uint4* address) { load_and_keep(words, address); }
  __device__ float operator[](int i) const { return float_of(words[i / 2] >> i % 2 * 16, kType); }

  __device__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  __device__ uint4 scaled(float factor, const Piece& weight) const {
    const auto pair = [&](int i) {
      return round_pair(kType, (*this)[i] * factor * weight[i],
                        (*this)[i + 1] * factor * weight[i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

__device__ float cta_sum(float value) {
  __shared__ float warp_sums[kMaxThreads / 32];
  const int lane = threadIdx.x % 32;
  float sum[] = {value};
  add_across(32, sum);
  if (lane == 0) warp_sums[threadIdx.x / 32] = sum[0];
  __syncthreads();
  sum[0] = lane < blockDim.x / 32 ? warp_sums[lane] : 0;
  add_across(32, sum);
  return sum[0];
}

template <FloatType kType>
__global__ void __launch_bounds__(kMaxThreads)
    rms_norm_kernel(const __grid_constant__ NormParams p) {
  let_next_kernel_start();
  const int pieces = p.width / kPieceValues, first = threadIdx.x;
  const uint4* x = static_cast<const uint4*>(p.x) + int64_t(blockIdx.x) * pieces;
  const uint4* weights = static_cast<const uint4*>(p.weight);
  uint4* out = static_cast<uint4*>(p.out) + int64_t(blockIdx.x) * pieces;
#pragma unroll 1
  for (int i = first; i < pieces; i += blockDim.x) prefetch_to_l2(weights + i);
  wait_for_earlier_kernels();

  Piece<kType> values, weight, later;
  if (first < pieces) {
    values.load(x + first);
    weight.load(weights + first);
  }
  float sum = 0;
#pragma unroll 1
  for (int i = first + blockDim.x; i < pieces; i += blockDim.x) {
    later.load(x + i);
    sum += later.sum_of_squares();
  }
  const float mean = cta_sum(sum + values.sum_of_squares()) / (pieces * kPieceValues);
  const float factor = rsqrtf(mean + p.epsilon);
#pragma unroll 1
  for (int i = first; i < pieces; i += blockDim.x) {
    if (i != first) {
      values.load(x + i);
      weight.load(weights + i);
    }
    out[i] = values.scaled(factor, weight);
  }
}

}  // namespace

void rms_norm(const NormParams& p, cudaStream_t stream) {
  require(p.type != FloatType::kFloat32 && p.width % kPieceValues == 0 && p.width <= INT_MAX &&
              p.rows <= INT_MAX && aligned_to(16, p.x, p.weight, p.out),
          "the norm needs rows of 16-bit values, aligned to 16 bytes");
  if (p.rows == 0 || p.width == 0) return;
  const int threads = std::min<int>(32 * ceil_div(p.width, 32 * kPieceValues), kMaxThreads);
  const LaunchShape shape{unsigned(p.rows), threads};
  if (p.type == FloatType::kFloat16) {
    launch_dependent<rms_norm_kernel<FloatType::kFloat16>>(shape, stream, p);
  } else {
    launch_dependent<rms_norm_kernel<FloatType::kBFloat16>>(shape, stream, p);
  }
}

}  // namespace nvfp4
