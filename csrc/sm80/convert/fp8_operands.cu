// Operands for FP8 tensor cores.
//
// A CTA takes one token, chooses its scale, and then rounds it from registers. A lane has eight
// values of each run of 256. Further CTAs take 32 rows of the weight each, with eight lanes for a
// row. They find its factor (common/format/fp8.cuh), and round it too if torch is to multiply.
#include "sm80/convert/fp8_operands.h"

#include <climits>

#include "common/epilogue/values.cuh"
#include "common/format/addressing.cuh"
#include "common/format/fp8.cuh"
#include "common/host/launch.cuh"

namespace nvfp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kCtaRows = kThreads / 8;
constexpr int kStep = kWarps * kFp8RunK;

struct Job {
  LinearParams p;
  Fp8Operands out;
  int tokens;
  bool permuted;
  uint4* rounded_weight;  // compact, or null
};

__device__ uint32_t fp8_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

__device__ uint32_t larger_half(uint32_t pair) { return max(pair >> 16, pair & 0xFFFF); }

// A few outliers make most of a real token's error. So each warp tries one of the e4m3 values from
// 448 down to 256 as what the largest magnitude becomes, on the lanes' largest magnitudes.
class ScaleTrial {
 public:
  // Errors are counted in 2^-15 of the largest magnitude.
  __device__ ScaleTrial() : top_(448.f - 32 * min(threadIdx.x / 32, 6u)), steps_(0x1p15f / top_) {}

  // Writes the winner's scale, and gives its multiplier. `most` is this thread's magnitude.
  template <FloatType kType>
  __device__ float choose(uint32_t most, float* scale) const {
    __shared__ alignas(16) uint16_t peaks[32][kWarps];
    __shared__ uint2 verdicts[kWarps];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    peaks[lane][warp] = most;
    __syncthreads();
    const uint4 all = *reinterpret_cast<const uint4*>(peaks[lane]);
    most = larger_half(__vmaxu2(__vmaxu2(all.x, all.y), __vmaxu2(all.z, all.w)));
    // The floor keeps the multiplier finite. A NaN reaches the sums as a token, not as a scale.
    const float largest = fmaxf(float_of(__reduce_max_sync(kWholeWarp, most), kType), 0x1p-110f);
    const float multiplier = top_ / largest, scaled = __fmul_rn(float_of(most, kType), multiplier);
    const float miss = scaled - __low2float(scale_pair(fp8_pair(scaled, 0)));
    // Integers give the same sum in any order.
    const uint32_t steps = __float2uint_rn(fabsf(miss) * steps_);
    const uint32_t own = __reduce_add_sync(kWholeWarp, steps * steps) * kWarps + warp;
    if (lane == 0) verdicts[warp] = {own, __float_as_uint(multiplier)};
    __syncthreads();
    const uint2 verdict = verdicts[lane % kWarps];
    const uint32_t best = __reduce_min_sync(kWholeWarp, verdict.x);
    if (best == own && lane == 0) *scale = largest / top_;
    return __uint_as_float(__shfl_sync(kWholeWarp, verdict.y, best % kWarps));
  }

 private:
  float top_;
  float steps_;
};

template <FloatType kType, int kRuns>
__device__ void round_token(const Job& job, int64_t token, const ScaleTrial& trial) {
  const auto* x = static_cast<const uint16_t*>(job.p.x.data) + token * job.p.x.row_stride;
  const int lane = threadIdx.x % 32, k_end = job.p.k, pitch = job.out.pitch;
  // Four values from here, and four from 32 further on.
  const int own = lane % 2 * 128 + lane / 16 * 64 + lane % 16 / 2 * 4;
  // A pass has kRuns runs' loads in flight. The last one's values stay for the rounding.
  constexpr int kPass = kRuns * kStep;
  uint32_t words[kRuns][2][2];
  const auto load = [&](int first) {
    const uint16_t* from = x + (first + own);
    const int left = k_end - first - own;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int k = i / 2 * kStep + i % 2 * 32;
      words[i / 2][i % 2][0] = words[i / 2][i % 2][1] = 0;
      if (k < left) load_shared_line(words[i / 2][i % 2], from + k);
    }
  };

  uint32_t most = 0;
  int first = threadIdx.x / 32 * kFp8RunK;
#pragma unroll 1
  for (;; first += kPass) {
    load(first);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i)
      most = __vmaxu2(most, words[i / 4][i / 2 % 2][i % 2] & 0x7FFF7FFF);
    if (first + kPass >= pitch) break;
  }
  const float multiplier = trial.choose<kType>(larger_half(most), job.out.token_scales + token);
  const auto two = [&](uint32_t word) {
    return fp8_pair(float_of(word, kType) * multiplier, float_of(word >> 16, kType) * multiplier);
  };
  const int place = job.permuted ? 8 * lane : own;
#pragma unroll 1
  for (;; load(first)) {
    uint8_t* out = job.out.tokens + token * pitch + (first + place);
    const int left = pitch - first - place;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int run = i * kStep;
      if (run >= left) break;
      const uint32_t near = two(words[i][0][0]) | two(words[i][0][1]) << 16;
      const uint32_t far = two(words[i][1][0]) | two(words[i][1][1]) << 16;
      if (job.permuted) {
        *reinterpret_cast<uint2*>(out + run) = {near, far};
      } else {
        *reinterpret_cast<uint32_t*>(out + run) = near;
        if (run + 32 < left) *reinterpret_cast<uint32_t*>(out + run + 32) = far;
      }
    }
    if ((first -= kPass) < 0) break;
  }
}

// Called by eight neighbouring lanes, each with kLoads in flight. It puts 4 times the row's largest
// scale in (224, 448].
template <int kLoads>
__device__ float row_factor(const Fp4Matrix& weight, int batch, int row, int blocks) {
  const uint8_t* scales = scale_row(weight, batch, row);
  const int words = uintptr_t(scales) % 4 == 0 ? blocks / 4 : 0;
  uint32_t even = 1, odd = 0;  // in the low and the high byte of each half
  const int stride = scale_quad_stride(weight);
  const uint8_t* next = scales + threadIdx.x % 8 * stride;
#pragma unroll 1
  for (int left = words - int(threadIdx.x % 8); left > 0; left -= 8 * kLoads) {
    uint32_t quads[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i, next += 8 * stride)
      if (8 * i < left) quads[i] = load_bytes<4>(next);
#pragma unroll
    for (const uint32_t quad : quads) {
      even = __vmaxu2(even, quad & 0x007F007F);
      odd = __vmaxu2(odd, quad & 0x7F007F00);
    }
  }
  uint32_t most = larger_half(__vmaxu2(even, odd >> 8));
#pragma unroll 1
  for (int block = 4 * words + threadIdx.x % 8; block < blocks; block += 8)
    most = max(most, load_bytes<1>(scales + scale_column(weight, block)) & 0x7F);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    most = max(most, __shfl_xor_sync(kWholeWarp, most, distance));
  const float room = 448 / (4 * __low2float(scale_pair(min(most, 0x7Eu))));
  return __uint_as_float(__float_as_uint(room) & 0x7F800000);
}

template <int kLoads>
__device__ void round_rows(const Job& job, int cta) {
  const LinearParams& p = job.p;
  const int rows = p.batches * p.n, own = cta * kCtaRows + threadIdx.x / 8,
            index = min(own, rows - 1);
  const int batch = index / int(p.n), row = index % int(p.n), blocks = p.k / kBlockSize;
  const float factor = row_factor<kLoads>(p.weight, batch, row, blocks);
  if (own >= rows) return;
  if (threadIdx.x % 8 == 0) {
    job.out.row_factors[index] = factor;
    job.out.row_scales[index] = kFp8Rescale * read_scale(p.row_scales, batch, row) / factor;
  }
  if (!job.rounded_weight) return;
#pragma unroll 4
  for (int block = threadIdx.x % 8; block < blocks; block += 8) {
    uint32_t codes[2];
    load_once(codes, code_row(p.weight, batch, row) + 8 * block);
    const uint32_t scale =
        load_bytes<1>(scale_row(p.weight, batch, row) + scale_column(p.weight, block));
    const Fp8Table table(__hmul2(__low2half2(scale_pair(scale)), __float2half2_rn(factor)));
    uint4 bytes;
    table.dequantize(codes[0], bytes.x, bytes.y);
    table.dequantize(codes[1], bytes.z, bytes.w);
    job.rounded_weight[int64_t(index) * blocks + block] = bytes;
  }
}

// Unbounded, the long form takes registers that leave room for only two CTAs an SM.
template <int kRuns>
__global__ void __launch_bounds__(kThreads, kRuns > 2 ? 3 : 6)
    fp8_operands_kernel(const __grid_constant__ Job job) {
  let_next_kernel_start();
  const ScaleTrial trial;
  wait_for_earlier_kernels();
  // The rows go first, since they take longest.
  const int row_ctas = gridDim.x - job.tokens;
  if (blockIdx.x < row_ctas) {
    round_rows<4 * kRuns>(job, blockIdx.x);
  } else if (job.p.x.type == FloatType::kFloat16) {
    round_token<FloatType::kFloat16, kRuns>(job, blockIdx.x - row_ctas, trial);
  } else {
    round_token<FloatType::kBFloat16, kRuns>(job, blockIdx.x - row_ctas, trial);
  }
}

// The workspace has rows of e4m3, the tokens' scales, the rows' factors and their scales.
struct Sizes {
  int64_t tokens;
  int64_t rows;
  int64_t pitch;
  int64_t rounded_rows;

  int64_t bytes() const { return rounded_rows * pitch + 4 * (tokens + 2 * rows); }
};

Sizes sizes_for_wgmma(const LinearParams& p) {
  return {p.tokens, p.batches * p.n, ceil_div(p.k, kFp8RunK) * kFp8RunK, p.tokens};
}

Job launch(const LinearParams& p, const Sizes& sizes, bool permuted, uint8_t* bytes,
           cudaStream_t stream) {
  const auto [tokens, rows, pitch, rounded_rows] = sizes;
  CopyForms(p.weight, p.k);
  require(tokens <= 1 << 30 && rows <= 1 << 30, "too many tokens or rows for FP8 operands");
  auto* floats = reinterpret_cast<float*>(bytes + rounded_rows * pitch);
  const Job job{p,
                {bytes, pitch, floats, floats + tokens, floats + tokens + rows},
                int(tokens),
                permuted,
                tokens == 0 ? reinterpret_cast<uint4*>(bytes) : nullptr};
  const auto launcher = pitch <= 2 * kStep ? launch_dependent<fp8_operands_kernel<2>, Job>
                                           : launch_dependent<fp8_operands_kernel<8>, Job>;
  launcher({unsigned(tokens + ceil_div(rows, kCtaRows)), kThreads}, stream, job);
  return job;
}

// For torch's product, in the natural order of k.
void launch_tokens(const LinearParams& p, const Call& call) {
  const Sizes sizes{p.tokens, 0, p.k, p.tokens};
  launch(p, sizes, false, call.workspace(sizes.bytes()), call.stream);
}

// With room for a multiple of 16 rows.
void launch_weight(const LinearParams& p, const Call& call) {
  require(p.batches == 1, "expected one batch");
  const Sizes sizes{0, p.n, p.k, ceil_div(p.n, 16) * 16};
  launch(p, sizes, false, call.workspace(sizes.bytes()), call.stream);
}

const Registered<LinearParams> kRegistered[] = {{"fp8_tokens", launch_tokens},
                                                {"fp8_weight", launch_weight}};

}  // namespace

Fp8Operands prepare_fp8_operands(const LinearParams& p, uint8_t* workspace, cudaStream_t stream) {
  require(p.tokens > 0 && p.n > 0 && (p.batches == 1 || p.x.batch_stride == 0),
          "FP8 activations need one batch of tokens");
  return launch(p, sizes_for_wgmma(p), true, workspace, stream).out;
}

int64_t fp8_operand_bytes(const LinearParams& p) { return sizes_for_wgmma(p).bytes(); }

}  // namespace nvfp4
