// Stream-K's fix-up: passes the sums of a shared work tile to its owner, through L2. A warp talks
// only to its like in the other CTA, and the owner adds in a fixed order, so the bits never vary. A
// flag follows a warp's sums; or, in narrow tiles, each two carry their own
// (common/work/flags.cuh).
#pragma once

#include "common/host/device.h"
#include "common/work/flags.cuh"
#include "sm90a/mainloop/tiles.cuh"
#include "sm90a/schedule/stream_k.h"

namespace nvfp4::sm90a {

constexpr int kStreamKFlagBytes = kMaxStreamKCtas * kConsumerWarps * sizeof(Flag);

// Flags of their own save two trips to L2, but double the bytes: wider tiles lose by them.
inline int sum_bytes(int tile_tokens) {
  return tile_tokens * kTileRows *
         (is_narrow(tile_tokens) ? sizeof(FlaggedPair) / 2 : sizeof(float));
}

inline int most_stream_k_ctas() { return std::min(current_device().sm_count, kMaxStreamKCtas); }

// Of the workspace.
inline int64_t stream_k_bytes(int largest_tile) {
  return kStreamKFlagBytes + int64_t(most_stream_k_ctas()) * sum_bytes(largest_tile);
}

inline StreamK make_stream_k(const std::vector<Place>& starts, int largest_tile,
                             uint8_t* workspace) {
  StreamK stream_k{int(starts.size()) - 1};
  std::copy(starts.begin(), starts.end(), stream_k.starts);
  stream_k.slot_size = sum_bytes(largest_tile) / sizeof(float4);
  stream_k.flags = workspace;
  stream_k.sums = reinterpret_cast<float4*>(workspace + kStreamKFlagBytes);
  return stream_k;
}

// Counted from the grid's end, so that a CTA waits only for those that started before it.
__device__ inline int stream_k_place() { return gridDim.x - 1 - blockIdx.x; }

__device__ inline Flag& flag_of(const StreamK& stream_k, int place) {
  return static_cast<Flag*>(stream_k.flags)[place * kConsumerWarps + threadIdx.x / 32];
}

template <int kCount, std::enable_if_t<!is_narrow(2 * kCount), int> = 0>
__device__ void send_sums(const StreamK& stream_k, const float (&sums)[kCount]) {
  float4* slot = stream_k.sums + stream_k_place() * stream_k.slot_size + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; i += 4)
    __stcg(slot + i / 4 * kConsumers, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  __syncwarp();
  if (threadIdx.x % 32 == 0) flag_of(stream_k, stream_k_place()).raise();
  __syncwarp();
}

template <int kCount, std::enable_if_t<!is_narrow(2 * kCount), int> = 0>
__device__ void collect_sums(const StreamK& stream_k, float (&sums)[kCount]) {
  constexpr int kInFlight = kCount <= 80 ? kCount / 4 : 8;  // as registers allow
  const int work_tile = stream_k.starts[stream_k_place() + 1].work_tile;
  uint32_t sent = 0;  // a bit for each sender from this one on
#pragma unroll 1
  for (int place = stream_k_place() + 1; stream_k.starts[place].work_tile == work_tile;
       ++place, sent >>= 1) {
    // A look takes a trip to L2, so each lane looks at another sender.
    while (sent % 2 == 0) {
      const int other = min(place + int(threadIdx.x % 32), stream_k.ctas - 1);
      sent = __ballot_sync(kWholeWarp, flag_of(stream_k, other).is_raised());
    }
    if (threadIdx.x % 32 == 0) flag_of(stream_k, place).lower();
    __syncwarp();
    const float4* slot = stream_k.sums + place * stream_k.slot_size + threadIdx.x;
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

__device__ inline FlaggedPair* pairs_from(const StreamK& stream_k, int place) {
  return reinterpret_cast<FlaggedPair*>(stream_k.sums) + place * stream_k.slot_size + threadIdx.x;
}

template <int kCount, std::enable_if_t<is_narrow(2 * kCount), int> = 0>
__device__ void send_sums(const StreamK& stream_k, const float (&sums)[kCount]) {
  FlaggedPair* pairs = pairs_from(stream_k, stream_k_place());
#pragma unroll
  for (int i = 0; i < kCount; i += 2) pairs[i / 2 * kConsumers].send({sums[i], sums[i + 1]});
}

template <int kCount, std::enable_if_t<is_narrow(2 * kCount), int> = 0>
__device__ void collect_sums(const StreamK& stream_k, float (&sums)[kCount]) {
  const int work_tile = stream_k.starts[stream_k_place() + 1].work_tile;
#pragma unroll 1
  for (int place = stream_k_place() + 1; stream_k.starts[place].work_tile == work_tile; ++place) {
    FlaggedPair* pairs = pairs_from(stream_k, place);
    FlaggedPair seen[kCount / 2];
    bool has_all;
    do {
      has_all = true;
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) seen[i] = pairs[i * kConsumers].look();
#pragma unroll
      for (const FlaggedPair& pair : seen) has_all &= pair.flag == kRaised;
    } while (!__all_sync(kWholeWarp, has_all));
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      pairs[i * kConsumers].clear();
      sums[2 * i] += seen[i].sums.x;
      sums[2 * i + 1] += seen[i].sums.y;
    }
  }
}

}  // namespace nvfp4::sm90a
