// The portable kernel's tiles. nvfp4_gemv/backends/portable/tiled.py lists them too.
#pragma once

#include "sm80/tiled/kernel.cuh"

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
// For experts, whose K is often short: no warps share rows, so a tile ends with no barrier.
using Tile16x256 = TileShape<16, 256, 16, 1, 2, 3>;
using Tile32x256 = TileShape<32, 256, 8, 1, 2, 3>;
using Tile64x256 = TileShape<64, 256, 8, 1, 2, 2>;

// Calls body(shape) with the one of `Shapes` that the configuration names.
template <class... Shapes, class Body>
void with_shape(const Call& call, Body body) {
  const auto config = call.config<4>();
  const auto attempt = [&](auto shape) {
    const bool is_named = shape.kTokens == config[0] && shape.kRows == config[1];
    if (is_named) body(shape);
    return is_named;
  };
  require((attempt(Shapes{}) || ...), "the portable kernel has no such tile");
}

}  // namespace nvfp4::sm80
