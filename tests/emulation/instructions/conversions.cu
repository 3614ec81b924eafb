// cvt to and from e2m1.
#include "common.cuh"

INSTRUCTION uint32_t cvt_f16x2_e2m1x2(uint32_t byte) {
  const __half2 pair = e2m1_pair(byte | byte << 12);
  return reinterpret_cast<const uint32_t&>(pair);
}

// To nearest, with ties to the even code. It saturates, and a NaN becomes 6.
HELPER uint32_t e2m1_of(float value) {
  if (isnan(value)) return 7;
  const float x = fabsf(value);
  const uint32_t magnitude =
      (x > 0.25f) + (x >= 0.75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
  return __float_as_uint(value) >> 31 << 3 | magnitude;
}

INSTRUCTION uint32_t cvt_e2m1x2_f32(float high, float low) {
  return e2m1_of(high) << 4 | e2m1_of(low);
}
