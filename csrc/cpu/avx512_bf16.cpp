// AVX-512 with products of bfloat16 pairs, in which a code times its scale is exact, and of bytes.
#include "cpu/avx512.h"

namespace nvfp4::cpu {
namespace {

struct PairForm : StepByStep<PairForm> {
  static constexpr int kSteps = 4;

  // The look-up reads five bits, so the table stands twice.
  static Words unscaled(Words codes, int step) {
    const __m256i table = _mm512_cvtepi32_epi16(__m512i(load<Words>(kCodes.values) >> 16));
    return Words(
        _mm512_permutexvar_epi16(__m512i(codes >> 4 * step), _mm512_broadcast_i64x4(table)));
  }

  static Words scaled(Words codes, int step, Floats scales) {
    return FloatForm::scaled(codes, step, scales) >> 16 |
           FloatForm::scaled(codes, step + 4, scales);
  }

  static Floats add_products(Floats sums, Words a, Words b) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }
};

struct ByteForm {
  static constexpr int kSteps = 4;

  template <int kTokens>
  static void add_chunk(Words codes, const uint32_t* words, int64_t pitch,
                        Floats (&sums)[kTokens]) {
    const __m512i table = _mm512_broadcast_i32x4(
        _mm_add_epi8(load<__m128i>(kDoubledCodes.values), _mm_set1_epi8(kByteBias)));
    const __m512i even = _mm512_shuffle_epi8(table, __m512i(codes & 0x0F0F0F0F));
    const __m512i odd = _mm512_shuffle_epi8(table, __m512i(codes >> 4 & 0x0F0F0F0F));
    for (int t = 0; t < kTokens; ++t, words += pitch) {
      const auto part = [&](int i) { return load<__m512i>(words + i * kLanes); };
      const __m512i dots =
          _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(part(2), even, part(0)), odd, part(1));
      sums[t] = _mm512_cvtepi32_ps(dots) * Floats(part(3));
    }
  }
};

}  // namespace

const InstructionSet kAvx512Bf16 = {kLanes, kProducts<FloatForm>, kProducts<PairForm>,
                                    quantize_blocks, multiply_few<ByteForm>};

}  // namespace nvfp4::cpu
