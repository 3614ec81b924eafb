// For any CPU. The compiler makes of the vectors what it can.
constexpr int kLanes = 4, kRegisters = 16;

#include "cpu/four_lanes.h"
#include "cpu/fp8_forms.h"
#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

Floats look_up(Words codes) {
  const Words own = codes & 15;
  return Floats{kCodes.values[own[0]], kCodes.values[own[1]], kCodes.values[own[2]],
                kCodes.values[own[3]]};
}

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

}  // namespace

const InstructionSet kPlain = {
    kLanes, {kProducts<FloatForm>}, {kProducts<Fp8FloatForm>}, quantize_blocks};

}  // namespace nvfp4::cpu
