// Quantising, with a block in each lane. These are the float32 operations of
// nvfp4_gemv/core/conversions.py and scale_search.py, in the same order.
#pragma once

#include "cpu/vectors.h"

namespace nvfp4::cpu {
namespace {

inline Floats magnitude(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }

// These keep a NaN.
inline Floats at_most(Floats values, float limit) { return values > limit ? all(limit) : values; }
inline Floats at_least(Floats values, float limit) { return values < limit ? all(limit) : values; }

// In e4m3, with ties to even.
inline Ints nearest_byte(Floats scales) {
  const Words bits = Words(scales);
  const Ints normal = Ints((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Ints subnormal = Ints(scales * 0x1p9f + 0x1p23f) & 0xF;
  return scales != scales ? 0x7F - Ints{} : scales < 0x1p-6f ? subnormal : normal;
}

inline Floats squared_error(const Floats (&magnitudes)[16], Ints bytes) {
  const Floats scales = scales_of(Words(bytes)), reciprocals = 1 / scales;
  Floats errors[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const Floats y = at_most(magnitudes[i] * reciprocals, 6);
    const Floats shift = at_least(Floats(Words(y) & 0x7F800000), 1) * 0x1p22f;
    const Floats miss = (y + shift - shift) * scales - magnitudes[i];
    errors[i] = miss * miss;
  }
#pragma GCC unroll 4
  for (int half = 8; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) errors[i] += errors[i + half];
  }
  return errors[0];
}

inline Ints best_bytes(const Floats (&values)[16], Floats factors, Ints nearest) {
  Floats magnitudes[16];
  for (int i = 0; i < 16; ++i) magnitudes[i] = magnitude(values[i] / factors);
  Ints best = nearest;
  Floats least_error = squared_error(magnitudes, nearest);
  for (int offset = -2; offset <= 6; offset += offset == -1 ? 2 : 1) {
    Ints bytes = nearest + offset;
    bytes = bytes < 1 ? 1 - Ints{} : bytes > 0x7E ? 0x7E - Ints{} : bytes;
    const Floats error = squared_error(magnitudes, bytes);
    best = error < least_error ? bytes : best;
    least_error = error < least_error ? error : least_error;
  }
  return best;
}

// A comparison gives -1. Ties go to the even code.
inline Words nearest_codes(Floats scaled) {
  const Floats size = magnitude(scaled);
  const Ints below = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                     (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return Words(((scaled < 0) & 8) - below);
}

void quantize_blocks(const float* values, const float* global_scales, int blocks, bool search,
                     uint8_t* codes, uint8_t* scales) {
  for (int first = 0; first < blocks; first += kLanes) {
    Floats own[16];
    Ints most = {};  // as integers, in which a NaN is the largest
    for (int i = 0; i < 16; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) own[i][lane] = values[16 * (first + lane) + i];
      const Ints size = Ints(magnitude(own[i]));
      most = size > most ? size : most;
    }
    const Floats factors = load<Floats>(global_scales + first);
    Floats ideal = Floats(most) / (6 * factors);
    ideal = (ideal == 0) | (most == 0) ? all(1) : ideal;
    Ints bytes = nearest_byte(at_most(at_least(ideal, 0x1p-9f), 448));
    if (search) bytes = best_bytes(own, factors, bytes);
    const Floats steps = scales_of(Words(bytes)) * factors;
    Words words[2] = {};
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) words[i / 8] |= nearest_codes(own[i] / steps) << i % 8 * 4;
    for (int lane = 0; lane < kLanes; ++lane) {
      store(codes + 8 * (first + lane), uint64_t{words[1][lane]} << 32 | words[0][lane]);
      scales[first + lane] = bytes[lane];
    }
  }
}

}  // namespace
}  // namespace nvfp4::cpu
