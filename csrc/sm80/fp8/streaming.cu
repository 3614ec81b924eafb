// 16-bit tokens times an FP8 weight, which goes from memory straight into registers.
//
// A CTA takes 16 rows by 8 or 16 tokens, and its warps take turns over steps of 128 k. The four
// lanes of a quad load neighbouring pieces of a row, and the same pieces of a token, since the
// order of k is free. Scales multiply float32 sums. The warps' sums meet in shared memory, in a
// fixed order.
#include <algorithm>

#include "common/host/launch.cuh"
#include "sm80/fp8/weight.cuh"

namespace nvfp4 {
namespace {

constexpr int kRows = 16;
constexpr int kPitch = kRows + 4;  // of a token's sums, so that a warp's stores share no bank
constexpr int kStepK = 128;

// As many as have room for their registers.
template <int kOctets>
constexpr int kWarpsOfSm = kOctets == 1 ? 32 : 20;

// An mma sums over the pieces of a quad, which therefore have to lie under one scale. So a piece is
// 16 codes, or 8 where a block or K itself may end within a step.
template <FloatType kType, int kOctets, int kPieceK>
struct Warp {
  static constexpr int kQuadK = 4 * kPieceK;
  static constexpr int kPieces = kStepK / kQuadK;
  static constexpr int kWords = kPieceK / 4;
  static constexpr bool kWholeSteps = kPieceK == 16;
  static constexpr int kPiecesOfScale = kWholeSteps ? kPieces : 1;

  // A lane has two rows, eight apart, and a token of each octet.
  struct Step {
    uint32_t scales[2];
    uint32_t codes[2][kPieces][kWords];
    uint32_t tokens[kOctets][kPieces][kWords / 2][4];
  };

  const Fp8Weight& weight;
  const uint8_t* rows[2];
  int first_scales[2];
  const uint8_t* tokens[kOctets];
  float sums[kOctets][4] = {};

  // Rows and tokens past the end repeat the last, and are never stored.
  __device__ Warp(const Fp8LinearParams& p, int first_row, int first_token) : weight(p.weight) {
    const int quad = threadIdx.x % 32 / 4, k = threadIdx.x % 4 * kPieceK;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = min(first_row + quad + 8 * i, weight.n - 1);
      rows[i] = kept(weight.codes + int64_t(row) * weight.k + k);
      first_scales[i] = kept(first_scale_of(weight, row));
    }
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const int token = min(first_token + quad + 8 * i, p.tokens - 1);
      tokens[i] = kept(static_cast<const uint8_t*>(p.x.data) + 2 * (token * p.x.row_stride + k));
    }
  }

  __device__ bool has(int first_k, int piece) const {
    return kWholeSteps || first_k + piece * kQuadK < weight.k;
  }

  __device__ Step load(int first_k) const {
    Step step;
    // Each lane of a quad fetches the scales of a quarter of the step.
    const int own_k = first_k + threadIdx.x % 4 * kFp8LeastColumns;
    load_scales(weight, first_scales, min(own_k, weight.k - 1), step.scales);
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int row = i / kPieces, piece = i % kPieces;
      const uint8_t* from = rows[row] + first_k + piece * kQuadK;
      if constexpr (kWholeSteps) {
        load_once(step.codes[row][piece], from);
      } else if (has(first_k, piece)) {
        load_shared_line(step.codes[row][piece], from);
      }
    }
#pragma unroll
    for (int i = 0; i < kOctets * kPieces; ++i) {
      const int octet = i / kPieces, piece = i % kPieces;
      const uint8_t* from = tokens[octet] + 2 * (first_k + piece * kQuadK);
#pragma unroll
      for (int j = 0; j < kWords / 2; ++j)
        if (has(first_k, piece)) load_and_keep(step.tokens[octet][piece][j], from + 16 * j);
    }
    return step;
  }

  __device__ void add(const Step& step, int first_k) {
    const float scales[] = {scale_of(weight, step.scales[0]), scale_of(weight, step.scales[1])};
#pragma unroll
    for (int first = 0; first < kPieces; first += kPiecesOfScale) {
      if (!has(first_k, first)) break;
      float unscaled[kOctets][4] = {};
#pragma unroll
      for (int i = 0; i < kPiecesOfScale * kWords; ++i) {
        const int piece = first + i / kWords, word = i % kWords;
        uint32_t values[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          values[j] = widen_pair<kType>(step.codes[j % 2][piece][word], j / 2);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint32_t* pairs = step.tokens[octet][piece][word / 2] + word % 2 * 2;
          mma<kType>(unscaled[octet], values, pairs[0], pairs[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        float scale = scales[i % 4 / 2];
        if (!kWholeSteps) scale = __shfl_sync(kWholeWarp, scale, first, 4);
        sums[i / 4][i % 4] += scale * unscaled[i / 4][i % 4];
      }
    }
  }

  // As [token][row].
  __device__ void store(float* to) const {
    to += threadIdx.x % 4 * 2 * kPitch + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i)
      to[(i / 4 * 8 + i % 2) * kPitch + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
};

template <FloatType kType, int kOctets, int kPieceK>
__global__ void __launch_bounds__(32 * kWarpsOfSm<kOctets>, 1)
    fp8_linear_kernel(const __grid_constant__ Fp8LinearParams p, Divisor token_groups) {
  constexpr int kTokens = 8 * kOctets;
  extern __shared__ float warp_sums[];
  const Fp8Weight& weight = p.weight;
  // CTAs that share rows run side by side, so all but one find those in L2.
  unsigned group = blockIdx.x;
  const int first_row = token_groups.take_from(group) * kRows, first_token = group * kTokens;
  const int warp = warp_index(), warps = blockDim.x / 32;
  Warp<kType, kOctets, kPieceK> own(p, first_row, first_token);
  // The row that this thread prefetches, and stores.
  const int row = min(first_row + int(threadIdx.x % kRows), weight.n - 1);
  const uint8_t* codes = weight.codes + int64_t(row) * weight.k;
  prefetch_to_l2(codes + warp * kStepK);
  // Prefetches of one line queue up in L2, so one CTA asks for the scales that all share.
  if (weight.block_rows.value() < weight.n || blockIdx.x == 0)
    prefetch_scale(weight, row, warp * kStepK);
  if (p.bias.data) prefetch_to_l2(row_value_at(p.bias, 0, row));
  wait_for_earlier_kernels();
  let_next_kernel_start();

#pragma unroll 1
  for (int k = warp * kStepK; k < weight.k; k += warps * kStepK) {
    const auto step = own.load(k);
    // With two octets, the warps are too few for their loads alone to keep memory busy.
    if (kOctets > 1 && k + warps * kStepK < weight.k) prefetch_to_l2(codes + k + warps * kStepK);
    own.add(step, k);
  }
  const float bias = p.bias.data ? read_value(p.bias, 0, row) : 0;
  own.store(warp_sums + warp * kTokens * kPitch);
  __syncthreads();

  if (first_row + threadIdx.x % kRows >= weight.n) return;
  const int tokens = min(kTokens, p.tokens - first_token);
  for (int token = threadIdx.x / kRows; token < tokens; token += blockDim.x / kRows) {
    float sum = bias;
#pragma unroll 4
    for (int i = 0; i < warps; ++i)
      sum += warp_sums[(i * kTokens + token) * kPitch + row - first_row];
    static_cast<uint16_t*>(p.out)[int64_t(first_token + token) * weight.n + row] =
        round_pair(kType, sum, 0);
  }
}

template <FloatType kType, int kOctets>
void launch(const Fp8LinearParams& p, cudaStream_t stream) {
  const int groups = ceil_div(p.tokens, 8 * kOctets), steps = ceil_div(p.weight.k, kStepK);
  const int64_t ctas = int64_t(ceil_div(p.weight.n, kRows)) * groups;
  require(ctas <= INT32_MAX, "too many outputs for one launch");
  // As many warps as let all the CTAs run at once, but none that would save no turn.
  const int fitting = kWarpsOfSm<kOctets> / ceil_div(ctas, current_device().sm_count);
  const int turns = ceil_div(steps, std::max(fitting, 4 / kOctets)), warps = ceil_div(steps, turns);
  const LaunchShape shape{unsigned(ctas), 32 * warps, warps * 8 * kOctets * kPitch * 4};
  if ((p.weight.k | p.weight.block_columns.value()) % kStepK == 0) {
    launch_dependent<fp8_linear_kernel<kType, kOctets, 16>>(shape, stream, p, Divisor(groups));
  } else {
    launch_dependent<fp8_linear_kernel<kType, kOctets, 8>>(shape, stream, p, Divisor(groups));
  }
}

}  // namespace

void fp8_linear(const Fp8LinearParams& p, cudaStream_t stream) {
  if (p.x.type == FloatType::kFloat16) {
    (p.tokens <= 8 ? launch<FloatType::kFloat16, 1> : launch<FloatType::kFloat16, 2>)(p, stream);
  } else {
    (p.tokens <= 8 ? launch<FloatType::kBFloat16, 1> : launch<FloatType::kBFloat16, 2>)(p, stream);
  }
}

}  // namespace nvfp4
