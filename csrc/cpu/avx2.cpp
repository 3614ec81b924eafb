#include <immintrin.h>

constexpr int kLanes = 8, kRegisters = 16;

#include "cpu/fp8_forms.h"
#include "cpu/product_loops.h"
#include "cpu/quantize_loop.h"

namespace nvfp4::cpu {
namespace {

// The table has only the magnitudes. A code's bits go to the top for the sake of its sign, and the
// table's entries undo the other three.
Floats look_up(Words codes) {
  const Words table = load<Words>(kCodes.values) ^ Words { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
  return Floats(Words(_mm256_permutevar8x32_epi32(__m256i(table), __m256i(codes))) ^ codes << 28);
}

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Words load_first(const uint8_t* bytes, int words) {
  const Ints wanted = Ints{0, 1, 2, 3, 4, 5, 6, 7} < words;
  return Words(_mm256_maskload_epi32(reinterpret_cast<const int*>(bytes), __m256i(wanted)));
}

float total_of(Floats values) {
  const __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

Floats small_scales(const uint8_t* bytes) {
  using Shorts = uint16_t __attribute__((vector_size(16)));
  const __m128i wide = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(bytes)));
  return _mm256_cvtph_ps(__m128i(as_halves(Shorts(wide))));
}

Floats each_twice(const float* values) {
  const Words order = {0, 0, 1, 1, 2, 2, 3, 3};
  return _mm256_permutevar8x32_ps(_mm256_castps128_ps256(load<__m128>(values)), __m256i(order));
}

}  // namespace

const InstructionSet kAvx2 = {
    kLanes, {kProducts<FloatForm>}, {kProducts<Fp8FloatForm>}, quantize_blocks};

}  // namespace nvfp4::cpu
