// Rounding a weight to e4m3 as it is read.
//
// A code times its scale reaches 2,688, and e4m3 ends at 448. So each row has a power of two of its
// own, which also lifts rows of small scales out of the subnormals. Every value is also taken at
// two thirds. That makes the codes 6, 3 and 1.5 exact, which hold twice the energy of the others.
#pragma once

#include <cuda_fp8.h>

#include "common/format/convert.cuh"

namespace nvfp4 {

// The tokens of the wgmma kernel are permuted within runs of this many k
// (sm90a/mainloop/fp8_reader.cuh).
constexpr int kFp8RunK = 256;
constexpr float kFp8Rescale = 1.5f;

// Two thirds of a block's eight magnitudes, in e4m3.
class Fp8Table {
 public:
  // Both halves hold the block's scale times the row's factor. No third lies near a tie.
  __device__ explicit Fp8Table(__half2 scale)
      : low_(four(scale, 0x35550000, 0x3C003955)), high_(four(scale, 0x40003D55, 0x44004155)) {}

  // A word's eight codes, in order.
  __device__ void dequantize(uint32_t word, uint32_t& first, uint32_t& second) const {
    const uint32_t magnitudes = word & 0x77777777, even_signs = word << 4;
    first = prmt(low_, high_, magnitudes) ^ (prmt(even_signs, word, 0x5140) & 0x80808080);
    second = prmt(low_, high_, magnitudes >> 16) ^ (prmt(even_signs, word, 0x7362) & 0x80808080);
  }

 private:
  __device__ static uint32_t four(__half2 scale, uint32_t first, uint32_t second) {
    const auto two = [&](uint32_t magnitudes) {
      return __nv_cvt_halfraw2_to_fp8x2(__hmul2(scale, bit_cast<__half2>(magnitudes)),
                                        __NV_SATFINITE, __NV_E4M3);
    };
    uint32_t bytes;
    asm("mov.b32 %0, {%1, %2};" : "=r"(bytes) : "h"(two(first)), "h"(two(second)));
    return bytes;
  }

  uint32_t low_;
  uint32_t high_;
};

}  // namespace nvfp4
