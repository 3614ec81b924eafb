// The warp-specialised wgmma kernel.
//
// A CTA owns a tile of 128 weight rows by up to 256 tokens. One warpgroup produces (producers.cuh);
// two consume 64 rows each (mainloop.cuh). CTAs are persistent, and take Works in turn from a
// schedule. Where Works are too few to fill the GPU, a cluster splits each one's K
// (common/cluster.cuh), and takes no other; or, if the schedule has a `spread`, CTAs take even runs
// of stages (spread.h).
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/launch.cuh"
#include "sm90a/handoff.cuh"
#include "sm90a/producers.cuh"
#include "sm90a/tile_output.cuh"

namespace nvfp4::sm90a {

constexpr int kWeightStages = 3;

// A Schedule is the kernel's parameter. It has prepare(Shared&), which every thread calls, and then
// size(Shared), work(Shared, index), static_weight(), kMayGate, and kAligned if all its problems'
// CopyForms are. `Shared` follows the barriers.
template <class Schedule>
constexpr int kHeaderBytes =
    sizeof(Barriers) + (std::is_empty_v<typename Schedule::Shared>
                            ? 0
                            : ceil_div(sizeof(typename Schedule::Shared), 1024) * 1024);

extern __shared__ __align__(1024) uint8_t tile_memory[];

template <class Schedule>
__device__ auto& shared_of(const Schedule&) {
  return *reinterpret_cast<typename Schedule::Shared*>(tile_memory + sizeof(Barriers));
}

template <class Schedule, class = void>
constexpr bool kSpreads = false;
template <class Schedule>
constexpr bool kSpreads<Schedule, std::void_t<decltype(Schedule::spread)>> = true;

// For generic lambdas, in which nvcc 12.1 also checks a branch that `if constexpr` discards.
template <class Schedule>
__device__ const Spread* spread_of(const Schedule& schedule) {
  if constexpr (kSpreads<Schedule>)
    return &schedule.spread;
  else
    return nullptr;
}

// This CTA's tiles.
template <class Schedule>
class TileWalk {
 public:
  __device__ explicit TileWalk(const Schedule& schedule)
      : schedule_(schedule), size_(schedule.size(shared_of(schedule))) {
    if constexpr (kSpreads<Schedule>) {
      if (schedule.spread.ctas == 0) return;
      const Place* own = schedule.spread.starts + spread_place();
      index_ = own[0].work;
      size_ = own[1].work + (own[1].stage > 0);
      step_ = 1;
    }
  }

  // Stops at the end, or at a tile for which `body` returns false.
  template <class Body>
  __device__ __forceinline__ void take_while(Body body) {
#pragma unroll 1
    for (; index_ < size_; index_ += step_) {
      if (!body(current())) break;
    }
  }

 private:
  __device__ Tile current() const {
    Tile tile{schedule_.work(shared_of(schedule_), index_)};
    int begin = 0, end = tile.stages();
    if constexpr (!kSpreads<Schedule>) {
      begin = tile.problem->splits.divide(split_rank() * end);
      end = tile.problem->splits.divide((split_rank() + 1) * end);
    } else if (schedule_.spread.ctas > 0) {
      const Place* own = schedule_.spread.starts + spread_place();
      begin = index_ == own[0].work ? own[0].stage : begin;
      end = index_ == own[1].work ? own[1].stage : end;
    }
    tile.k_begin = begin * kStageK;
    tile.k_end = end * kStageK;
    return tile;
  }

  const Schedule& schedule_;
  int size_;
  int index_ = blockIdx.x;
  int step_ = gridDim.x;
};

template <class Schedule, class Body>
__device__ void for_each_tile(const Schedule& schedule, Body body) {
  TileWalk(schedule).take_while([&](const Tile& tile) { return body(tile), true; });
}

template <int kTokens, class Schedule>
__device__ void produce(const Schedule& schedule, int warp, Pipe weights, Pipe tokens) {
  WaitOnce wait(warp == 0 || !schedule.static_weight());
  if (warp >= 2) {
    for_each_tile(schedule, [&](const Tile& tile) { copy_scales<Schedule::kAligned>(tile, weights, wait); });
    wait_for_own_copies();
  } else if (warp == 1) {
    if (elect_one())
      for_each_tile(schedule, [&](const Tile& tile) { copy_codes<Schedule::kAligned>(tile, weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens(tile, kTokens == kOwnTile ? tile.problem->tile_tokens : kTokens, tokens, wait);
    });
  }
}

template <FloatType kType, int kTokens, class Schedule>
__device__ __forceinline__ void consume(const Schedule& schedule, const Pipe& weights,
                                        const Pipe& tokens, Inbox& inbox, float4* received) {
  Mainloop<kType, Schedule::kAligned> mainloop(weights, tokens);
  TileWalk walk(schedule);
  int next_size = 0;
  walk.take_while([&](const Tile& tile) {
    const LinearParams& p = tile.problem->params;
    if (threadIdx.x < kTileRows) RowEpilogue::prefetch(p, tile.batch, tile.row + threadIdx.x);
    // One stage is enough: memory keeps ahead of this kernel once it runs.
    if (Schedule::kAligned || tile.problem->forms.wide_codes)
      prefetch_rows(p.weight, tile.batch, tile.row, min(kTileRows, int(p.n) - tile.row),
                    tile.k_begin, min(tile.k_begin + kStageK, int(p.k)), kConsumers);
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
      mainloop.template multiply<kSize>(tile, sums);
      const Share share(tile, kSize, !kSpreads<Schedule>);
      if constexpr (kSpreads<Schedule>) {
        if (tile.k_begin > 0) return send_sums(*spread_of(schedule), sums), true;
        if (tile.k_end < tile.problem->params.k) collect_sums(*spread_of(schedule), sums);
      } else if (split_count() > 1) {
        exchange_sums(tile, share, sums, inbox, received);
      }
      output.template store<Schedule::kMayGate>(share, sums, OrderedDecoder<kType>::kRescale);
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

template <FloatType kType, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_kernel(const __grid_constant__ Schedule schedule, int token_slots, int any_slot_bytes) {
  const int token_bytes = kTokens == kOwnTile ? any_slot_bytes : slot_bytes(kTokens);
  let_next_kernel_start();
  auto& barriers = *reinterpret_cast<Barriers*>(tile_memory);
  uint8_t* weight_memory = tile_memory + kHeaderBytes<Schedule>;
  uint8_t* token_memory = weight_memory + kWeightStages * sizeof(WeightStage);
  uint8_t* received = token_memory + token_slots * token_bytes;
  barriers.weights.init(kWeightStages, kScaleCopiers + 1, kConsumers);
  barriers.tokens.init(token_slots, 1, kConsumerWarps);
  barriers.inbox.open();
  const Pipe weights(barriers.weights, weight_memory, sizeof(WeightStage), kWeightStages);
  const Pipe tokens(barriers.tokens, token_memory, token_bytes, token_slots);
  schedule.prepare(shared_of(schedule));
  __syncthreads();

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce<kTokens>(schedule, warp - kConsumerWarps, weights, tokens);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<kType, kTokens>(schedule, weights, tokens, barriers.inbox,
                            reinterpret_cast<float4*>(received));
  }
}

template <FloatType kType, int kTokens, class Schedule>
void launch_tiles(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                  int token_bytes, cudaStream_t stream) {
  require(config.splits >= 1 && config.splits <= kMaxSplits && works <= 1 << 30,
          "invalid configuration for the wgmma kernel");
  const DeviceInfo& device = current_device();
  const int room = device.shared_bytes_per_cta - kHeaderBytes<Schedule> - inbox_bytes(config) -
                   kWeightStages * sizeof(WeightStage);
  const int token_slots = std::min(kMaxSlots, room / token_bytes);
  require(token_slots >= 2, "this tile leaves no room for so many splits");
  const dim3 grid(config.splits > 1 ? works : std::min<int64_t>(works, device.sm_count),
                  config.splits);
  const LaunchShape shape{grid, kThreads, device.shared_bytes_per_cta, {1, grid.y}};
  launch_dependent<wgmma_kernel<kType, kTokens, Schedule>>(shape, stream, schedule, token_slots,
                                                           token_bytes);
}

// Runs `works` Works of a schedule's one problem, with the kernel for its type and its tile.
template <class Schedule>
void launch_schedule(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                     cudaStream_t stream) {
  for_each_tile_size([&](auto size) {
    constexpr int kSize = decltype(size)::kValue;
    const auto launch = schedule.problem.params.x.type == FloatType::kFloat16
                            ? launch_tiles<FloatType::kFloat16, kSize, Schedule>
                            : launch_tiles<FloatType::kBFloat16, kSize, Schedule>;
    if (kSize == config.tile_tokens) launch(schedule, works, config, slot_bytes(kSize), stream);
  });
}

}  // namespace nvfp4::sm90a
