#include "sm120/fused/square_tile.cuh"

namespace nvfp4::sm120 {

using namespace block_scaled;

const Registered<PackedParams> kDense("cutlass_128x128", launch_dense<SquareTile<Dense>>);
const RegisteredGroups<SquareTile<Grouped>> kGrouped("cutlass_128x128");

}  // namespace nvfp4::sm120
