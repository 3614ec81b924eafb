// Turns offsets in device memory into work. Each CTA builds the table for itself.
//
// An expert's tokens are cut into pieces of at most one tile, and the pieces of all the experts are
// numbered in order. An expert with no tokens has no piece, so its weight is never read.
#pragma once

#include "common/epilogue/fragment.cuh"
#include "common/error.h"
#include "common/math.h"

namespace nvfp4 {

inline void check_experts(const ExpertParams& params) {
  const LinearParams& p = params.linear;
  require(p.batches >= 1 && p.batches <= kMaxExperts && p.tokens <= 1 << 30 &&
              p.x.batch_stride == 0 && p.out.batch_stride == 0,
          "expected 1 to 1,024 experts, and one x and out of at most 2^30 rows");
  check_terms(p, Terms::kOfExperts);
}

// The most pieces that any offsets can give.
inline int64_t most_pieces(const LinearParams& p, int tile_tokens) {
  const int64_t active = p.batches < p.tokens ? p.batches : p.tokens;
  return active + (p.tokens - active) / tile_tokens;
}

__device__ inline int end_of(int tokens, const int32_t* offset) {
  return max(0, min(int(load_afresh<4>(offset)), tokens));
}

// Called by every thread of the grid. A warp takes a row of the output.
__device__ inline void zero_rows_from(int first, const LinearParams& p) {
  const int warps = blockDim.x / 32, columns = p.n >> p.gated;
#pragma unroll 1
  for (int token = first + threadIdx.x / 32 * gridDim.x + blockIdx.x; token < p.tokens;
       token += warps * gridDim.x) {
    uint16_t* row = address_of(p.out, 0, token, 0);
    const int whole = p.out.column_stride == 1 && aligned_to(16, row) ? columns / 8 : 0;
#pragma unroll 1
    for (int i = threadIdx.x % 32; i < whole; i += 32) reinterpret_cast<uint4*>(row)[i] = {};
#pragma unroll 1
    for (int i = 8 * whole + threadIdx.x % 32; i < columns; i += 32)
      row[i * p.out.column_stride] = 0;
  }
  __syncwarp();
}

struct ExpertPiece {
  int expert;
  int token;
  int token_end;  // of the expert, not of the piece
};

class alignas(16) ExpertTable {
 public:
  __device__ static void prefetch(const LinearParams& p, const int32_t* offsets) {
    if (threadIdx.x * 8 < p.batches) prefetch_to_l2(offsets + threadIdx.x * 8);
  }

  // Called by every thread. Waits for earlier kernels, and zeroes the rows past the last offset.
  // It starts from a guess: the offsets as they are while earlier kernels still run. They are
  // seldom written that late. `prepare` follows each attempt, and may do no more than prefetch.
  template <class Prepare>
  __device__ void build_early(const LinearParams& p, const int32_t* offsets, int tile_tokens,
                              Prepare prepare) {
#pragma unroll 1
    for (bool guessed = true;; guessed = false) {
      fill(p.batches, p.tokens, offsets, tile_tokens);
      prepare();
      if (!guessed) break;
      wait_for_earlier_kernels();
      bool differs = false;
#pragma unroll 1
      for (int i = threadIdx.x; i < experts_; i += blockDim.x)
        differs |= ends_[i] != end_of(p.tokens, offsets + i);
      if (!__syncthreads_or(differs)) break;
    }
    zero_the_rest(p);
  }

  __device__ int pieces() const { return pieces_before_[experts_]; }

  // The row of x that has this place among the sorted tokens.
  __device__ int token_at(int place) const { return place; }

  __device__ int begin_of(int expert) const { return expert == 0 ? 0 : ends_[expert - 1]; }

  __device__ ExpertPiece operator[](int piece) const {
    int expert = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(experts_)); step > 0; step >>= 1) {
      const int next = min(expert + step, experts_);
      expert = pieces_before_[next] <= piece ? next : expert;
    }
    return {expert, begin_of(expert) + (piece - pieces_before_[expert]) * tile_tokens_,
            ends_[expert]};
  }

  // The steps of `build_early`. Every thread calls them.
  __device__ void fill(int experts, int tokens, const int32_t* offsets, int tile_tokens) {
#pragma unroll 1
    for (int i = threadIdx.x; i < experts; i += blockDim.x) ends_[i] = end_of(tokens, offsets + i);
    __syncthreads();
    if (warp_index() == 0) number_pieces(experts, tile_tokens);
    __syncthreads();
  }

  // In place of `fill`: `count(counts)` adds up each expert's tokens, from zeros.
  template <class Count>
  __device__ void fill_from_counts(int experts, int tile_tokens, Count count) {
#pragma unroll 1
    for (int i = threadIdx.x; i < experts; i += blockDim.x) ends_[i] = 0;
    __syncthreads();
    count(ends_);
    __syncthreads();
    if (warp_index() == 0) number_pieces<true>(experts, tile_tokens);
    __syncthreads();
  }

  __device__ void write_offsets(int32_t* offsets) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < experts_; i += blockDim.x) offsets[i] = ends_[i];
  }

  __device__ void zero_the_rest(const LinearParams& p) const {
    zero_rows_from(ends_[experts_ - 1], p);
  }

 private:
  // The combination of the values of the lanes before this one, from 0.
  template <class Combine>
  __device__ static int scan_before(int value, Combine combine) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int other = __shfl_up_sync(kWholeWarp, value, distance);
      if (lane >= distance) value = combine(value, other);
    }
    value = __shfl_up_sync(kWholeWarp, value, 1);
    return lane == 0 ? 0 : value;
  }

  // A lane takes a run of experts. An offset that falls counts as the largest one before it.
  template <bool kFromCounts = false>
  __device__ void number_pieces(int experts, int tile_tokens) {
    const int run = ceil_div(experts, 32);
    const int first = min(int(threadIdx.x) * run, experts), last = min(first + run, experts);
    int end = 0, count = 0;
    const auto combine = [](int a, int b) { return kFromCounts ? a + b : max(a, b); };
    for (int i = first; i < last; ++i) end = combine(end, ends_[i]);
    end = scan_before(end, combine);
    for (int i = first; i < last; ++i) {
      const int tokens = combine(end, ends_[i]) - end;
      count += tokens <= tile_tokens ? tokens > 0 : ceil_div(tokens, tile_tokens);
      ends_[i] = end += tokens;
      pieces_before_[i + 1] = count;
    }
    count = scan_before(count, [](int a, int b) { return a + b; });
    for (int i = first; i < last; ++i) pieces_before_[i + 1] += count;
    if (threadIdx.x == 0) {
      pieces_before_[0] = 0;
      experts_ = experts;
      tile_tokens_ = tile_tokens;
    }
  }

  int experts_;
  int tile_tokens_;
  int ends_[kMaxExperts];
  int pieces_before_[kMaxExperts + 1];
};

}  // namespace nvfp4
