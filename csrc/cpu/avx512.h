// The loops on AVX-512's foundation, which its two sources share.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16, kRegisters = 32;

#include "cpu/fp8_forms.h"
#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

Floats look_up(Words codes) {
  return _mm512_permutexvar_ps(__m512i(codes), load<Floats>(kCodes.values));
}
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Words load_first(const uint8_t* bytes, int words) {
  return Words(_mm512_maskz_loadu_epi32((1 << words) - 1, bytes));
}
float total_of(Floats values) { return _mm512_reduce_add_ps(values); }

Floats small_scales(const uint8_t* bytes) {
  using Shorts = uint16_t __attribute__((vector_size(32)));
  return _mm512_cvtph_ps(__m256i(as_halves(Shorts(_mm256_cvtepi8_epi16(load<__m128i>(bytes))))));
}

Floats each_twice(const float* values) {
  const Words order = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
  return _mm512_permutexvar_ps(__m512i(order), _mm512_castps256_ps512(load<__m256>(values)));
}

}  // namespace
}  // namespace nvfp4::cpu
