// The loops on AVX-512's foundation, which its two sources share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16, kRegisters = 32;

#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

Floats look_up(Words codes) { return _mm512_permutexvar_ps(__m512i(codes), load<Floats>(kCodes)); }
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Words widen(const uint8_t* bytes) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(bytes))); }

Floats each_twice(const float* values) {
  const Words order = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
  return _mm512_permutexvar_ps(__m512i(order), _mm512_castps256_ps512(load<__m256>(values)));
}

}  // namespace
}  // namespace nvfp4::cpu
