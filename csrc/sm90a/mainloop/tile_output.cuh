// The end of a wgmma kernel's tile: the exchange of a split's sums, and the epilogue.
#pragma once

#include "sm90a/mainloop/mainloop.cuh"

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

// Made at a tile's start, so that its terms are there by the end.
template <int kCount, Terms kTerms>
class TileOutput {
  // Experts have no registers to spare for tokens' scales, and seldom have any.
  static constexpr bool kLoadsScales = kTerms == Terms::kOfLayers;
  using Sums = Fragment<MmaLayout, kCount, kTerms>;

 public:
  __device__ TileOutput(const Tile& tile, int first_row)
      : tile_(tile),
        row_(tile.row + first_row),
        terms_(RawRowPair::load(tile.problem->params, tile.batch, row_)),
        scales_(kLoadsScales ? tile.problem->params.token_scales : RowValues{}, tile.batch, token(),
                tile.token_end - token()) {}

  // `factors` are further ones, for the lane's two rows.
  __device__ void store(const Share& share, float (&sums)[kCount], float2 factors) const {
    const LinearParams& p = tile_.problem->params;
    const Corner corner{tile_.batch,
                        token(),
                        row_,
                        int(p.n) - row_,
                        min(8 * share.end, tile_.token_end - token()),
                        8 * share.begin};
    Sums(p, corner, sums, kLoadsScales ? &scales_ : nullptr)
        .store(terms_.finish(p, 0, factors.x), terms_.finish(p, 1, factors.y),
               tile_.problem->pairs);
  }

 private:
  __device__ int token() const { return tile_.token + threadIdx.x % 4 * 2; }

  const Tile& tile_;
  const int row_;
  const RawRowPair terms_;
  const typename Sums::Scales scales_;
};

}  // namespace nvfp4::sm90a
