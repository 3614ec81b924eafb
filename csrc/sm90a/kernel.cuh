// The warp-specialised wgmma kernel.
//
// A CTA owns a tile of 128 weight rows by up to 256 tokens. One warpgroup produces (producers.cuh);
// two consume 64 rows each (mainloop.cuh). CTAs are persistent, and take Works in turn from a
// schedule. Where Works are too few to fill the GPU, a cluster splits each one's K
// (common/cluster.cuh), and takes no other; or, if the schedule has a `spread`, CTAs take even runs
// of stages (spread.h).
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "sm90a/producers.cuh"
#include "sm90a/readers.cuh"
#include "sm90a/tile_output.cuh"
#include "sm90a/tile_walk.cuh"

namespace nvfp4::sm90a {

template <class Schedule>
__device__ void produce_scales(const Schedule& schedule, Pipe weights) {
  WaitOnce wait(!schedule.static_weight());
  for_each_tile(schedule,
                [&](const Tile& tile) { copy_scales<Schedule::kAligned>(tile, weights, wait); });
  wait_for_own_copies();
}

template <FloatType kType, int kTokens, class Schedule>
__device__ void produce(const Schedule& schedule, int warp, Pipe weights, Pipe tokens) {
  WaitOnce wait(warp == 0 || !schedule.static_weight());
  if (warp >= 2) {
    produce_scales(schedule, weights);
  } else if (warp == 1) {
    if (elect_one())
      for_each_tile(schedule,
                    [&](const Tile& tile) { copy_codes<Schedule::kAligned>(tile, weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens<kType == FloatType::kFloat8 ? 1 : 2>(
          tile, kTokens == kOwnTile ? tile.problem->tile_tokens : kTokens, tokens, wait);
    });
  }
}

// Called by the consumers, while earlier kernels finish. One stage is enough, since memory keeps
// ahead once the kernel runs. Its codes are one request: TMA would take 13 ns over each row's.
__device__ inline void prefetch_tile(const Tile& tile) {
  const LinearParams& p = tile.problem->params;
  if (warp_index() == 0 && tile.problem->forms.wide_codes && elect_one())
    prefetch_box(tile.problem->codes, {tile.k_begin / 2 / kWordBytes, tile.row, tile.batch});
  const int row = tile.row + threadIdx.x % kTileRows;
  if (threadIdx.x < kTileRows) return RowEpilogue::prefetch(p, tile.batch, row);
  // In the blocked layout four rows share a line, and each step has its own.
  const int k = min(tile.k_begin + row % kStageSteps * kStepK, int(p.k) - 1);
  if (row < p.n)
    prefetch_to_l2(scale_row(p.weight, tile.batch, row) + scale_column(p.weight, k / kBlockSize));
}

template <class Reader, int kTokens, class Schedule>
__device__ __forceinline__ void consume(const Schedule& schedule, const Pipe& weights,
                                        const Pipe& tokens, Inbox& inbox, float4* received,
                                        bool prefetches = true) {
  Mainloop mainloop(weights, tokens);
  Reader reader;
  TileWalk walk(schedule);
  int next_size = 0;
  walk.take_while([&](const Tile& tile) {
    if (prefetches) prefetch_tile(tile);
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
        if (tile.k_begin > 0) return send_sums(*spread_of(schedule), sums), true;
        if (tile.k_end < tile.problem->params.k) collect_sums(*spread_of(schedule), sums);
      } else if (split_count() > 1) {
        exchange_sums(tile, share, sums, inbox, received);
      }
      output.template store<Schedule::kMayGate>(share, sums, Reader::kRescale);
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

// How shared memory is divided.
struct Slots {
  int weights;
  int tokens;
  int token_bytes;
};

template <class Reader, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_kernel(const __grid_constant__ Schedule schedule, const Slots slots) {
  const int token_bytes = kTokens == kOwnTile ? slots.token_bytes : slot_bytes(kTokens);
  let_next_kernel_start();
  uint8_t* memory = kept_shared(tile_memory);
  auto& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* weight_memory = memory + kHeaderBytes<Schedule>;
  uint8_t* token_memory = weight_memory + slots.weights * sizeof(WeightStage);
  uint8_t* received = token_memory + slots.tokens * token_bytes;
  barriers.weights.init(slots.weights, kScaleCopiers + 1, kConsumers);
  barriers.tokens.init(slots.tokens, 1, kConsumerWarps);
  barriers.inbox.open();
  const Pipe weights(barriers.weights, weight_memory, sizeof(WeightStage), slots.weights);
  const Pipe tokens(barriers.tokens, token_memory, token_bytes, slots.tokens);
  schedule.prepare(shared_of(schedule));
  __syncthreads();

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce<Reader::kType, kTokens>(schedule, warp - kConsumerWarps, weights, tokens);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<Reader, kTokens>(schedule, weights, tokens, barriers.inbox,
                             reinterpret_cast<float4*>(received));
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
  const int stages = token_slots(4) >= 6 ? 4 : 3;
  const Slots slots{stages, token_slots(stages), token_bytes};
  require(slots.tokens >= 2, "this tile leaves no room for so many splits");
  const dim3 grid(config.splits > 1 ? works : std::min<int64_t>(works, device.sm_count),
                  config.splits);
  const LaunchShape shape{grid, kThreads, device.shared_bytes_per_cta, {1, grid.y}};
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
