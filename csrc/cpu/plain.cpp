// For any CPU. The compiler makes of the vectors what it can.
constexpr int kLanes = 4, kRegisters = 16;

#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

Floats look_up(Words codes) {
  const Words own = codes & 15;
  return Floats{kCodes[own[0]], kCodes[own[1]], kCodes[own[2]], kCodes[own[3]]};
}

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
Words widen(const uint8_t* bytes) { return Words{bytes[0], bytes[1], bytes[2], bytes[3]}; }
Floats each_twice(const float* values) {
  return Floats{values[0], values[0], values[1], values[1]};
}

}  // namespace

const InstructionSet kPlain = {kLanes, kProducts<FloatForm>, {}, quantize_blocks};

}  // namespace nvfp4::cpu
