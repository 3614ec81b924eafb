// What the wgmma kernels ask of a schedule, and how a CTA walks its Works.
#pragma once

#include <type_traits>

#include "sm90a/handoff.cuh"

namespace nvfp4::sm90a {

// A Schedule is the kernel's parameter. It has prepare(Shared&), which every thread calls, and then
// size(Shared), work(Shared, index), static_weight(), kTerms, and kAligned if all its problems'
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

}  // namespace nvfp4::sm90a
