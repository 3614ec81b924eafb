// Rounding a weight to e4m3 as it is read.
//
// A code times its scale reaches 2,688, and e4m3 ends at 448. So each row has a power of two of its
// own, which also lifts rows of small scales out of the subnormals. Every value is also taken at
// two thirds. That makes the codes 6, 3 and 1.5 exact, which hold twice the energy of the others.
#pragma once

#include <cuda_fp8.h>

#include "common/addressing.cuh"
#include "common/decode.cuh"

namespace nvfp4 {

// The tokens of the wgmma kernel are permuted within runs of this many k (sm90a/fp8_reader.cuh).
constexpr int kFp8RunK = 256;
constexpr float kFp8Rescale = 1.5f;

// Called by eight neighbouring lanes. It puts 4 times the row's largest scale in (224, 448].
__device__ inline float fp8_row_factor(const Fp4Matrix& weight, int batch, int row, int blocks) {
  const uint8_t* scales = scale_row(weight, batch, row);
  const int words = uintptr_t(scales) % 4 == 0 ? blocks / 4 : 0;
  uint32_t most = 1;
#pragma unroll 8
  for (int word = threadIdx.x % 8; word < words; word += 8)
    most = __vmaxu4(most, load_bytes<4>(scales + scale_column(weight, 4 * word)) & 0x7F7F7F7F);
  most = max(max(most & 0xFF, most >> 8 & 0xFF), max(most >> 16 & 0xFF, most >> 24));
#pragma unroll 1
  for (int block = 4 * words + threadIdx.x % 8; block < blocks; block += 8)
    most = max(most, load_bytes<1>(scales + scale_column(weight, block)) & 0x7F);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    most = max(most, __shfl_xor_sync(kWholeWarp, most, distance));
  const float room = 448 / (4 * __low2float(scale_pair(min(most, 0x7Eu))));
  return __uint_as_float(__float_as_uint(room) & 0x7F800000);
}

// Two thirds of a block's eight magnitudes, in e4m3.
class Fp8Table {
 public:
  // Both halves hold the block's scale times the row's factor. No third lies near a tie.
  __device__ explicit Fp8Table(__half2 scale)
      : low_(four(scale, 0x35550000, 0x3C003955)), high_(four(scale, 0x40003D55, 0x44004155)) {}

  // A word's eight codes, in order.
  __device__ void decode(uint32_t word, uint32_t& first, uint32_t& second) const {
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
