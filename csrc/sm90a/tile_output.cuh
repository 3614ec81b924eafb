// The wgmma kernels' epilogue. A thread holds four sums for every eight tokens: two rows, by two
// neighbouring tokens.
#pragma once

#include "common/epilogue.cuh"
#include "sm90a/mainloop.cuh"

namespace nvfp4::sm90a {

class TileOutput {
 public:
  __device__ TileOutput(const Tile& tile, float rescale)
      : tile_(tile),
        p_(tile.problem->params),
        row_(tile.row + lane_row()),
        rows_{RowEpilogue::load(p_, tile.batch, row_, rescale),
              RowEpilogue::load(p_, tile.batch, row_ + 1, rescale)} {}

  // The usual case: straight from registers, a whole sector for each token and warp.
  template <FloatType kOutput, int kCount>
  __device__ void store_pairs(const float (&sums)[kCount]) const {
    if (row_ >= p_.n) return;
    const int token = first_token(0), left = tile_.token_end - token;
    uint16_t* out =
        static_cast<uint16_t*>(p_.out.data) + output_index(p_.out, tile_.batch, token, row_);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (offset < left) {
        *reinterpret_cast<uint32_t*>(out + offset * p_.out.row_stride) =
            pair(kOutput, sums[at], sums[at + 2]);
      }
    }
  }

  // Any case, for one octet of tokens.
  __device__ void store_octet(int octet, float4 sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token(octet) + i;
      if (token >= tile_.token_end || row_ >= p_.n) return;
      const float upper = i == 0 ? sums.x : sums.y, lower = i == 0 ? sums.z : sums.w;
      if (tile_.problem->paired_stores) {
        uint16_t* out =
            static_cast<uint16_t*>(p_.out.data) + output_index(p_.out, tile_.batch, token, row_);
        *reinterpret_cast<uint32_t*>(out) = pair(p_.out.type, upper, lower);
      } else {
        rows_[0].store(p_, tile_.batch, token, row_, upper);
        if (row_ + 1 < p_.n) rows_[1].store(p_, tile_.batch, token, row_ + 1, lower);
      }
    }
  }

  __device__ int octets(int tile_tokens) const {
    return ceil_div(min(tile_.token_end - tile_.token, tile_tokens), 8);
  }

 private:
  __device__ int first_token(int octet) const {
    return tile_.token + 8 * octet + threadIdx.x % 4 * 2;
  }

  __device__ uint32_t pair(FloatType type, float upper, float lower) const {
    return round_pair(type, fmaf(upper, rows_[0].scale, rows_[0].bias),
                      fmaf(lower, rows_[1].scale, rows_[1].bias));
  }

  const Tile& tile_;
  const LinearParams& p_;
  const int row_;
  const RowEpilogue rows_[2];
};

template <int kCount>
__device__ float4 octet_of(const float (&sums)[kCount], int octet) {
  return {sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]};
}

template <int kCount>
__device__ void store_tile(const Tile& tile, const TileOutput& output, float (&sums)[kCount]) {
  if (!tile.problem->paired_stores) {
    // Shifting the sums down keeps this rare path a loop, and the sums in registers.
#pragma unroll 1
    for (int octet = 0; octet < output.octets(2 * kCount); ++octet) {
      output.store_octet(octet, octet_of(sums, 0));
#pragma unroll
      for (int i = 4; i < kCount; ++i) sums[i - 4] = sums[i];
    }
  } else if (tile.problem->params.out.type == FloatType::kFloat16) {
    output.store_pairs<FloatType::kFloat16>(sums);
  } else {
    output.store_pairs<FloatType::kBFloat16>(sums);
  }
}

// Split K. Each CTA leaves its sums in its own shared memory, over the stages, which a split launch
// no longer needs. Then it adds up every `splits`th octet from all the CTAs, in a fixed order.
template <int kCount>
__device__ void reduce_and_store(const TileOutput& output, const Teamwork& team,
                                 const float (&sums)[kCount], float4* scratch) {
  const int splits = team.config.splits, octets = output.octets(2 * kCount);
  scratch += threadIdx.x;
  sync_threads(1, kConsumers);
#pragma unroll
  for (int octet = 0; octet < kCount / 4; ++octet)
    scratch[octet * kConsumers] = octet_of(sums, octet);
  cluster_arrive();
  cluster_wait();

  // Remote loads are slow, so several octets' are in flight at once.
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = team.split(); first < octets; first += kBatch * splits) {
    float4 totals[kBatch] = {};
#pragma unroll 2
    for (int split = 0; split < splits; ++split) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int octet = first + i * splits;
        const int rank = split * team.config.sharers + team.sharer();
        const float4 part =
            octet < octets ? load_from(rank, scratch + octet * kConsumers) : float4{};
        totals[i] = {totals[i].x + part.x, totals[i].y + part.y, totals[i].z + part.z,
                     totals[i].w + part.w};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * splits < octets) output.store_octet(first + i * splits, totals[i]);
    }
  }
}

}  // namespace nvfp4::sm90a
