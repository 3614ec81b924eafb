// The portable kernel's tiles. nvfp4_gemv/backends/portable_tiles.py has what each costs.
#pragma once

#include "sm80/tile_kernel.cuh"

namespace nvfp4::sm80 {

// Tokens, rows; warps along the rows and along K; a warp's steps a stage; stages; producer warps.
using Tile8x32 = TileShape<8, 32, 2, 4, 2, 5>;
using Tile8x64 = TileShape<8, 64, 4, 2, 4, 3>;
using Tile16x32 = TileShape<16, 32, 2, 4, 2, 3>;
using Tile16x128 = TileShape<16, 128, 8, 2, 2, 3>;
using Tile32x64 = TileShape<32, 64, 4, 2, 2, 3>;
using Tile32x128 = TileShape<32, 128, 4, 2, 2, 2>;
using Tile64x128 = TileShape<64, 128, 8, 1, 2, 3>;
using Tile128x128 = TileShape<128, 128, 4, 1, 1, 2, 0>;

// Calls launch(shape) with the one of `Shapes` that the configuration names.
template <class... Shapes, class Launch>
void with_shape(const PortableConfig& config, Launch launch) {
  const auto attempt = [&](auto shape) {
    const bool is_named = shape.kTokens == config.tile_tokens && shape.kRows == config.tile_rows;
    if (is_named) launch(shape);
    return is_named;
  };
  require((attempt(Shapes{}) || ...), "the portable kernel has no such tile");
}

// Of the two tiles that every kind of problem has.
inline PortableConfig config_for(int tile_tokens) { return {tile_tokens <= 16 ? 16 : 64, 128}; }

inline PortableConfig config_of(const Call& call) {
  const auto [tile_tokens, tile_rows, ctas, spread] = call.config<4>();
  require(!spread || call.workspace, "spreading needs a workspace");
  return {tile_tokens, tile_rows, ctas, spread ? call.workspace : nullptr, call.workspace_bytes};
}

}  // namespace nvfp4::sm80
