// What token_ring.cuh keeps in shared memory, ahead of the ring's stages.
#pragma once

#include "common/epilogue/fragment.cuh"
#include "sm90/ring/ring.cuh"

namespace nvfp4::ring {

constexpr int kMaxTokens = 16;
// A lane's tokens are 64 bytes, so a quad that read neighbouring k would meet itself in the banks.
// From five tokens on that matters, and half of each quad reads the slab's second half instead,
// which is stored this much further on.
constexpr int kSkewBytes = 32;

struct Header {
  PipeBarriers weights;
  PipeBarriers tokens;
  PipeBarriers lone_sums;
  Inbox inbox;
  RowTerms terms[kPanelRows];
  uint4 zeros[4];
  Barrier tokens_requested;  // those of the first slab
  Barrier sums_written;
  Barrier sums_read;  // the adders are done with the last panel's sums
};

// What follows the header in shared memory: the token slots, the sums that other CTAs send, and the
// warps' sums.
struct Layout {
  int tokens;
  int warps;
  int splits;
  int slots;
  bool sums_in_slot;      // a CTA with one panel reuses a slot for them, which leaves room for two
  bool paired;            // two CTAs each load every other token, for both
  bool prefetches_first;  // ahead of the set-up, which starts memory sooner and the tokens later

  __device__ bool skewed() const { return tokens > 4 && warps % 2 == 0; }
  __host__ __device__ int pitch() const { return 2 * warps * kWarpK + kSkewBytes + 16; }
  __host__ __device__ int sum_bytes(int count) const {
    return count * ceil_div(tokens, 8) * 8 * kPanelRows * sizeof(float);
  }
  __host__ __device__ int slot_bytes() const {
    return max(tokens * pitch(), sums_in_slot ? sum_bytes(warps) : 0);
  }
  __host__ __device__ int received_offset() const { return sizeof(Header) + slots * slot_bytes(); }
  __host__ __device__ int sums_offset() const { return received_offset() + sum_bytes(splits - 1); }
  int bytes() const { return sums_offset() + (sums_in_slot ? 0 : sum_bytes(warps)); }
};

// A panel, and the tokens that it serves.
struct Job : Panel {
  int token;
  int tokens;
};

}  // namespace nvfp4::ring
