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

template <FloatType kType, int kTokens>
class Mainloop {
  using Decoder = HalfDecoder<kType>;
  using Fragments = uint32_t[kStepK / 16][4];
  struct StepCodes {
    uint4 pieces[2][2];  // of 32 k, for each row
  };
  static constexpr int kSlotSteps = steps_per_slot(kTokens);

 public:
  using Sums = float[kTokens / 2];

  __device__ Mainloop(const Teamwork& team, const Pipe& weights, const Pipe& tokens)
      : weights_(weights),
        tokens_(tokens),
        finished_tokens_(tokens),
        flags_(team.config.flags),
        // Lane 0 frees a slot of x here, and lane 1 in the CTA that shares it.
        notify_(threadIdx.x % 32 < team.config.sharers ? team.rank() ^ int(threadIdx.x % 32) : -1) {
  }

  // While the tensor cores work on one step, the next is decoded into the other fragments.
  __device__ void multiply(const Tile& tile, Sums& sums) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    Fragments fragments[2];
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK) {
      const auto& stage = *reinterpret_cast<const WeightStage*>(weights_.wait_until_full());
      uint32_t scales[2][2];
      convert_scales(stage, scales);
      StepCodes codes = read_step(stage, 0);
      uint64_t x = 0;
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        decode_step(codes, scales, step, fragments[step % 2]);
        if (step + 1 < kStageSteps) codes = read_step(stage, step + 1);
        if (step % kSlotSteps == 0) {
          x = swizzled_descriptor(tokens_.wait_until_full());
          tokens_.advance();
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kStepK / 16; ++i) {
          const int offset = step % kSlotSteps * step_bytes(kTokens) + 32 * i;
          wgmma<kType>(sums, fragments[step % 2][i], x + offset / 16);
        }
        wgmma_commit();
        if (step == kStageSteps - 1) {
          if (!(flags_ & 1)) fence_async_proxy();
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
  __device__ static void convert_scales(const WeightStage& stage, uint32_t (&scales)[2][2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t quad = stage.scales[lane_row() + r][threadIdx.x % 4];
      scales[r][0] = Decoder::convert_scales(quad);
      scales[r][1] = Decoder::convert_scales(quad >> 16);
    }
  }

  __device__ static StepCodes read_step(const WeightStage& stage, int step) {
    StepCodes codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane_row() + i % 2;
      codes.pieces[i / 2][i % 2] = stage.codes[row][(2 * step + i / 2) ^ row % 8];
    }
    return codes;
  }

  __device__ void decode_step(const StepCodes& codes, const uint32_t (&scales)[2][2], int step,
                              Fragments& fragments) const {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint4 words = codes.pieces[piece][r];
        const auto pair = Decoder::with_offsets(__shfl_sync(kWholeWarp, scales[r][piece], step, 4));
        auto& first = fragments[2 * piece];
        auto& second = fragments[2 * piece + 1];
        Decoder::decode(prmt(words.x, words.y, own_bytes_), pair, 0, first[r], first[2 + r]);
        Decoder::decode(prmt(words.z, words.w, own_bytes_), pair, 1, second[r], second[2 + r]);
      }
    }
    pin(fragments);
  }

  __device__ void release_tokens() {
    if (notify_ >= 0) arrive_in(notify_, finished_tokens_.empty_barrier());
    finished_tokens_.advance();
  }

  Pipe weights_;
  Pipe tokens_;
  Pipe finished_tokens_;  // lags, since wgmma reads a slot in the background
  const int flags_;
  const int notify_;
  const uint32_t own_bytes_ = 0x40 + 0x11 * (threadIdx.x % 4);
};

}  // namespace nvfp4::sm90a
