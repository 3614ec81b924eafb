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

// bfloat16 has no room for a code times its scale, so the scales multiply each step's sums.
struct Fp8PairForm : PairForm {
  static constexpr bool kScalesSums = true;
  template <int>
  using Span = Fp8Span;

  // A code's bits move into place, and adding to them mends the exponent's bias. Subnormals and the
  // NaN need other addends. Those codes are the least once 1 is added, and look theirs up.
  static Words scaled(Fp8Chunk chunk, int step, Floats = Floats{}) {
    using Shorts = uint16_t __attribute__((vector_size(64)));
    constexpr uint16_t kBias = (127 - 7) << 7;
    // For the NaN and then codes 0 to 14: its value in bfloat16, less its moved bits.
    constexpr Shorts kAddends = {0x7FC0 - 0x7F0, 0,
                                 0x3B00 - 0x10,  0x3B80 - 0x20,
                                 0x3BC0 - 0x30,  0x3C00 - 0x40,
                                 0x3C20 - 0x50,  0x3C40 - 0x60,
                                 0x3C60 - 0x70,  kBias,
                                 kBias,          kBias,
                                 kBias,          kBias,
                                 kBias,          kBias};
    const Shorts codes = Shorts(_mm512_cvtepi8_epi16(load<__m256i>(chunk.codes + 32 * step)));
    const __m512i next = __m512i(codes + 1);
    const __m512i addends = _mm512_mask_permutexvar_epi16(
        _mm512_set1_epi16(kBias), _mm512_testn_epi16_mask(next, _mm512_set1_epi16(0x70)), next,
        __m512i(kAddends));
    return Words((codes << 4 & 0x87F0) + Shorts(addends));
  }

  template <int kTokens>
  __attribute__((always_inline)) static void add_chunk(Fp8Chunk chunk, const uint32_t* words,
                                                       int64_t pitch, Floats (&sums)[kTokens]) {
#pragma GCC unroll 4
    for (int step = 0; step < kSteps; ++step) {
      const Words values = scaled(chunk, step);
#pragma GCC unroll 4
      for (int t = 0; t < kTokens; ++t) {
        const Floats dots =
            add_products(Floats{}, values, load<Words>(words + t * pitch + step * kLanes));
        sums[t] = multiply_add(dots, all(chunk.scales[step]), sums[t]);
      }
    }
  }
};

struct ByteForm : StepByStep<ByteForm> {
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

const InstructionSet kAvx512Bf16 = {kLanes,
                                    {kProducts<FloatForm>, kProducts<PairForm>},
                                    {kProducts<Fp8FloatForm>, kProducts<Fp8PairForm>},
                                    quantize_blocks,
                                    multiply_few<ByteForm>};

}  // namespace nvfp4::cpu
