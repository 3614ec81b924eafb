// The wgmma kernels' epilogue. A thread holds four sums for every eight tokens: two rows, by two
// neighbouring tokens.
#pragma once

#include "common/epilogue.cuh"
#include "sm90a/mainloop.cuh"

namespace nvfp4::sm90a {

// The octets of a tile's tokens that one CTA of a split stores.
struct Share {
  int size;
  int begin;
  int end;

  __device__ Share(const Tile& tile, int tile_tokens, bool split) {
    const int octets = ceil_div(min(tile.token_end - tile.token, tile_tokens), 8);
    size = split ? tile.problem->splits.divide(octets + split_count() - 1) : octets;
    begin = split ? min(octets, split_rank() * size) : 0;
    end = min(octets, begin + size);
  }
};

constexpr int kOctetBytes = kConsumers * sizeof(float4);

inline int inbox_bytes(const WgmmaConfig& config) {
  return (config.splits - 1) * ceil_div(config.tile_tokens / 8, config.splits) * kOctetBytes;
}

// Sends the other CTAs their octets, and adds theirs to this CTA's own.
template <int kCount>
__device__ void exchange_sums(const Tile& tile, const Share& share, float (&sums)[kCount],
                              Inbox& inbox, float4* received) {
  const int others = split_count() - 1, tokens = tile.token_end - tile.token;
  inbox.get_ready(others * (share.end - share.begin) * kOctetBytes);
  received += threadIdx.x;
  int owner = 0, place = 0;
#pragma unroll
  for (int octet = 0; octet < kCount / 4; ++octet) {
    if (owner != split_rank() && 8 * octet < tokens) {
      const float* own = sums + 4 * octet;
      const int sender = split_rank() - (split_rank() > owner);
      inbox.send(owner, received + (sender * share.size + place) * kConsumers,
                 {own[0], own[1], own[2], own[3]});
    }
    if (++place == share.size) {
      place = 0;
      ++owner;
    }
  }
  inbox.wait();
#pragma unroll 1
  for (int sender = 0; sender < others; ++sender) {
    const float4* parts = received + (sender * share.size - share.begin) * kConsumers;
#pragma unroll
    for (int octet = 0; octet < kCount / 4; ++octet) {
      if (octet < share.begin || octet >= share.end) continue;
      add_to(sums + 4 * octet, parts[octet * kConsumers]);
    }
  }
}

class TileOutput {
 public:
  __device__ explicit TileOutput(const Tile& tile)
      : tile_(tile),
        p_(tile.problem->params),
        row_(tile.row + lane_row()),
        factors_{RowEpilogue::load(p_, tile.batch, row_),
                 RowEpilogue::load(p_, tile.batch, row_ + 1)} {}

  template <bool kMayGate, int kCount>
  __device__ void store(const Share& share, float (&sums)[kCount], float rescale) const {
    if (row_ >= p_.n) return;
    const RowEpilogue rows[2] = {RowEpilogue::finish(p_, factors_[0], rescale),
                                 RowEpilogue::finish(p_, factors_[1], rescale)};
    // The tokens to store, counted from this thread's first.
    const int begin = 8 * share.begin, end = min(8 * share.end, tile_.token_end - token());
    if (kMayGate && p_.gated) {
      store_gated(rows, sums, begin, end);
    } else if (tile_.problem->pairs == Pairs::kNone) {
      store_singly(rows, sums, begin, end);
    } else if (tile_.problem->pairs == Pairs::kOfTokens) {
      store_transposed(rows, sums, begin, end);
    } else if (p_.out.type == FloatType::kFloat16) {
      store_pairs<FloatType::kFloat16>(rows, sums, begin, end);
    } else {
      store_pairs<FloatType::kBFloat16>(rows, sums, begin, end);
    }
  }

 private:
  __device__ int token() const { return tile_.token + threadIdx.x % 4 * 2; }

  // The usual case: a whole sector for each token and warp.
  template <FloatType kOutput, int kCount>
  __device__ void store_pairs(const RowEpilogue (&rows)[2], const float (&sums)[kCount], int begin,
                              int end) const {
    const int64_t stride = p_.out.row_stride;
    uint16_t* out =
        static_cast<uint16_t*>(p_.out.data) + output_index(p_.out, tile_.batch, token(), row_);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      const uint32_t pair =
          round_pair(kOutput, rows[0].apply(sums[at]), rows[1].apply(sums[at + 2]));
      if (offset >= begin && offset < end)
        *reinterpret_cast<uint32_t*>(out + offset * stride) = pair;
    }
  }

  template <int kCount>
  __device__ void store_gated(const RowEpilogue (&rows)[2], const float (&sums)[kCount], int begin,
                              int end) const {
    const Outputs out(p_, tile_.batch, token(), row_);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      out.store_gated(offset, 0, rows[0].apply(sums[at]), rows[1].apply(sums[at + 2]),
                      offset >= begin && offset < end);
    }
  }

  // For a GEMM whose larger operand is the left one.
  template <int kCount>
  __device__ void store_transposed(const RowEpilogue (&rows)[2], const float (&sums)[kCount],
                                   int begin, int end) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row_ + r >= p_.n) return;
      uint16_t* out = static_cast<uint16_t*>(p_.out.data) +
                      output_index(p_.out, tile_.batch, token(), row_ + r);
#pragma unroll
      for (int offset = 0; offset < 2 * kCount; offset += 8) {
        const float* two = sums + offset / 2 + 2 * r;
        const uint32_t pair = round_pair(p_.out.type, rows[r].apply(two[0]), rows[r].apply(two[1]));
        if (offset >= begin && offset < end) *reinterpret_cast<uint32_t*>(out + offset) = pair;
      }
    }
  }

  // Shifting the sums down keeps this rare path a loop, and the sums in registers.
  template <int kCount>
  __device__ void store_singly(const RowEpilogue (&rows)[2], float (&sums)[kCount], int begin,
                               int end) const {
#pragma unroll 1
    for (int first = 0; first < end; first += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first >= begin && first + i % 2 < end && row_ + i / 2 < p_.n) {
          rows[i / 2].store(p_, tile_.batch, token() + first + i % 2, row_ + i / 2, sums[i]);
        }
      }
#pragma unroll
      for (int i = 4; i < kCount; ++i) sums[i - 4] = sums[i];
    }
  }

  const Tile& tile_;
  const LinearParams& p_;
  const int row_;
  const RowEpilogue::Raw factors_[2];
};

}  // namespace nvfp4::sm90a
