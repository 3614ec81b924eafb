// How a tile's sums meet: across a CTA's warps, and then across the CTAs that share the tile. Both
// add in a fixed order, so the bits never vary.
#pragma once

#include "common/work/flags.cuh"
#include "sm80/tiled/stages.cuh"

namespace nvfp4::sm80 {

template <class Shape>
struct TileSums {
  static constexpr int kQuads = Shape::kRowTiles * Shape::kOctets;
  float values[Shape::kRowTiles][4 * Shape::kOctets] = {};

  __device__ float4 quad(int i) const {
    const float* four = values[i / Shape::kOctets] + i % Shape::kOctets * 4;
    return {four[0], four[1], four[2], four[3]};
  }

  __device__ void add(int i, float4 part) {
    add_to(values[i / Shape::kOctets] + i % Shape::kOctets * 4, part);
  }

  __device__ static int first_token() { return threadIdx.x % 4 * 2; }
  __device__ static bool is_used(int i, int tokens) {
    return first_token() + i % Shape::kOctets * 8 < tokens;
  }

  // Every consumer calls it, with the stage just read. The first warps get the sums.
  __device__ void add_across_warps(uint8_t* stage, int tokens) {
    if constexpr (Shape::kKWarps > 1) {
      constexpr int kSenders = Shape::kConsumers - Shape::kOwners;
      constexpr int kRound = Shape::kStageBytes / (kSenders * sizeof(float4));
      float4* slots = reinterpret_cast<float4*>(stage) + threadIdx.x;
      const bool is_owner = threadIdx.x < Shape::kOwners;
#pragma unroll
      for (int first = 0; first < kQuads; first += kRound) {
        sync_threads(kSumsBarrier, Shape::kConsumers);
#pragma unroll
        for (int i = first; i < min(first + kRound, kQuads); ++i) {
          if (!is_owner && is_used(i, tokens))
            slots[(i - first) * kSenders - Shape::kOwners] = quad(i);
        }
        sync_threads(kSumsBarrier, Shape::kConsumers);
        if (!is_owner) continue;
#pragma unroll
        for (int i = first; i < min(first + kRound, kQuads); ++i) {
#pragma unroll
          for (int from = 0; from < kSenders; from += Shape::kOwners)
            if (is_used(i, tokens)) add(i, slots[(i - first) * kSenders + from]);
        }
      }
    }
  }
};

// Each warp of a sender leaves its sums in L2 and raises a flag, for its like in the owner.
template <class Shape>
class Handoff {
  using Sums = TileSums<Shape>;
  static constexpr int kWarps = Shape::kOwners / 32;
  static constexpr int kFlagBytes = 128;
  static_assert(kWarps * sizeof(Flag) <= kFlagBytes);

 public:
  static constexpr int kBytesPerCta = kFlagBytes + Shape::kTokens * Shape::kRows * 4;

  __device__ explicit Handoff(uint8_t* workspace) : workspace_(workspace) {}

  __device__ void send(const Sums& sums, int tokens) const {
#pragma unroll
    for (int i = 0; i < Sums::kQuads; ++i) {
      if (Sums::is_used(i, tokens)) __stcg(slot(own_place()) + i * Shape::kOwners, sums.quad(i));
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) flag(own_place()).raise();
  }

  // From the CTAs after this one whose runs start within `stages_left` of its end.
  __device__ void collect(Sums& sums, int tokens, const Shares& shares, int stages_left) const {
    const int tile_end = shares.start(own_place() + 1) + stages_left;
#pragma unroll 1
    for (int first = own_place() + 1; shares.start(first) < tile_end && first < gridDim.x;
         first += 32) {
      // A look takes a trip to L2, so each lane looks at another sender.
      const int place = first + threadIdx.x % 32;
      const bool sends = place < gridDim.x && shares.start(place) < tile_end;
      if (sends) {
        while (!flag(place).is_raised()) continue;
        flag(place).lower();
      }
      const int senders = __popc(__ballot_sync(kWholeWarp, sends));
      __syncwarp();
      add_parts(sums, tokens, first, first + senders);
    }
  }

 private:
  __device__ Flag& flag(int place) const {
    return reinterpret_cast<Flag*>(workspace_ + place * kFlagBytes)[threadIdx.x / 32];
  }

  __device__ float4* slot(int place) const {
    return reinterpret_cast<float4*>(workspace_ + gridDim.x * kFlagBytes) +
           place * Sums::kQuads * Shape::kOwners + threadIdx.x;
  }

  // As many loads are in flight as registers allow.
  __device__ void add_parts(Sums& sums, int tokens, int first, int end) const {
    constexpr int kInFlight = Sums::kQuads <= 4 ? 4 * Sums::kQuads : 16;
    constexpr int kQuads = Sums::kQuads < kInFlight ? Sums::kQuads : kInFlight;
    constexpr int kSenders = kInFlight / kQuads;
    static_assert(Sums::kQuads % kQuads == 0);
#pragma unroll 1
    for (int place = first; place < end; place += kSenders) {
#pragma unroll
      for (int quad = 0; quad < Sums::kQuads; quad += kQuads) {
        float4 parts[kSenders * kQuads] = {};
#pragma unroll
        for (int i = 0; i < kSenders * kQuads; ++i) {
          if (place + i / kQuads < end && Sums::is_used(quad + i % kQuads, tokens))
            parts[i] = __ldcg(slot(place + i / kQuads) + (quad + i % kQuads) * Shape::kOwners);
        }
#pragma unroll
        for (int i = 0; i < kSenders * kQuads; ++i) sums.add(quad + i % kQuads, parts[i]);
      }
    }
  }

  uint8_t* workspace_;
};

}  // namespace nvfp4::sm80
