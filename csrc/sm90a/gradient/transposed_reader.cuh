// A weight that is read transposed: its stages, the warps that fill them, and its Reader
// (mainloop/mainloop.cuh). A tile's rows are columns of the weight, and k runs down its rows.
#pragma once

#include "common/format/transposed_scales.cuh"
#include "common/ptx/ldmatrix.cuh"
#include "sm90a/mainloop/mainloop.cuh"
#include "sm90a/mainloop/producers.cuh"

namespace nvfp4::sm90a {

constexpr int kTileBlocks = kTileRows / kBlockSize;

struct TransposedStage {
  // Dequantised, for two neighbouring rows. A lane takes such a pair from each octet of a step.
  uint32_t scales[kTileBlocks][kStageSteps][4][8];
  uint4 codes[kStageK][4];  // piece p of row r is at p ^ r / 2 % 4
};

// Called by one thread.
__device__ inline void copy_transposed_codes(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  prefetch_map(tile.problem->codes);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    auto& stage = *reinterpret_cast<TransposedStage*>(pipe.wait_until_free());
    pipe.full_barrier().arrive_and_expect(sizeof(stage.codes));
    wait();
    load_box(stage.codes, tile.problem->codes, {tile.row / 2 / kWordBytes, k, 0},
             pipe.full_barrier());
  }
}

// A thread's share of a stage's scales: two pairs of rows, an octet apart. Those past an edge of
// the weight are zeros.
class TransposedScales {
  static_assert(4 * kScaleCopiers == kStageK);

 public:
  __device__ TransposedScales(const Tile& tile, const RowValues& row_scales, int k) {
    const LinearParams& p = tile.problem->params;
    const int own = threadIdx.x % kScaleCopiers, rows = min(int(p.k), tile.k_end);
    const int first = k + own / 16 * kStepK + own % 4 * 16 + own / 4 % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + i / 2 * 8 + i % 2;
      const float row_scale = read_scale(row_scales, 0, min(row, rows - 1));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int block = tile.row / kBlockSize + 4 * half;
        ScaleQuads& to = quads_[i / 2][half];
        to.row_scales[i % 2] = row_scale;
        to.quads[i % 2] = load_if<4>(scale_row(p.weight, 0, row) + scale_column(p.weight, block),
                                     row < rows && block * kBlockSize < p.n);
      }
    }
  }

  template <FloatType kType>
  __device__ void store(TransposedStage& stage, float reciprocal) const {
#pragma unroll
    for (int block = 0; block < kTileBlocks; ++block) {
      reinterpret_cast<uint2*>(stage.scales[block])[threadIdx.x % kScaleCopiers] = {
          quads_[0][block / 4].pair<kType>(block % 4, reciprocal),
          quads_[1][block / 4].pair<kType>(block % 4, reciprocal)};
    }
  }

 private:
  ScaleQuads quads_[2][2];  // by octet, and half of the tile
};

// The scales pass through registers, a stage ahead of their use. `reciprocal()` gives that of the
// largest row scale, and may wait for it.
template <FloatType kType, class Reciprocal>
__device__ void copy_transposed_scales(const Tile& tile, const RowValues& row_scales, Pipe& pipe,
                                       Reciprocal reciprocal) {
  TransposedScales next(tile, row_scales, tile.k_begin);
  const float factor = reciprocal();
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    const TransposedScales own = next;
    next = TransposedScales(tile, row_scales, k + kStageK);
    own.store<kType>(*reinterpret_cast<TransposedStage*>(pipe.wait_until_free()), factor);
    pipe.full_barrier().arrive();
  }
}

// A transposing ldmatrix of the packed codes gives a lane four columns of two neighbouring rows.
// Two warps load the same 32 columns, and each takes two of every four.
template <FloatType kTokenType>
class TransposedReader {
  using Dequantizer = ShuffledDequantizer<kTokenType>;
  using Pair = HalfPair<kTokenType>;

 public:
  using Stage = TransposedStage;
  static constexpr FloatType kType = kTokenType;
  static constexpr float kRescale = Dequantizer::kRescale;

  struct Piece {
    uint32_t codes[2][4];  // by octet of rows, as the scales are
    uint4 scales[2];

    __device__ uint32_t loaded() const { return codes[0][0] | codes[1][0]; }
  };

  __device__ static int first_row() {
    return threadIdx.x / 64 * 32 + threadIdx.x % 32 / 4 * 4 + threadIdx.x / 32 % 2 * 2;
  }

  __device__ static float row_factor(int) { return 1; }

  __device__ void start(const Tile&) {}

  __device__ Piece read(const Stage& stage, int step) const {
    Piece piece;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_matrices<true>(piece.codes[half], stage.codes[step * kStepK + 32 * half] + codes_);
      piece.scales[half] = reinterpret_cast<const uint4*>(stage.scales[0][step])[scales_ + half];
    }
    return piece;
  }

  __device__ void dequantize(const Piece& piece, Fragments& fragments) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* octets = piece.codes[i / 2] + i % 2 * 2;
      const uint4& four = piece.scales[i / 2];
      const uint32_t first = i % 2 ? four.z : four.x, second = i % 2 ? four.w : four.y;
      uint32_t (&pairs)[4] = fragments[i];
      Dequantizer::dequantize_unscaled(prmt(octets[0], octets[1], own_bytes_), pairs);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        pairs[r] = bit_cast<uint32_t>(
            __hmul2(bit_cast<Pair>(pairs[r]), bit_cast<Pair>(r < 2 ? first : second)));
      }
    }
  }

 private:
  // In pieces of 16 bytes.
  const int codes_ = kept(threadIdx.x % 32 * 4 + (threadIdx.x / 64 ^ threadIdx.x / 2 % 4));
  const int scales_ = kept(first_row() / kBlockSize * kStageSteps * 8 + threadIdx.x % 4 * 2);
  const uint32_t own_bytes_ = kept(0x6240 + threadIdx.x / 32 % 2 * 0x1111);
};

}  // namespace nvfp4::sm90a
