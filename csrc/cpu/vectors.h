// The vector types that the loops are written over. A source defines kLanes ahead of this.
//
// Each source is compiled for its own instructions, so all of this has internal linkage, and uses
// no inline function of a library: the linker could hand that to a CPU which cannot run it.
#pragma once

#include "cpu/instruction_set.h"

namespace nvfp4::cpu {
namespace {

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kScaleUnit = 0x1p-8f;

// Each source defines these.
inline Floats look_up(Words codes);  // of kCodes, by the low four bits
inline Floats multiply_add(Floats a, Floats b, Floats c);
inline Words load_first(const uint8_t* bytes, int words);  // an even count, and then zeros
inline float total_of(Floats values);
inline Floats small_scales(const uint8_t* bytes);  // any e4m3, times kScaleUnit
inline Floats each_twice(const float* values);

template <class Vector>
inline Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
inline void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof(vector));
}

inline Floats all(float value) { return value - Floats{}; }

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// From e4m3 bytes that are widened with their signs, to float16s of kScaleUnit times their value.
// The sum clears the sign's copy in the exponent, but for a NaN, which sets that bit instead.
template <class Shorts>
Shorts as_halves(Shorts bytes) {
  const Shorts moved = bytes << 7;
  return moved ^ ((moved + 0x80) & 0x4000);
}

// From e4m3, with no subnormal float on the way: those are slow, or flushed.
inline Floats scales_of(Words bytes) {
  const Ints size = Ints(bytes & 0x7F);
  const Floats value = size < 8 ? __builtin_convertvector(size, Floats) * 0x1p-9f
                                : Floats((size << 20) + (120 << 23));
  return Floats(Words(size == 0x7F ? all(__builtin_nanf("")) : value) | (bytes & 0x80) << 24);
}

}  // namespace
}  // namespace nvfp4::cpu
