// The warp-specialised wgmma kernel.
//
// A CTA owns a tile of 128 weight rows by up to 256 tokens. One warpgroup produces (producers.cuh);
// two consume 64 rows each (mainloop.cuh); and a fourth may shuffle the tokens (shufflers.cuh).
// CTAs are persistent, and take Works in turn from a schedule. Where Works are too few to fill the
// GPU, a cluster splits each one's K (common/cluster.cuh), and takes no other; or, if the schedule
// has a `spread`, CTAs take even runs of stages (spread.h).
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "sm90a/depth.cuh"
#include "sm90a/producers.cuh"
#include "sm90a/queues.cuh"
#include "sm90a/readers.cuh"
#include "sm90a/shufflers.cuh"
#include "sm90a/tile_output.cuh"
#include "sm90a/tile_walk.cuh"

namespace nvfp4::sm90a {

template <int kCopiers, class Schedule>
__device__ void produce_scales(const Schedule& schedule, Pipe weights) {
  WaitOnce wait(!schedule.static_weight());
  for_each_tile(schedule, [&](const Tile& tile) {
    copy_scales<Schedule::kAligned, kCopiers>(tile, weights, wait);
  });
  wait_for_own_copies();
}

template <FloatType kType, int kTokens, class Schedule>
__device__ void produce(const Schedule& schedule, int warp, Pipe weights, Pipe tokens,
                        Barrier* tokens_copied) {
  WaitOnce wait(warp == 0 || !schedule.static_weight());
  if (warp >= 2) {
    produce_scales<kScaleCopiers>(schedule, weights);
  } else if (warp == 1) {
    if (elect_one())
      for_each_tile(schedule,
                    [&](const Tile& tile) { copy_codes<Schedule::kAligned>(tile, weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens<kType == FloatType::kFloat8 ? 1 : 2>(
          tile, kTokens == kOwnTile ? tile.problem->tile_tokens : kTokens, tokens, tokens_copied,
          wait);
    });
  }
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
                                        Reader reader, int prefetched = 1) {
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
      const TileOutput output(tile);
      float sums[kSize / 2];
      mainloop.multiply<kSize>(tile, reader, sums);
      const Share share(tile, kSize, !kSpreads<Schedule>);
      if constexpr (kSpreads<Schedule>) {
        const Spread& spread = *spread_of(schedule);
        if constexpr (is_narrow(kSize)) {
          if (tile.k_begin > 0) return send_parcels(spread, sums), true;
          if (tile.k_end < tile.problem->params.k) collect_parcels(spread, sums);
        } else {
          if (tile.k_begin > 0) return send_sums(spread, sums), true;
          if (tile.k_end < tile.problem->params.k) collect_sums(spread, sums);
        }
      } else if (split_count() > 1) {
        exchange_sums(tile, share, sums, queues.barriers.inbox, queues.received);
      }
      output.template store<Schedule::kTerms>(share, sums, Reader::kRescale);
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

// The threads that shuffle tokens which come in their natural order, where that pays.
template <class Reader, int kTokens>
constexpr int kShufflingThreads = 0;
template <FloatType kType, bool kAligned>
constexpr int kShufflingThreads<OrderedReader<kType, kAligned>, 32> = 128;

template <class Reader, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads + kShufflingThreads<Reader, kTokens>, 1)
    wgmma_kernel(const __grid_constant__ Schedule schedule, const Slots slots) {
  constexpr int kShufflers = kShufflingThreads<Reader, kTokens>;
  let_next_kernel_start();
  const int token_bytes = kTokens == kOwnTile ? slots.token_bytes : slot_bytes(kTokens);
  const Queues queues =
      open_queues<Schedule>({slots.weights, slots.tokens, slots.lead, token_bytes}, kScaleCopiers,
                            kShufflers > 0 ? kShufflers : 1);
  Barriers& barriers = queues.barriers;
  if (kShufflers > 0) open_copied(barriers, slots.tokens, 1);
  schedule.prepare(shared_of(schedule));
  __syncthreads();

  const int producer = warp_index() - kConsumerWarps;
  if constexpr (kShufflers > 0) {
    if (producer < 0) {
      consume<kTokens>(schedule, queues, ShuffledReader<Reader::kType, Schedule::kAligned>());
    } else if (producer < 4) {
      produce<Reader::kType, kTokens>(schedule, producer, queues.weights, queues.tokens,
                                      barriers.tokens_copied);
    } else {
      shuffle_tokens<kTokens>(schedule, barriers, queues.tokens, producer - 4);
    }
  } else if (producer >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce<Reader::kType, kTokens>(schedule, producer, queues.weights, queues.tokens,
                                    barriers.tokens.full);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<kTokens>(schedule, queues, Reader());
  }
}

template <class Reader, int kTokens, class Schedule>
void launch_tiles(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                  int token_bytes, cudaStream_t stream) {
  require(config.splits >= 1 && config.splits <= kMaxSplits && works <= 1 << 30,
          "invalid configuration for the wgmma kernel");
  const DeviceInfo& device = current_device();
  const int room = device.shared_bytes_per_cta - kHeaderBytes<Schedule> - inbox_bytes(config);
  const auto token_slots = [&](int stages) {
    return std::min<int>(kMaxSlots, (room - stages * int(sizeof(WeightStage))) / token_bytes);
  };
  const dim3 grid(config.splits > 1 ? works : std::min<int64_t>(works, device.sm_count),
                  config.splits);
  Depth depth;
  if constexpr (kTokens != kOwnTile && Reader::kType != FloatType::kFloat8) {
    const Problem& problem = schedule.problem;
    depth = depth_for(problem, stages_of_a_cta(problem, schedule.order.works(), grid));
  }
  const int stages = std::min(depth.weights, token_slots(4) >= 6 ? 4 : 3);
  const Slots slots{stages, std::min(depth.tokens, token_slots(stages)), depth.lead, token_bytes};
  require(slots.tokens >= 2, "this tile leaves no room for so many splits");
  const LaunchShape shape{grid,
                          kThreads + kShufflingThreads<Reader, kTokens>,
                          device.shared_bytes_per_cta,
                          {1, grid.y}};
  launch_dependent<wgmma_kernel<Reader, kTokens, Schedule>>(shape, stream, schedule, slots);
}

// Runs `works` Works of a schedule's one problem, with the kernel for its tile.
template <class Reader, int kLargest = 256, class Schedule>
void launch_schedule_as(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                        cudaStream_t stream) {
  require(config.tile_tokens <= kLargest, "the tile is too large for shuffled tokens");
  for_each_tile_size([&](auto size) {
    constexpr int kSize = decltype(size)::kValue;
    if constexpr (kSize <= kLargest) {
      const auto launch = launch_tiles<Reader, kSize, Schedule>;
      if (kSize == config.tile_tokens) launch(schedule, works, config, slot_bytes(kSize), stream);
    }
  });
}

// The same for either 16-bit type.
template <template <FloatType, bool> class Reader, int kLargest = 256, class Schedule>
void launch_schedule(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                     cudaStream_t stream) {
  const auto launch =
      schedule.problem.params.x.type == FloatType::kFloat16
          ? launch_schedule_as<Reader<FloatType::kFloat16, false>, kLargest, Schedule>
          : launch_schedule_as<Reader<FloatType::kBFloat16, false>, kLargest, Schedule>;
  launch(schedule, works, config, stream);
}

}  // namespace nvfp4::sm90a
