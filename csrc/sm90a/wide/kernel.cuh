// The wide wgmma kernel, for tiles of 32 to 256 tokens by 128 rows of the weight.
//
// One warpgroup produces (mainloop/producers.cuh); two consume 64 rows each
// (mainloop/mainloop.cuh); and a fourth may shuffle the tokens (mainloop/shufflers.cuh). CTAs are
// persistent, and take work tiles in turn from a schedule. Where those are too few to fill the GPU,
// a cluster splits each one's K (common/ptx/cluster.cuh), and takes no other; or stream-K gives
// each CTA an even run of stages (schedule/stream_k.h).
#pragma once

#include "sm90a/mainloop/roles.cuh"

namespace nvfp4::sm90a {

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
void launch_tiles(const Schedule& schedule, int64_t work_tiles, const WgmmaConfig& config,
                  int token_bytes, cudaStream_t stream) {
  require(config.ctas_per_sm == 1, "a wide tile takes a whole SM");
  const DeviceInfo& device = current_device();
  const int room = device.shared_bytes_per_cta - kHeaderBytes<Schedule> - inbox_bytes(config);
  const auto token_slots = [&](int stages) {
    return std::min<int>(kMaxSlots, (room - stages * int(sizeof(WeightStage))) / token_bytes);
  };
  const dim3 grid = grid_of(schedule, work_tiles, config);
  Depth depth;
  if constexpr (kTokens != kOwnTile && Reader::kType != FloatType::kFloat8) {
    const Problem& problem = schedule.problem;
    depth = depth_for(problem, stages_of_a_cta(problem, work_tiles, grid));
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

// Runs a schedule's one problem, with the kernel for its tile.
template <class Reader, int kLargest = 256, class Schedule>
void launch_schedule_as(const Schedule& schedule, const WgmmaConfig& config, cudaStream_t stream) {
  require(config.tile_tokens <= kLargest, "the tile is too large for shuffled tokens");
  for_each_tile_size([&](auto size) {
    constexpr int kSize = decltype(size)::kValue;
    if constexpr (kSize <= kLargest) {
      const auto launch = launch_tiles<Reader, kSize, Schedule>;
      if (kSize == config.tile_tokens)
        launch(schedule, schedule.order.work_tiles(), config, slot_bytes(kSize), stream);
    }
  });
}

// The same for either 16-bit type.
template <template <FloatType, bool> class Reader, int kLargest = 256, class Schedule>
void launch_schedule(const Schedule& schedule, const WgmmaConfig& config, cudaStream_t stream) {
  const auto launch =
      schedule.problem.params.x.type == FloatType::kFloat16
          ? launch_schedule_as<Reader<FloatType::kFloat16, false>, kLargest, Schedule>
          : launch_schedule_as<Reader<FloatType::kBFloat16, false>, kLargest, Schedule>;
  launch(schedule, config, stream);
}

}  // namespace nvfp4::sm90a
