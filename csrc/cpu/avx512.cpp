#include "cpu/avx512.h"

namespace nvfp4::cpu {

const InstructionSet kAvx512 = {
    kLanes, {kProducts<FloatForm>}, {kProducts<Fp8FloatForm>}, quantize_blocks};

}  // namespace nvfp4::cpu
