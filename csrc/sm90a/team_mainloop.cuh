// The consumers for few tokens, where decoding is the limit and two warps for each scheduler cannot
// hide its latencies. Two teams of two warpgroups take the same rows, as in mainloop.cuh, and each
// takes half of every step. At the end the second leaves its sums for the first, in the tile's last
// two slots of x.
#pragma once

#include "sm90a/mainloop.cuh"

namespace nvfp4::sm90a {

template <FloatType kType, bool kAligned>
class TeamMainloop {
  using Decoder = OrderedDecoder<kType>;

 public:
  static constexpr float kRescale = Decoder::kRescale;

  __device__ TeamMainloop(const Pipe& weights, const Pipe& tokens)
      : weights_(weights), tokens_(tokens), finished_tokens_(tokens) {}

  // Only the first team ends with the whole sums.
  template <int kTokens>
  __device__ void multiply(const Tile& tile, float (&sums)[kTokens / 2]) {
    static_assert(2 * steps_per_slot(kTokens) == kStageSteps);
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
    uint32_t fragments[2][2][4];
    // Lane t converts the team's scales of step t.
    const int own_scales = threadIdx.x % 4 * 4 + 2 * team_;
    const int scale_offsets[2] = {kept(scales_in_stage<kAligned>(tile, 0) + own_scales),
                                  kept(scales_in_stage<kAligned>(tile, 1) + own_scales)};
#pragma unroll 1
    for (int left = (tile.k_end - tile.k_begin) / kStageK, first = true; left > 0;
         --left, first = false) {
      const auto& stage = *reinterpret_cast<const WeightStage*>(weights_.wait_until_full());
      const uint32_t scales[2] = {converted(stage.scales + scale_offsets[0]),
                                  converted(stage.scales + scale_offsets[1])};
      uint64_t x = 0;
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
#pragma unroll
        for (int r = 0; r < 2; ++r) decode(stage, scales[r], step, r, fragments[step % 2]);
#pragma unroll
        for (auto& fragment : fragments[step % 2]) pin(fragment);
        if (step % 2 == 0) {
          x = swizzled_descriptor(tokens_.wait_until_full()) + team_ * kStepK / 16;
          tokens_.advance();
        }
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          const int offset = step % 2 * step_bytes(kTokens) + block * 2 * kBlockSize;
          wgmma<kType>(sums, fragments[step % 2][block], x + offset / 16);
        }
        wgmma_commit();
        if (step == kStageSteps - 1) {
          fence_async_proxy();
          weights_.release();
          weights_.advance();
        }
        wgmma_wait<1>();
        if (step == 0 ? !first : step == 2 && left > 1) release_slot(finished_tokens_);
      }
    }
    wgmma_wait<0>();
    pin(sums);
    hand_over(sums);
  }

 private:
  __device__ static uint32_t converted(const uint8_t* two) {
    return Decoder::convert_scales(multiply_add(two[1], 1 << 8, two[0]));
  }

  __device__ void decode(const WeightStage& stage, uint32_t scales, int step, int r,
                         uint32_t (&fragments)[2][4]) const {
    const uint4 words = *reinterpret_cast<const uint4*>(
        reinterpret_cast<const uint8_t*>(stage.codes[r]) + (first_piece_ ^ (2 * step + r) * 16));
    const auto pair = Decoder::with_offsets(__shfl_sync(kWholeWarp, scales, step, 4));
    Decoder::decode(prmt(words.x, words.y, own_bytes_), pair, 0, fragments[0][r],
                    fragments[0][2 + r]);
    Decoder::decode(prmt(words.z, words.w, own_bytes_), pair, 1, fragments[1][r],
                    fragments[1][2 + r]);
  }

  template <int kCount>
  __device__ void hand_over(float (&sums)[kCount]) {
    Pipe held = finished_tokens_;
    float4* halves[2];
    for (float4*& half : halves) {
      half = reinterpret_cast<float4*>(held.slot()) + threadIdx.x % kConsumers;
      held.advance();
    }
    const auto place = [&](int i) -> float4& {
      return halves[i / (kCount / 2)][i % (kCount / 2) / 4 * kConsumers];
    };
    sync_threads(1, 2 * kConsumers);
    if (team_ == 1) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        place(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    }
    sync_threads(1, 2 * kConsumers);
    if (team_ == 0) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) add_to(sums + i, place(i));
    }
    fence_async_proxy();
    release_slot(finished_tokens_);
    release_slot(finished_tokens_);
  }

  Pipe weights_;
  Pipe tokens_;
  Pipe finished_tokens_;
  const int team_ = warp_index() / kConsumerWarps;
  const int first_piece_ = kept((8 * lane_row() + (team_ ^ lane_row() % 8)) * 16);
  const uint32_t own_bytes_ = 0x40 + 0x11 * (threadIdx.x % 4);
};

}  // namespace nvfp4::sm90a
