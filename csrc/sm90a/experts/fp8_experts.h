#pragma once

#include "sm80/convert/fp8_operands.h"
#include "sm90a/experts/kernel.cuh"

namespace nvfp4::sm90a {

// `operands` were prepared for `p`.
void launch_fp8_pieces(const LinearParams& p, const Fp8Operands& operands, const PieceList& list,
                       ExpertPlace place, int run, cudaStream_t stream);

}  // namespace nvfp4::sm90a
