// An MoE layer's ids, as the table of experts.cuh. nvfp4_gemv/core/routing.py defines the order.
#pragma once

#include "common/work/experts.cuh"

namespace nvfp4 {

// -1 if the id names none.
__device__ inline int expert_of(const Routing& routing, int pair, int experts) {
  const auto* id = static_cast<const uint32_t*>(routing.ids) + (int64_t(pair) << routing.wide_ids);
  const uint32_t low = load_afresh<4>(id), high = routing.wide_ids ? load_afresh<4>(id + 1) : 0;
  return high == 0 && low < experts ? int(low) : -1;
}

// For few pairs, which each CTA sorts for itself.
class RoutedTable : public ExpertTable {
 public:
  // As ExpertTable's, but it zeroes nothing. The first CTA writes the offsets and the places.
  template <class Prepare>
  __device__ void build_early(const LinearParams& p, const Routing& routing, int tile_tokens,
                              Prepare prepare) {
    const int pairs = p.tokens, experts = p.batches;
#pragma unroll 1
    for (bool guessed = true;; guessed = false) {
      fill_from_counts(experts, tile_tokens, [&](int* counts) {
        for_each_pair(pairs, [&](int pair) {
          const int expert = experts_of_[pair] = expert_of(routing, pair, experts);
          if (expert >= 0) places_[pair] = atomicAdd(counts + expert, 1);
        });
      });
      prepare();
      sort(pairs, routing.top_k);
      if (!guessed) break;
      wait_for_earlier_kernels();
      bool differs = false;
      for_each_pair(pairs, [&](int pair) {
        differs |= experts_of_[pair] != expert_of(routing, pair, experts);
      });
      if (!__syncthreads_or(differs)) break;
    }
    if (blockIdx.x > 0) return;
    write_offsets(routing.offsets);
    for_each_pair(pairs, [&](int pair) { routing.places[pair] = places_[pair]; });
    __syncwarp();
  }

  __device__ int token_at(int place) const { return tokens_[place]; }

 private:
  template <class Body>
  __device__ static void for_each_pair(int pairs, Body body) {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) body(pair);
  }

  // The counting gave an expert's pairs their places in no fixed order, and CTAs have to agree.
  __device__ void sort(int pairs, int top_k) {
    for_each_pair(pairs, [&](int pair) {
      if (experts_of_[pair] >= 0) unsorted_[begin_of(experts_of_[pair]) + places_[pair]] = pair;
    });
    __syncthreads();
    for_each_pair(pairs, [&](int pair) {
      const int expert = experts_of_[pair];
      int place = -1;
      if (expert >= 0) {
        place = begin_of(expert);
#pragma unroll 1
        for (int i = place, end = begin_of(expert + 1); i < end; ++i) place += unsorted_[i] < pair;
        tokens_[place] = unsigned(pair) / top_k;
      }
      places_[pair] = place;
    });
  }

  int16_t experts_of_[kMaxRoutedPairs];
  int16_t places_[kMaxRoutedPairs];
  int16_t unsorted_[kMaxRoutedPairs];
  int16_t tokens_[kMaxRoutedPairs];
};

}  // namespace nvfp4
