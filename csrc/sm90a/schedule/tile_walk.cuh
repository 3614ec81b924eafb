// What the wgmma kernels ask of a schedule, and how a CTA walks its work tiles.
#pragma once

#include <type_traits>

#include "sm90a/schedule/handoff.cuh"

namespace nvfp4::sm90a {

// A Schedule is the kernel's parameter. It has prepare(Shared&), which every thread calls, and then
// size(Shared), work_tile(Shared, index), static_weight(), kTerms, and kAligned if all its
// problems' CopyForms are. `Shared` follows the barriers.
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
constexpr bool kHasStreamK = false;
template <class Schedule>
constexpr bool kHasStreamK<Schedule, std::void_t<decltype(Schedule::stream_k)>> = true;

// For generic lambdas, in which nvcc 12.1 also checks a branch that `if constexpr` discards.
template <class Schedule>
__device__ const StreamK* stream_k_of(const Schedule& schedule) {
  if constexpr (kHasStreamK<Schedule>)
    return &schedule.stream_k;
  else
    return nullptr;
}

// `works` is at least the schedule's size.
template <class Schedule>
dim3 grid_of(const Schedule& schedule, int64_t work_tiles, const WgmmaConfig& config) {
  require(config.splits <= kMaxSplits && work_tiles <= 1 << 30 &&
              (kHasStreamK<Schedule> || !config.stream_k),
          "invalid configuration for the wgmma kernel");
  if constexpr (kHasStreamK<Schedule>) {
    if (config.stream_k) return schedule.stream_k.ctas;
  }
  const int64_t resident = config.ctas_per_sm * current_device().sm_count;
  return dim3(config.splits > 1 ? work_tiles : std::min(work_tiles, resident), config.splits);
}

// This CTA's tiles.
template <class Schedule>
class TileWalk {
 public:
  __device__ explicit TileWalk(const Schedule& schedule)
      : schedule_(schedule), size_(schedule.size(shared_of(schedule))) {
    if constexpr (kHasStreamK<Schedule>) {
      if (schedule.stream_k.ctas == 0) return;
      const Place* own = schedule.stream_k.starts + stream_k_place();
      index_ = own[0].work_tile;
      size_ = own[1].work_tile + (own[1].stage > 0);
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
    Tile tile{schedule_.work_tile(shared_of(schedule_), index_)};
    int begin = 0, end = tile.stages();
    if constexpr (!kHasStreamK<Schedule>) {
      begin = tile.problem->splits.divide(split_rank() * end);
      end = tile.problem->splits.divide((split_rank() + 1) * end);
    } else if (schedule_.stream_k.ctas > 0) {
      const Place* own = schedule_.stream_k.starts + stream_k_place();
      begin = index_ == own[0].work_tile ? own[0].stage : begin;
      end = index_ == own[1].work_tile ? own[1].stage : end;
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

}  // namespace nvfp4::sm90a
