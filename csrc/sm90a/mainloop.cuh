// The wgmma kernels' consumers: weights decoded in registers are A, and tokens are B.
//
// Lane 4g + t of a warp serves the warp's rows 2g and 2g + 1, in the roles of wgmma's rows g and
// g + 8, so that its two outputs for a token are neighbours in memory. x stays in its natural
// order, which gives the lane byte t of every word of codes.
#pragma once

#include "common/half_decode.cuh"
#include "sm90a/tiles.cuh"
#include "sm90a/wgmma.cuh"

namespace nvfp4::sm90a {

// The first of this consumer thread's two rows in a tile.
__device__ inline int lane_row() { return threadIdx.x / 4 * 2; }

template <FloatType kType, bool kAligned>
class Mainloop {
  using Decoder = OrderedDecoder<kType>;
  static constexpr int kStepBlocks = kStepK / kBlockSize;

  // Two blocks of each of the lane's rows.
  struct Piece {
    uint4 codes[2];
    uint32_t scales[2];
  };

 public:
  __device__ Mainloop(const Pipe& weights, const Pipe& tokens)
      : weights_(weights), tokens_(tokens), finished_tokens_(tokens) {
#pragma unroll
    for (int index = 0; index < 8; ++index)
      piece_offsets_[index] = kept((8 * lane_row() + (index ^ lane_row() % 8)) * 16);
  }

  // While the tensor cores work on one step, the next is decoded into the other fragments.
  template <int kTokens>
  __device__ void multiply(const Tile& tile, float (&sums)[kTokens / 2]) {
    constexpr int kSlotSteps = steps_per_slot(kTokens);
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    uint32_t fragments[2][kStepBlocks][4];
    const int scale_offsets[2] = {scale_offset(tile, 0), scale_offset(tile, 1)};
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK) {
      const auto& stage = *reinterpret_cast<const WeightStage*>(weights_.wait_until_full());
      uint32_t scales[2][2];
      convert_scales(stage, scale_offsets, scales);
      Piece next = read_piece(stage, scales, 0);
      uint64_t x = 0;
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
#pragma unroll
        for (int index = 2 * step; index < 2 * step + 2; ++index) {
          const Piece piece = next;
          if (index + 1 < 2 * kStageSteps) next = read_piece(stage, scales, index + 1);
          decode(piece, 0, fragments[step % 2][index % 2 * 2]);
          decode(piece, 1, fragments[step % 2][index % 2 * 2 + 1]);
        }
        if (step % kSlotSteps == 0) {
          x = swizzled_descriptor(tokens_.wait_until_full());
          tokens_.advance();
        }
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < kStepBlocks; ++block) {
          const int offset = step % kSlotSteps * step_bytes(kTokens) + block * 2 * kBlockSize;
          wgmma<kType>(sums, fragments[step % 2][block], x + offset / 16);
        }
        wgmma_commit();
        if (step == kStageSteps - 1) {
          fence_async_proxy();
          weights_.release();
          weights_.advance();
        }
        wgmma_wait<1>();
        if (step % kSlotSteps == 0 && (step > 0 || k > tile.k_begin)) release_tokens();
      }
    }
    wgmma_wait<0>();
    pin(sums);
    release_tokens();
  }

 private:
  // Every lane needs all of its rows' scales. Lane t converts those of step t, for the other three.
  __device__ static int scale_offset(const Tile& tile, int r) {
    const int row = lane_row() + r, in_row = threadIdx.x % 4 * kStepBlocks;
    if constexpr (kAligned) return row * kScaleBytes + in_row;
    if (!tile.problem->forms.skewed_scales) return kept(row * kScaleBytes + in_row);
    const int skew = scale_skew<8>(tile.problem->params.weight, tile.batch, tile.row + row);
    return kept(row * kSkewedScaleBytes + skew + in_row);
  }

  __device__ static void convert_scales(const WeightStage& stage, const int (&offsets)[2],
                                        uint32_t (&scales)[2][2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto* words = reinterpret_cast<const uint32_t*>(stage.scales + (offsets[r] & ~3));
      const uint32_t quad = kAligned ? words[0] : __funnelshift_r(words[0], words[1], 8 * offsets[r]);
      scales[r][0] = Decoder::convert_scales(quad);
      scales[r][1] = Decoder::convert_scales(quad >> 16);
    }
  }

  __device__ Piece read_piece(const WeightStage& stage, const uint32_t (&scales)[2][2],
                              int index) const {
    Piece piece;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      piece.codes[r] = *reinterpret_cast<const uint4*>(
          reinterpret_cast<const uint8_t*>(stage.codes[r]) + piece_offsets_[index ^ r]);
      piece.scales[r] = __shfl_sync(kWholeWarp, scales[r][index % 2], index / 2, 4);
    }
    return piece;
  }

  __device__ void decode(const Piece& piece, int block, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint4& words = piece.codes[r];
      const uint32_t own =
          block == 0 ? prmt(words.x, words.y, own_bytes_) : prmt(words.z, words.w, own_bytes_);
      Decoder::decode(own, Decoder::with_offsets(piece.scales[r]), block, fragment[r],
                      fragment[2 + r]);
    }
    pin(fragment);
  }

  __device__ void release_tokens() {
    finished_tokens_.release_as_warp();
    finished_tokens_.advance();
  }

  Pipe weights_;
  Pipe tokens_;
  Pipe finished_tokens_;  // lags, since wgmma reads a slot in the background
  int piece_offsets_[8];  // of the lane's first row, in a stage
  const uint32_t own_bytes_ = 0x40 + 0x11 * (threadIdx.x % 4);
};

}  // namespace nvfp4::sm90a
