// Experts' weights transposed, so that the sums run down their rows. A CTA takes one piece of an
// expert's tokens and some columns, and each of its warps has all those tokens.
//
// The weight is mma's left operand. A transposing ldmatrix of the packed codes gives a lane four
// columns of two neighbouring rows, and the shuffled dequantiser pairs them column by column.
#include "sm80/gradient/transposed_experts.h"

#include <climits>

#include "common/format/addressing.cuh"
#include "common/format/transposed_scales.cuh"
#include "common/host/launch.cuh"
#include "common/ptx/ldmatrix.cuh"
#include "common/work/experts.cuh"

namespace nvfp4 {
namespace {

constexpr int kTokens = 64;
constexpr int kColumns = 256;
constexpr int kRows = 64;       // of a stage
constexpr int kWarpStrips = 2;  // of 32 columns
constexpr int kThreads = kColumns / kWarpStrips;

// A stage of x and one of codes have the same shape. The padding avoids bank conflicts.
constexpr int kLineBytes = 128;
using Lines = uint8_t[64][kLineBytes + 16];
// For each pair of rows and each block, their two scales.
using ScalePairs = uint32_t[kRows / 2][kColumns / kBlockSize + 4];

struct Stage {
  Lines x;
  Lines codes;
  ScalePairs scales;
};

// Two stages are as fast as more. The table borrows the second, so that 100 KB hold two CTAs.
union Shared {
  Stage stages[2];
  struct {
    Stage first;
    ExpertTable table;
  } start;
};

// The first `bytes` of the first `count` lines, and zeros for the rest.
template <int kBytes>
__device__ void copy_lines(Lines& to, const uint8_t* from, int64_t stride, int count, int bytes) {
  constexpr int kAcross = kLineBytes / kBytes, kDown = kThreads / kAcross;
  const int first = threadIdx.x / kAcross, byte = threadIdx.x % kAcross * kBytes;
  from += first * stride + byte;
#pragma unroll
  for (int line = 0; line < 64; line += kDown, from += kDown * stride) {
    copy_async<kBytes>(shared_address(&to[first + line][byte]), from,
                       first + line < count && byte < bytes);
  }
}

// A thread's share of a stage's scales. They pass through registers, a stage ahead of their use.
__device__ ScaleQuads load_scales(const LinearParams& p, bool loose, int expert, int first_row,
                                  int column) {
  static_assert(8 * kThreads == kRows * kColumns / kBlockSize);
  const int block = column / kBlockSize + threadIdx.x % 4 * 4, blocks = p.n / kBlockSize;
  ScaleQuads own;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first_row + threadIdx.x / 4 * 2 + i;
    if (row >= p.k || block >= blocks) continue;
    const uint8_t* quad = scale_row(p.weight, expert, row) + scale_column(p.weight, block);
    own.row_scales[i] = read_scale(p.row_scales, expert, row);
    if (!loose) {
      own.quads[i] = load_bytes<4>(quad);
      continue;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      own.quads[i] |= load_bytes<1>(quad + min(j, blocks - block - 1)) << 8 * j;
  }
  return own;
}

template <FloatType kType>
__device__ void store_scales(ScalePairs& to, const ScaleQuads& own, float reciprocal) {
  const auto pair = [&](int block) { return own.pair<kType>(block, reciprocal); };
  reinterpret_cast<uint4*>(to[threadIdx.x / 4])[threadIdx.x % 4] = {pair(0), pair(1), pair(2),
                                                                    pair(3)};
}

// By strip, pair of a lane's four columns, and eight tokens.
using Sums = float[kWarpStrips][2][kTokens / 8][4];

// For the first 16 * kGroups tokens.
template <FloatType kType, int kGroups>
__device__ void multiply_stage(Sums& sums, const Stage& stage, int first_strip) {
  const auto& [x, codes, scales] = stage;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < kRows; row += 32) {
    uint32_t words[kWarpStrips][4];  // eight rows each
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip)
      load_matrices<true>(words[strip], &codes[row + lane][16 * (first_strip + strip)]);
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t weights[kWarpStrips][2][4];
#pragma unroll
      for (int i = 0; i < 2 * kWarpStrips; ++i) {
        const int strip = i / 2, word = 2 * step + i % 2;
        uint32_t (&pairs)[4] = weights[strip][i % 2];
        ShuffledDequantizer<kType>::dequantize_unscaled(words[strip][word], pairs);
        scale_pairs<kType>(
            pairs, scales[row / 2 + 4 * word + lane % 4][2 * (first_strip + strip) + lane / 16]);
      }
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        uint32_t b[4];
        load_matrices<false>(
            b, &x[16 * group + lane / 16 * 8 + lane % 8][2 * (row + 16 * step + (lane & 8))]);
#pragma unroll
        for (int i = 0; i < 2 * kWarpStrips; ++i) {
          const auto& [upper, lower] = weights[i / 2];
          const int j = i % 2 * 2;
          const uint32_t a[4] = {upper[j], upper[j + 1], lower[j], lower[j + 1]};
          mma<kType>(sums[i / 2][i % 2][2 * group], a, b[0], b[1]);
          mma<kType>(sums[i / 2][i % 2][2 * group + 1], a, b[2], b[3]);
        }
      }
    }
  }
}

template <FloatType kType>
__device__ void store_sums(const Sums& sums, float factor, const LinearParams& p,
                           const ExpertPiece& piece, int first_column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int token = piece.token + i / 2 * 8 + lane % 4 * 2 + i % 2;
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const int column = first_column + 32 * strip + lane / 4 * 4;
      const auto pair = [&](int j) {
        const float (&four)[4] = sums[strip][j][i / 2];
        return round_pair(kType, factor * four[i % 2], factor * four[i % 2 + 2]);
      };
      if (token < piece.token_end && column < p.n)
        *reinterpret_cast<uint2*>(address_of(p.out, 0, token, column)) = {pair(0), pair(1)};
    }
  }
}

template <FloatType kType>
__global__ void __launch_bounds__(kThreads, 2)
    transposed_experts_kernel(const __grid_constant__ ExpertParams params, const CopyForms forms) {
  __shared__ Shared shared;
  ExpertTable& table = shared.start.table;
  const LinearParams& p = params.linear;
  wait_for_earlier_kernels();
  table.fill(p.batches, p.tokens, params.offsets, kTokens);
  table.zero_the_rest(p);
  const int tiles = ceil_div(int(p.n), kColumns), column = blockIdx.x % tiles * kColumns;
  if (blockIdx.x / tiles >= table.pieces()) return;
  const ExpertPiece piece = table[blockIdx.x / tiles];
  const int tokens = piece.token_end - piece.token, first_strip = warp_index() * kWarpStrips;

  const auto start_copies = [&](Stage& stage, int row) {
    const int rows = int(p.k) - row, bytes = (int(p.n) - column) / 2;
    if (rows <= 0) return;
    const auto* x = element_at(p.x.data, kType, piece.token * p.x.row_stride + row);
    copy_lines<16>(stage.x, static_cast<const uint8_t*>(x), 2 * p.x.row_stride, tokens,
                   2 * min(rows, kRows));
    const uint8_t* codes = code_row(p.weight, piece.expert, row) + column / 2;
    if (forms.wide_codes) {
      copy_lines<16>(stage.codes, codes, p.weight.row_stride, rows, bytes);
    } else {
      copy_lines<8>(stage.codes, codes, p.weight.row_stride, rows, bytes);
    }
  };
  start_copies(shared.stages[0], 0);
  ScaleQuads quads = load_scales(p, forms.loose_scales, piece.expert, 0, column);
  const float largest =
      __uint_as_float(max_in_cta(largest_own_row_scale<kThreads>(p.row_scales, piece.expert, p.k)));
  const float reciprocal = 1 / largest;

  Sums sums = {};
#pragma unroll 1
  for (int row = 0, turn = 0; row < p.k; row += kRows, turn ^= 1) {
    Stage& stage = shared.stages[turn];
    store_scales<kType>(stage.scales, quads, reciprocal);
    quads = load_scales(p, forms.loose_scales, piece.expert, row + kRows, column);
    wait_for_own_copies();
    __syncthreads();
    start_copies(shared.stages[turn ^ 1], row + kRows);
    if (tokens > 32) {
      multiply_stage<kType, 4>(sums, stage, first_strip);
    } else {
      multiply_stage<kType, 2>(sums, stage, first_strip);
    }
  }
  store_sums<kType>(sums, ShuffledDequantizer<kType>::kRescale * largest, p, piece,
                    column + 32 * first_strip);
}

}  // namespace

void transposed_experts(const ExpertParams& params, cudaStream_t stream) {
  const LinearParams& p = params.linear;
  check_experts(params);
  const CopyForms forms(p.weight, p.n);
  const int64_t ctas = most_pieces(p, kTokens) * ceil_div(p.n, kColumns);
  require(ctas <= INT_MAX && p.k <= 1 << 30, "expected fewer than 2^31 tiles, and 2^30 rows");
  const LaunchShape shape{unsigned(ctas), kThreads};
  if (p.x.type == FloatType::kFloat16) {
    launch_dependent<transposed_experts_kernel<FloatType::kFloat16>>(shape, stream, params, forms);
  } else {
    launch_dependent<transposed_experts_kernel<FloatType::kBFloat16>>(shape, stream, params, forms);
  }
}

}  // namespace nvfp4
