#include "sm100/fused/layer_tiles.cuh"

namespace nvfp4::sm100 {

using block_scaled::Grouped;
using block_scaled::RegisteredGroups;

const RegisteredGroups<LayerTile<128, 64, 7, Grouped>> kNarrow("cutlass_128x64");
const RegisteredGroups<LayerTile<256, 256, 5, Grouped>> kWide("cutlass_256x256");

}  // namespace nvfp4::sm100
