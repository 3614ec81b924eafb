// What vectors of four lanes do alike on any CPU.
#pragma once

#include "cpu/vectors.h"

namespace nvfp4::cpu {
namespace {

// Only one block can be left.
Words load_first(const uint8_t* bytes, int) {
  return Words{load<uint32_t>(bytes), load<uint32_t>(bytes + 4), 0, 0};
}
float total_of(Floats values) { return (values[0] + values[2]) + (values[1] + values[3]); }

Floats small_scales(const uint8_t* bytes) {
  return scales_of(Words{bytes[0], bytes[1], bytes[2], bytes[3]}) * kScaleUnit;
}

Floats each_twice(const float* values) {
  return Floats{values[0], values[0], values[1], values[1]};
}

}  // namespace
}  // namespace nvfp4::cpu
