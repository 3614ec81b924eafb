// The configuration of every wgmma kernel, as in nvfp4_gemv/backends/wgmma/tiles.py.
#pragma once

#include "common/host/registry.h"

namespace nvfp4::sm90a {

// common/format/shuffled_tokens.cuh has the order in which the weight dequantises fastest.
enum class TokenOrder { kNatural, kShuffledByCopy, kShuffledAlready };

struct WgmmaConfig {
  int tile_tokens;
  int splits = 1;  // split-K: the CTAs of a cluster, which share a tile
  bool stream_k = false;
  TokenOrder order = TokenOrder::kNatural;
  int ctas_per_sm = 1;

  static WgmmaConfig of(const Call& call) {
    const auto [tile_tokens, splits, stream_k, order, ctas_per_sm] = call.config<5>();
    require(!stream_k || (splits == 1 && ctas_per_sm == 1), "stream-K has one CTA for each SM");
    return {tile_tokens, splits, stream_k != 0, TokenOrder(order), ctas_per_sm};
  }
};

// A tile of sm90a/narrow.
constexpr bool is_narrow(int tile_tokens) { return tile_tokens == 8 || tile_tokens == 16; }

}  // namespace nvfp4::sm90a
