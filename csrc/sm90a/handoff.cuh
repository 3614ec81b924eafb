// Passes the sums of a shared Work (spread.h) to its owner, through L2. A warp talks only to its
// like in the other CTA, and the owner adds in a fixed order, so the bits never vary. A flag
// follows a warp's sums; or, in narrow tiles, each two go as a parcel (common/flags.cuh).
#pragma once

#include "common/flags.cuh"
#include "sm90a/spread.h"
#include "sm90a/tiles.cuh"

namespace nvfp4::sm90a {

static_assert(kSpreadFlagBytes == kMaxSpreadCtas * kConsumerWarps * sizeof(Flag));

// Parcels save two trips to L2, but are twice as large as their sums: wider tiles lose by them.
inline int sum_bytes(int tile_tokens) {
  return tile_tokens * kTileRows * (is_narrow(tile_tokens) ? sizeof(Parcel) / 2 : sizeof(float));
}

inline int64_t spread_bytes(int tile_tokens, int ctas) {
  return kSpreadFlagBytes + int64_t(ctas) * sum_bytes(tile_tokens);
}

// The first run has the largest tile.
inline Spread make_spread(const std::vector<WorkRun>& runs, int ctas,
                          const GroupedWgmmaConfig& config) {
  const std::vector<Place>& starts = remembered_starts(runs, std::min(ctas, kMaxSpreadCtas));
  Spread spread{int(starts.size()) - 1};
  std::copy(starts.begin(), starts.end(), spread.starts);
  spread.slot_size = sum_bytes(runs[0].tile_tokens) / sizeof(float4);
  const int64_t bytes = spread_bytes(runs[0].tile_tokens, spread.ctas);
  require(config.workspace && aligned_to(16, config.workspace) && config.workspace_bytes >= bytes,
          "the workspace is too small, or misaligned");
  spread.flags = config.workspace;
  spread.sums = static_cast<float4*>(config.workspace) + kSpreadFlagBytes / sizeof(float4);
  return spread;
}

// Counted from the grid's end, so that a CTA waits only for those that started before it.
__device__ inline int spread_place() { return gridDim.x - 1 - blockIdx.x; }

__device__ inline Flag& flag_of(const Spread& spread, int place) {
  return static_cast<Flag*>(spread.flags)[place * kConsumerWarps + threadIdx.x / 32];
}

template <int kCount>
__device__ void send_sums(const Spread& spread, const float (&sums)[kCount]) {
  float4* slot = spread.sums + spread_place() * spread.slot_size + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    __stcg(slot + i / 4 * kConsumers, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  __syncwarp();
  if (threadIdx.x % 32 == 0) flag_of(spread, spread_place()).raise();
  __syncwarp();
}

template <int kCount>
__device__ void collect_sums(const Spread& spread, float (&sums)[kCount]) {
  constexpr int kInFlight = kCount <= 80 ? kCount / 4 : 8;  // as registers allow
  const int work = spread.starts[spread_place() + 1].work;
  uint32_t sent = 0;  // a bit for each sender from this one on
#pragma unroll 1
  for (int place = spread_place() + 1; spread.starts[place].work == work; ++place, sent >>= 1) {
    // A look takes a trip to L2, so each lane looks at another sender.
    while (sent % 2 == 0) {
      const int other = min(place + int(threadIdx.x % 32), spread.ctas - 1);
      sent = __ballot_sync(kWholeWarp, flag_of(spread, other).is_raised());
    }
    if (threadIdx.x % 32 == 0) flag_of(spread, place).lower();
    __syncwarp();
    const float4* slot = spread.sums + place * spread.slot_size + threadIdx.x;
#pragma unroll
    for (int first = 0; first < kCount / 4; first += kInFlight) {
      float4 parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) parts[i] = __ldcg(slot + (first + i) * kConsumers);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add_to(sums + 4 * (first + i), parts[i]);
    }
  }
}

__device__ inline Parcel* parcels_of(const Spread& spread, int place) {
  return reinterpret_cast<Parcel*>(spread.sums) + place * spread.slot_size + threadIdx.x;
}

template <int kCount>
__device__ void send_parcels(const Spread& spread, const float (&sums)[kCount]) {
  Parcel* parcels = parcels_of(spread, spread_place());
#pragma unroll
  for (int i = 0; i < kCount; i += 2) parcels[i / 2 * kConsumers].send({sums[i], sums[i + 1]});
}

template <int kCount>
__device__ void collect_parcels(const Spread& spread, float (&sums)[kCount]) {
  const int work = spread.starts[spread_place() + 1].work;
#pragma unroll 1
  for (int place = spread_place() + 1; spread.starts[place].work == work; ++place) {
    Parcel* parcels = parcels_of(spread, place);
    Parcel seen[kCount / 2];
    bool has_all;
    do {
      has_all = true;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) seen[i] = parcels[i * kConsumers].look();
#pragma unroll
      for (const Parcel& parcel : seen) has_all &= parcel.flag == kRaised;
    } while (!__all_sync(kWholeWarp, has_all));
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      parcels[i * kConsumers].clear();
      sums[2 * i] += seen[i].sums.x;
      sums[2 * i + 1] += seen[i].sums.y;
    }
  }
}

}  // namespace nvfp4::sm90a
