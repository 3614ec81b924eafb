// What the warps of both wgmma kernels do with a CTA's tiles: copy the scales, or consume.
#pragma once

#include <algorithm>

#include "common/host/launch.cuh"
#include "sm90a/mainloop/depth.cuh"
#include "sm90a/mainloop/producers.cuh"
#include "sm90a/mainloop/queues.cuh"
#include "sm90a/mainloop/readers.cuh"
#include "sm90a/mainloop/shufflers.cuh"
#include "sm90a/mainloop/tile_output.cuh"
#include "sm90a/schedule/tile_walk.cuh"

namespace nvfp4::sm90a {

template <int kCopiers, class Schedule>
__device__ void produce_scales(const Schedule& schedule, Pipe weights) {
  WaitOnce wait(!schedule.static_weight());
  for_each_tile(schedule, [&](const Tile& tile) {
    copy_scales<Schedule::kAligned, kCopiers>(tile, weights, wait);
  });
  wait_for_own_copies();
}

// Called by the consumers, while earlier kernels finish. A stage's codes are one request: TMA would
// take 13 ns over each row's.
template <bool kMayPair>
__device__ void prefetch_tile(const Tile& tile, int stages = 1) {
  const Problem& problem = *tile.problem;
  const LinearParams& p = problem.params;
  if (warp_index() == 0 && problem.forms.maps_codes() && elect_one()) {
    int k = tile.k_begin;
#pragma unroll 1
    do prefetch_box(problem.codes, problem.codes_at<kMayPair>(tile.batch, tile.row, k));
    while (--stages > 0 && (k += kStageK) < tile.k_end);
  }
  const int row = tile.row + threadIdx.x % kTileRows;
  if (threadIdx.x < kTileRows) return RowTerms::prefetch(p, tile.batch, row);
  // In the blocked layout four rows share a line, and each step has its own.
  const int k = min(tile.k_begin + row % kStageSteps * kStepK, int(p.k) - 1);
  if (row < p.n)
    prefetch_to_l2(scale_row(p.weight, tile.batch, row) + scale_column(p.weight, k / kBlockSize));
}

template <int kTokens, class Schedule, class Reader>
__device__ __forceinline__ void consume(const Schedule& schedule, const Queues& queues,
                                        Reader reader, int prefetched = 1, float factor = 1) {
  Mainloop mainloop(queues.weights, queues.tokens);
  TileWalk walk(schedule);
  int next_size = 0;
  walk.take_while([&](const Tile& tile) {
    if (prefetched > 0) prefetch_tile<is_narrow(kTokens)>(tile, prefetched);
    __syncwarp();
    next_size = tile.problem->tile_tokens;
    return false;
  });
  wait_for_earlier_kernels();
  // Inlined, since a call would break the pipeline of wgmmas.
  const auto take_tiles = [&](auto size) __attribute__((always_inline)) {
    constexpr int kSize = decltype(size)::kValue;
    if (kTokens == kOwnTile && next_size != kSize) return;
    walk.take_while([&](const Tile& tile) __attribute__((always_inline)) {
      next_size = tile.problem->tile_tokens;
      if (kTokens == kOwnTile && next_size != kSize) return false;
      const TileOutput<kSize / 2, Schedule::kTerms> output(tile, Reader::first_row());
      float sums[kSize / 2];
      reader.start(tile);
      mainloop.multiply<kSize>(tile, reader, sums);
      const Share share(tile, kSize, !kHasStreamK<Schedule>);
      if constexpr (kHasStreamK<Schedule>) {
        const StreamK& stream_k = *stream_k_of(schedule);
        if (tile.k_begin > 0) return send_sums(stream_k, sums), true;
        if (tile.k_end < tile.problem->params.k) collect_sums(stream_k, sums);
      } else if (split_count() > 1) {
        exchange_sums(tile, share, sums, queues.barriers.inbox, queues.received);
      }
      const float rescale = Reader::kRescale * factor;
      output.store(share, sums, {rescale * reader.row_factor(0), rescale * reader.row_factor(1)});
      // Or the assembler doubts that the warp is whole, and the mainloop grows by a tenth.
      if (Schedule::kTerms == Terms::kOfExperts) __syncwarp();
      return true;
    });
  };
  // One loop after another. In a loop around a switch, what each size hoists would add up.
  if constexpr (kTokens == kOwnTile) {
    for_each_tile_size(take_tiles);
  } else {
    take_tiles(TileSize<kTokens>{});
  }
}

}  // namespace nvfp4::sm90a
