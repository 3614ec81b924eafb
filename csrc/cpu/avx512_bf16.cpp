// AVX-512 with products of bfloat16 pairs. A code times its scale is exact in bfloat16.
#include "cpu/avx512.h"

namespace nvfp4::cpu {
namespace {

struct PairForm {
  static constexpr int kSteps = 4;

  // The look-up reads five bits, so the table stands twice.
  static Words unscaled(Words codes, int step) {
    const __m256i table = _mm512_cvtepi32_epi16(__m512i(load<Words>(kCodes) >> 16));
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

}  // namespace

const InstructionSet kAvx512Bf16 = {kLanes, kProducts<FloatForm>, kProducts<PairForm>,
                                    quantize_blocks};

}  // namespace nvfp4::cpu
