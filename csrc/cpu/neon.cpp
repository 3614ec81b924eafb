#include <arm_neon.h>

constexpr int kLanes = 4, kRegisters = 32;

#include "cpu/four_lanes.h"
#include "cpu/fp8_forms.h"
#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

// A code's float has two bytes that are not 0, and an index past the table gives 0.
Floats look_up(Words codes) {
  const auto bytes = [](int first) {
    const auto half = [](const float* eight) {
      return vuzp2q_u16(load<uint16x8_t>(eight), load<uint16x8_t>(eight + 4));
    };
    return uint8x16_t(half(kCodes.values + first));
  };
  const Words indices = (codes & 15) * 0x02020000 + 0x0100FFFF;
  return Floats(vqtbl2q_u8({bytes(0), bytes(8)}, uint8x16_t(indices)));
}

Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

}  // namespace

const InstructionSet kNeon = {
    kLanes, {kProducts<FloatForm>}, {kProducts<Fp8FloatForm>}, quantize_blocks};

}  // namespace nvfp4::cpu
