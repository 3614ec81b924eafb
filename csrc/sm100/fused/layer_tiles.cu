#include "sm100/fused/layer_tiles.cuh"

namespace nvfp4::sm100 {

using block_scaled::Dense;
using block_scaled::launch_dense;

const Registered<PackedParams> kTiles[] = {
    {"cutlass_128x64", launch_dense<LayerTile<128, 64, 7, Dense>>},
    {"cutlass_256x128", launch_dense<LayerTile<256, 128, 7, Dense>>},
    {"cutlass_256x256", launch_dense<LayerTile<256, 256, 5, Dense>>}};

}  // namespace nvfp4::sm100
