// Exact dequantising of e2m1 codes and e4m3 scales.
#pragma once

#include <cuda_fp16.h>

#include "common/ptx/sm80.cuh"

namespace nvfp4 {

constexpr int kCodeBias = 192;

// What biased_bytes looks up in, and inverts with.
struct CodeTables {
  // Every CTA here has one row of threads, so threadIdx.y is a 0 that the assembler cannot see
  // through. It keeps the tables in registers, and turns the inversion into a multiply-add, which
  // runs beside prmt instead of competing for its unit.
  uint32_t zero = threadIdx.y;
  uint32_t minus_one = zero - 1;
  uint32_t positive = 0xC3C2C1C0u + zero;
  uint32_t negative = 0x4345474Bu + zero;

  // For whole warps, ahead of a loop that would otherwise make them again in every turn.
  __device__ CodeTables held() const {
    const auto keep = [](uint32_t value) { return uint32_t(kept(int(value))); };
    return {keep(zero), keep(minus_one), keep(positive), keep(negative)};
  }
};

// The four codes in the low 16 bits, as four bytes of kCodeBias + 2 * value.
//
// The codes are prmt selectors into tables of the eight magnitudes. A code's sign bit makes prmt
// repeat the top bit of the entry, so a negative code gives 255 from the first table. Inverting
// the codes swaps the signs and reverses the index: a positive code gives 0 from the second table,
// and a negative one 63 + 2 * magnitude. No byte borrows in the subtraction.
__device__ inline uint32_t biased_bytes(uint32_t codes, const CodeTables& tables = {}) {
  const uint32_t inverted = multiply_add(codes, tables.minus_one, tables.minus_one);
  return prmt(tables.positive, 0xCCC8C6C4u, codes) - prmt(tables.negative, 0x3F404142u, inverted);
}

// The same four codes as signed bytes of 2 * value.
__device__ inline uint32_t signed_bytes(uint32_t codes) {
  return (biased_bytes(codes) - 0x40404040u) ^ 0x80808080u;
}

// A word's eight codes, in order, by Blackwell's conversion. It reads a byte of a register in place
// only if the word is unpacked like this, and not by shifts.
__device__ inline void convert_codes(uint32_t word, __half2 (&pairs)[4]) {
#if __CUDA_ARCH__ >= 1000
  uint32_t bits[4];
  asm("{.reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
      "cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
      "cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d;}"
      : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
      : "r"(word));
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = bit_cast<__half2>(bits[i]);
#else
  __trap();
#endif
}

// The two scales in the low 16 bits, on any GPU. Moved into a half's fields, a scale is worth
// 2^-8 of its value, subnormals too. Only 0x7F carries into bit 7, which turns it into a NaN.
__device__ inline __half2 scale_pair_by_shifts(uint32_t scales) {
  const uint32_t spread = prmt(scales, 0, 0x4140);
  const uint32_t nan_bits = (spread + 0x00010001u) & 0x00800080u;
  return __hmul2(bit_cast<__half2>((spread | nan_bits) << 7), __float2half2_rn(256.0f));
}

__device__ inline __half2 scale_pair(uint32_t scales) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(scales)));
  return bit_cast<__half2>(halves);
#else
  return scale_pair_by_shifts(scales);
#endif
}

}  // namespace nvfp4
