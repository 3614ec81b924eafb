// The order of k that ShuffledReader (sm90a/mainloop/readers.cuh) wants of its tokens.
//
// A row is cut into runs of 64 k, the last padded with zeros. In a run, lane t of a quad
// dequantises block t, a word at a time, and pair i of a word has its codes i and i + 4. wgmma
// gives that lane the t-th pair of every 16 bytes. So the 16 bytes 4w + i of a run hold pair i of
// word w of each of the four blocks.
#pragma once

#include <algorithm>

#include "common/error.h"
#include "common/format/dequantizers.cuh"
#include "common/math.h"

namespace nvfp4 {

constexpr int kShuffledRun = 64;

__host__ __device__ inline int64_t shuffled_pitch(int64_t k) {
  return ceil_div(k, kShuffledRun) * kShuffledRun;
}

// A row's half h holds word h % 2 of the blocks of run h / 2. This is where that of `block` starts.
__device__ inline int k_of_half(int half, int block) {
  return half / 2 * kShuffledRun + block * kBlockSize + half % 2 * 8;
}

// Eight lanes take a run, so that their loads and stores are contiguous. Each writes its `piece` of
// the row's 16 bytes, and reads the eight values from this k on.
__device__ inline int k_to_shuffle(int piece) { return k_of_half(piece / 4, piece % 4); }

// Called by whole warps, with those values. A quad transposes its pairs.
__device__ inline uint4 shuffle_in_quad(uint4 values) {
  const uint4 own = ShuffledDequantizer<FloatType::kBFloat16>::shuffle(values);
  uint32_t pairs[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool is_upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      uint32_t &first = pairs[low], &second = pairs[low + distance];
      const uint32_t other = __shfl_xor_sync(kWholeWarp, is_upper ? first : second, distance);
      first = is_upper ? other : first;
      second = is_upper ? second : other;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// The same within one thread: turns a half's four words into its 64 bytes.
__device__ inline void shuffle_half(uint4 (&words)[4]) {
  uint4 pairs[4];
#pragma unroll
  for (int t = 0; t < 4; ++t)
    pairs[t] = ShuffledDequantizer<FloatType::kBFloat16>::shuffle(words[t]);
  words[0] = {pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x};
  words[1] = {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y};
  words[2] = {pairs[0].z, pairs[1].z, pairs[2].z, pairs[3].z};
  words[3] = {pairs[0].w, pairs[1].w, pairs[2].w, pairs[3].w};
}

// Makes a compact, shuffled copy of x, in pieces of 16 bytes.
struct TokenShuffle {
  static constexpr int kLoads = 4;

  DenseMatrix x;
  int k;
  unsigned pieces;
  Divisor row_pieces;
  Divisor tokens;
  uint4* out;

  TokenShuffle(const DenseMatrix& x, int64_t tokens, int64_t k, int64_t batches, uint4* out)
      : x(x),
        k(k),
        pieces(batches * tokens * shuffled_pitch(k) / 8),
        row_pieces(shuffled_pitch(k) / 8),
        tokens(std::max<int64_t>(tokens, 1)),
        out(out) {
    require(batches * tokens * shuffled_pitch(k) / 8 <= 1 << 30, "expected under 16 GiB of tokens");
  }

  // Called by whole warps. A thread takes kLoads pieces.
  __device__ void copy(unsigned first, unsigned step, WaitOnce& wait) const {
    const uint16_t* from[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      unsigned piece = first + i * step;
      const bool exists = piece < pieces;
      unsigned token = row_pieces.take_from(piece);
      const unsigned batch = tokens.take_from(token);
      const auto* row =
          static_cast<const uint16_t*>(x.data) + batch * x.batch_stride + token * x.row_stride;
      from[i] = exists && k_to_shuffle(piece) < k ? row + k_to_shuffle(piece) : nullptr;
    }
    wait();
    uint32_t words[kLoads][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (from[i]) load_once(words[i], from[i]);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 values = shuffle_in_quad({words[i][0], words[i][1], words[i][2], words[i][3]});
      if (first + i * step < pieces) out[first + i * step] = values;
    }
  }
};

}  // namespace nvfp4
