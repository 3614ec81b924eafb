// One vector on the TMA ring: a GEMV's, or a lone token.
//
// sm90/ring/ring.cuh divides the matrix: a CTA owns panels of up to 64 rows, and a warp 128 k of
// each slab. A Vector holds the warp's part for all the slab's stages. At the end of a panel each
// warp leaves its sums in a slot and goes straight on. A further warp, the adder, adds them up in a
// fixed order, two neighbouring rows to a lane.
#pragma once

#include "sm90/ring/copies.cuh"

namespace nvfp4::ring {

constexpr int kSumSlots = 2;
constexpr int kWarpSumBytes = kPanelRows * sizeof(float);

// Where a consumer lane starts in a slab.
__device__ inline int lane_k() { return threadIdx.x / 32 * kWarpK + threadIdx.x % 4 * 32; }

// Called by every thread, ahead of a barrier. The first warps are busy with other pipes.
__device__ inline void open_sums(const Source& source, PipeBarriers& barriers) {
#pragma unroll
  for (int slot = 0; slot < kSumSlots; ++slot) {
    if (!is_producer(source, 1 + slot) || !elect_one()) continue;
    barriers.full[slot].init(32 * source.warps);
    barriers.empty[slot].init(32);
  }
}

__device__ inline Pipe sums_pipe(const Source& source, PipeBarriers& barriers, uint8_t* slots) {
  return {barriers, slots, source.warps * kWarpSumBytes, kSumSlots};
}

// Of two lanes, the lower ends with their total of `first`, and the upper with that of `second`.
template <int kDistance>
__device__ float2 exchange(float2 first, float2 second) {
  const bool is_upper = threadIdx.x & kDistance;
  const float2 own = is_upper ? second : first, sent = is_upper ? first : second;
  return {own.x + __shfl_xor_sync(kWholeWarp, sent.x, kDistance),
          own.y + __shfl_xor_sync(kWholeWarp, sent.y, kDistance)};
}

// Lane t of a quad adds up stage t.
__device__ inline void leave_sums(Pipe& pipe, const float2 (&sums)[kPanelStages], int octets) {
  const float2 total = exchange<2>(exchange<1>(sums[0], sums[1]), exchange<1>(sums[2], sums[3]));
  const int stage = threadIdx.x % 4, g = threadIdx.x % 32 / 4, whole = octets / 2;
  const bool is_half = stage == kPanelStages - 1 && octets % 2 == 1;
  auto* rows = reinterpret_cast<float*>(pipe.wait_until_free() + threadIdx.x / 32 * kWarpSumBytes) +
               (is_half ? whole : stage) * kStageRows + g;
  if (stage < whole || is_half) rows[0] = total.x;
  if (stage < whole) rows[8] = total.y;
  pipe.full_barrier().arrive();
  pipe.advance();
}

// Called by the consumers. Half a stage always has the last sums, so that its code stands only
// once.
template <class Vector, class Rows = AlignedRows, class Walk>
__device__ void multiply_panels(const Source& source, const Pipe& stages, Pipe vectors,
                                Pipe results, Walk panels) {
  StageReader<Rows> matrix(source, stages, lane_k());
  while (!panels.done()) {
    const int octets = panels.next().octets;
    float2 sums[kPanelStages] = {};
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const Vector vector(vectors, source.k - k);
      PackedChunk<2> rows[2];
#pragma unroll
      for (int stage = 0; stage < kPanelStages; ++stage) {
        if (stage >= octets / 2) break;
        matrix.take(rows);
        vector.template accumulate<true>(sums[stage], rows);
      }
      if (octets % 2 == 0) continue;
      matrix.take(rows);
      vector.template accumulate<false>(sums[kPanelStages - 1], rows);
    }
    leave_sums(results, sums, octets);
  }
}

// Those of a lane of the adder.
struct AdderRows {
  int first;
  int stored;  // how many from there on are this CTA's to store, which may be below 0 or above 2

  __device__ AdderRows(const Source& source, const Panel& panel)
      : first(panel.row + threadIdx.x % 32 * 2),
        stored(split_rank() == 0 ? min(panel.row + 8 * panel.octets, source.rows) - first : 0) {}
};

// Called by the adder. If K is split, `received` has room for a panel's sums from each other CTA.
template <bool kSplit>
__device__ float2 add_sums(const Source& source, Pipe& pipe, Inbox& inbox, float2* received) {
  const int lane = threadIdx.x % 32;
  const auto* parts = reinterpret_cast<const float2*>(pipe.wait_until_full()) + lane;
  float2 totals[4] = {};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (warp < source.warps) totals[warp % 4] = totals[warp % 4] + parts[32 * warp];
  }
  pipe.release();
  pipe.advance();
  const float2 total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
  return kSplit ? inbox.sum_in_rank_0(received + lane, 32, total, true) : total;
}

}  // namespace nvfp4::ring
