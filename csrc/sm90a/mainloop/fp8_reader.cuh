// How the lanes of mainloop.cuh take a step of 128 k, for FP8 tokens.
//
// A block's table (common/format/fp8.cuh) costs as much as looking up half its codes, so a lane
// takes whole blocks: a piece of 32 codes for each step, and a word of that for each wgmma. The
// tokens are permuted to match (sm80/convert/fp8_operands.cu).
#pragma once

#include "common/format/fp8.cuh"
#include "sm90a/mainloop/mainloop.cuh"

namespace nvfp4::sm90a {

class Fp8Reader : public RowReader {
  static_assert(kStageK == kFp8RunK);

 public:
  static constexpr FloatType kType = FloatType::kFloat8;
  static constexpr float kRescale = 1;
  static constexpr bool kPermutes = true, kTakesPairedRows = false;

  struct Piece {
    uint4 codes[2];
    uint32_t scales[2][2];

    __device__ uint32_t loaded() const { return codes[0].x | codes[1].x; }
  };

  __device__ explicit Fp8Reader(LaneRows rows = {}, bool = false) : rows_(rows) {}

  __device__ void start(const Tile& tile) {
    const int n = tile.problem->params.n;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = min(tile.row + rows_[r], n - 1);
      const float* factor = tile.problem->fp8_row_factors + int64_t(tile.batch) * n + row;
      factors_[r] = __float2half2_rn(__uint_as_float(load_bytes<4>(factor)));
      scale_offsets_[r] = kept(scales_in_stage<false>(tile, rows_[r]) + 2 * own_piece());
    }
  }

  __device__ Piece read(const WeightStage& stage, int step) const {
    Piece piece;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      piece.codes[r] = stage.codes[rows_[r]][(own_piece() + 2 * step) ^ unsigned(rows_[r]) % 8];
      piece.scales[r][0] = stage.scales[scale_offsets_[r] + 4 * step];
      piece.scales[r][1] = stage.scales[scale_offsets_[r] + 4 * step + 1];
    }
    return piece;
  }

  __device__ void dequantize(const Piece& piece, Fragments& to) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t pair = multiply_add(piece.scales[r][1], 1 << 8, piece.scales[r][0]);
      const __half2 scales = __hmul2(scale_pair(pair), factors_[r]);
      const Fp8Table first(__low2half2(scales)), second(__high2half2(scales));
      first.dequantize(piece.codes[r].x, to[0][r], to[0][r + 2]);
      first.dequantize(piece.codes[r].y, to[1][r], to[1][r + 2]);
      second.dequantize(piece.codes[r].z, to[2][r], to[2][r + 2]);
      second.dequantize(piece.codes[r].w, to[3][r], to[3][r + 2]);
    }
  }

 private:
  // For the first step. The second's is two on. Eight lanes then meet in no bank.
  __device__ static int own_piece() { return threadIdx.x % 2 + threadIdx.x % 4 / 2 * 4; }

  const LaneRows rows_;
  int scale_offsets_[2];  // of the lane's first two in a stage
  __half2 factors_[2];
};

}  // namespace nvfp4::sm90a
