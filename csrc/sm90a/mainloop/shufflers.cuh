// Warps that put a slot of tokens into the order of common/format/shuffled_tokens.cuh, in place.
// Each takes an octet of tokens: beside the consumers, it would not keep up with two. From 64
// tokens on, shared memory has no time for this.
#pragma once

#include "common/format/shuffled_tokens.cuh"
#include "sm90a/schedule/tile_walk.cuh"

namespace nvfp4::sm90a {

// Where wgmma's swizzle puts the 16 bytes `piece` of a token in a slot.
template <int kTokens>
__device__ int piece_offset(int token, int piece) {
  return piece / 8 * step_bytes(kTokens) + token * 2 * kStepK + (piece % 8 ^ token % 8) * 16;
}

// Called by every warp, ahead of a barrier. The last ones have no other barriers to set up.
__device__ inline void open_copied(Barriers& barriers, int slots, int arrivals) {
  const int from_last = blockDim.x / 32 - 1 - warp_index();
  if (from_last < slots && elect_one()) {
    barriers.tokens_copied[from_last].init(arrivals);
    publish_barriers();
  }
}

// Eight lanes take the same half of a run.
template <int kTokens, class Schedule>
__device__ void shuffle_tokens(const Schedule& schedule, Barriers& barriers, Pipe tokens,
                               int octet) {
  const int token = 8 * octet + threadIdx.x % 8, half = threadIdx.x % 32 / 8;
  int from[4], to[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    from[i] = kept(piece_offset<kTokens>(token, k_of_half(half, i) / 8));
    to[i] = kept(piece_offset<kTokens>(token, 4 * half + i));
  }
  for_each_tile(schedule, [&](const Tile& tile) {
    const bool has_tokens = octet == 0 || tile.token + 8 * octet < tile.token_end;
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end;
         k += steps_per_slot(kTokens) * kStepK, tokens.advance()) {
      barriers.tokens_copied[tokens.index()].wait(tokens.parity());
#pragma unroll
      for (int step = 0; step < steps_per_slot(kTokens) && has_tokens; step += 2) {
        uint8_t* part = tokens.slot() + step * step_bytes(kTokens);
        uint4 words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = *reinterpret_cast<const uint4*>(part + from[i]);
        shuffle_half(words);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) *reinterpret_cast<uint4*>(part + to[i]) = words[i];
      }
      fence_async_proxy();
      tokens.full_barrier().arrive();
    }
  });
}

}  // namespace nvfp4::sm90a
