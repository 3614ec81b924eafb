// The order of k that ShuffledReader (sm90a/readers.cuh) wants of its tokens.
//
// A row is cut into runs of 64 k, the last padded with zeros. In a run, lane t of a quad decodes
// block t, a word at a time, and pair i of a word has its codes i and i + 4. wgmma gives that lane
// the t-th pair of every 16 bytes. So the 16 bytes 4w + i of a run hold pair i of word w of each of
// the four blocks.
#pragma once

#include "common/half_decode.cuh"
#include "common/math.h"

namespace nvfp4 {

constexpr int kShuffledRun = 64;
constexpr int kShuffledHalf = kShuffledRun / 2;

__host__ __device__ inline int64_t shuffled_pitch(int64_t k) {
  return ceil_div(k, kShuffledRun) * kShuffledRun;
}

// A row's half h holds word h % 2 of the blocks of run h / 2. This is where that of `block` starts.
__device__ inline int k_of_half(int half, int block) {
  return half / 2 * kShuffledRun + block * kBlockSize + half % 2 * 8;
}

// Turns those four words' values into the half's 64 bytes.
__device__ inline void shuffle_half(uint4 (&words)[4]) {
  uint4 pairs[4];
#pragma unroll
  for (int t = 0; t < 4; ++t) pairs[t] = ShuffledDecoder<FloatType::kBFloat16>::shuffle(words[t]);
  words[0] = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
  words[1] = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
  words[2] = {pairs[0].z, pairs[1].z, pairs[2].z, pairs[3].z};
  words[3] = {pairs[0].w, pairs[1].w, pairs[2].w, pairs[3].w};
}

}  // namespace nvfp4
