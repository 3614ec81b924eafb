// The wgmma kernels' consumers for FP8 tokens. The rows are dealt out as in mainloop.cuh.
//
// A block's table (common/fp8.cuh) costs as much as looking up half its codes, so a lane takes
// whole blocks: a piece of 32 codes for each step of 128 k, and a word of that for each wgmma. The
// tokens are permuted to match (sm80/fp8_operands.cu).
#pragma once

#include "common/fp8.cuh"
#include "sm90a/mainloop.cuh"

namespace nvfp4::sm90a {

template <bool kAligned>
class Mainloop<FloatType::kFloat8, kAligned> {
  static constexpr int kSteps = 2;
  static_assert(kStageK == kFp8RunK);

 public:
  static constexpr float kRescale = 1;

  __device__ Mainloop(const Pipe& weights, const Pipe& tokens)
      : weights_(weights), tokens_(tokens), finished_tokens_(tokens) {}

  template <int kTokens>
  __device__ void multiply(const Tile& tile, float (&sums)[kTokens / 2]) {
    constexpr int kSlotSteps = steps_per_slot(kTokens);
    const Row rows[2] = {row_of(tile, 0), row_of(tile, 1)};
    float token_scales[ceil_div(kTokens, 64)][2];
    load_token_scales(tile, token_scales);
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    uint32_t fragments[kSteps][4][4];
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK) {
      const auto& stage = *reinterpret_cast<const WeightStage*>(weights_.wait_until_full());
      Piece pieces[kSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i)
        pieces[i / 2][i % 2] = read_piece(stage, rows[i % 2], i % 2, i / 2);
      uint64_t x = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int r = 0; r < 2; ++r) decode(pieces[step][r], rows[r].factor, r, fragments[step]);
#pragma unroll
        for (auto& fragment : fragments[step]) pin(fragment);
        if (step % kSlotSteps == 0) {
          x = swizzled_descriptor(tokens_.wait_until_full());
          tokens_.advance();
        }
        wgmma_fence();
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int offset = step % kSlotSteps * step_bytes(kTokens) + 32 * word;
          wgmma<FloatType::kFloat8>(sums, fragments[step][word], x + offset / 16);
        }
        wgmma_commit();
        if (step == kSteps - 1) {
          fence_async_proxy();
          weights_.release();
          weights_.advance();
        }
        wgmma_wait<1>();
        if (step % kSlotSteps == 0 && (step > 0 || k > tile.k_begin))
          release_slot(finished_tokens_);
      }
    }
    wgmma_wait<0>();
    pin(sums);
    release_slot(finished_tokens_);
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int octet = i / 2;
      const float scale =
          __shfl_sync(kWholeWarp, token_scales[octet / 8][i % 2], octet % 8 * 4 + threadIdx.x % 4);
      sums[4 * octet + i % 2] *= scale;
      sums[4 * octet + i % 2 + 2] *= scale;
    }
  }

 private:
  struct Row {
    int scales;  // the offset of the lane's first two in a stage
    __half2 factor;
  };

  struct Piece {
    uint4 codes;
    uint32_t scales;
  };

  // For the first step. The second's is two on. Eight lanes then meet in no bank.
  __device__ static int own_piece() { return threadIdx.x % 2 + threadIdx.x % 4 / 2 * 4; }

  __device__ static Row row_of(const Tile& tile, int r) {
    const int n = tile.problem->params.n, row = min(tile.row + lane_row() + r, n - 1);
    const float* factor = tile.problem->fp8_row_factors + int64_t(tile.batch) * n + row;
    return {kept(scales_in_stage<kAligned>(tile, r) + 2 * own_piece()),
            __float2half2_rn(__uint_as_float(load_bytes<4>(factor)))};
  }

  // A warp holds each of the tile's once.
  template <int kCount>
  __device__ static void load_token_scales(const Tile& tile, float (&scales)[kCount][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const int token = tile.token + i / 2 * 64 + int(threadIdx.x % 32) * 2 + i % 2;
      scales[i / 2][i % 2] = __uint_as_float(
          load_bytes<4>(tile.problem->fp8_token_scales + min(token, tile.token_end - 1)));
    }
  }

  __device__ static Piece read_piece(const WeightStage& stage, const Row& row, int r, int step) {
    const uint8_t* scales = stage.scales + row.scales + 4 * step;
    return {stage.codes[lane_row() + r][(own_piece() + 2 * step) ^ (lane_row() + r) % 8],
            multiply_add(scales[1], 1 << 8, scales[0])};
  }

  __device__ static void decode(const Piece& piece, __half2 factor, int r, uint32_t (&to)[4][4]) {
    const __half2 scales = __hmul2(scale_pair(piece.scales), factor);
    const Fp8Table first(__low2half2(scales)), second(__high2half2(scales));
    first.decode(piece.codes.x, to[0][r], to[0][r + 2]);
    first.decode(piece.codes.y, to[1][r], to[1][r + 2]);
    second.decode(piece.codes.z, to[2][r], to[2][r + 2]);
    second.decode(piece.codes.w, to[3][r], to[3][r + 2]);
  }

  Pipe weights_;
  Pipe tokens_;
  Pipe finished_tokens_;
};

}  // namespace nvfp4::sm90a
