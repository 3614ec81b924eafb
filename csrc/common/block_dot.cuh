// Two ways to take the exact dot product of a block of 16 codes with a block of a vector.
//
// Each decodes the vector's block once, into a `Vector`, and then serves many matrix rows. `dot`
// includes the vector's scale; the caller multiplies by the matrix's scale in fp32.
#pragma once

#if __has_include(<cuda_fp4.h>)
#include <cuda_fp4.h>
#define NVFP4_HAS_FP4_HEADER 1
#endif

#include "common/decode.cuh"

namespace nvfp4 {

// Twice an e2m1 value is a small integer, so four dp4a give four times the block's sum.
struct IntegerDot {
  // An integer added to this float's bits adds to its value, which saves a conversion.
  static constexpr float kMagic = 12582912.0f;  // 1.5 * 2^23
  static constexpr int kMagicBits = 0x4B400000;

  struct Vector {
    uint32_t bytes[4];
    int start;  // the magic bits, less what the matrix's bias will add
    float scale;
  };

  __device__ static Vector decode(uint32_t low, uint32_t high, float scale) {
    Vector vector{
        {signed_bytes(low), signed_bytes(low >> 16), signed_bytes(high), signed_bytes(high >> 16)}};
    int bias = 0;
#pragma unroll
    for (uint32_t bytes : vector.bytes) {
      bias = dp4a_unsigned_signed(kCodeBias * 0x01010101u, bytes, bias);
    }
    vector.start = kMagicBits - bias;
    vector.scale = 0.25f * scale;
    return vector;
  }

  __device__ static float dot(uint32_t low, uint32_t high, const Vector& vector) {
    int sum = dp4a_unsigned_signed(biased_bytes(low), vector.bytes[0], vector.start);
    sum = dp4a_unsigned_signed(biased_bytes(low >> 16), vector.bytes[1], sum);
    sum = dp4a_unsigned_signed(biased_bytes(high), vector.bytes[2], sum);
    sum = dp4a_unsigned_signed(biased_bytes(high >> 16), vector.bytes[3], sum);
    return fmaf(__int_as_float(sum), vector.scale, -kMagic * vector.scale);
  }

  // Ampere's way on every GPU, so that a test on any of them covers it.
  __device__ static __half2 scales(uint32_t pair) { return scale_pair_by_shifts(pair); }
};

#ifdef NVFP4_HAS_FP4_HEADER
// cuda_fp4.h's conversion: one instruction on Blackwell, a slow emulation before it. Eight
// products are multiples of 1/4 that sum to at most 288, which fp16 holds exactly.
struct ConvertingDot {
  struct Vector {
    __half2 pairs[8];
    float scale;
  };

  __device__ static __half2 pair(uint32_t low, uint32_t high, int index) {
    const uint32_t word = index < 4 ? low : high;
    return __nv_cvt_fp4x2_to_halfraw2(__nv_fp4x2_storage_t(word >> (index % 4 * 8)), __NV_E2M1);
  }

  __device__ static Vector decode(uint32_t low, uint32_t high, float scale) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 8; ++i) vector.pairs[i] = pair(low, high, i);
    vector.scale = scale;
    return vector;
  }

  __device__ static float dot(uint32_t low, uint32_t high, const Vector& vector) {
    __half2 sums = __hmul2(pair(low, high, 0), vector.pairs[0]);
#pragma unroll
    for (int i = 1; i < 8; ++i) sums = __hfma2(pair(low, high, i), vector.pairs[i], sums);
    return (__low2float(sums) + __high2float(sums)) * vector.scale;
  }

  __device__ static __half2 scales(uint32_t pair) { return scale_pair(pair); }
};
#endif

// What one thread loads of one row: one or two neighbouring blocks, and their scales.
template <int kBlocks>
struct PackedChunk {
  uint32_t codes[2 * kBlocks];
  uint32_t scales;
};

// A vector's chunk, decoded.
template <class Dot, int kBlocks>
struct alignas(16) VectorChunk {
  typename Dot::Vector blocks[kBlocks];

  __device__ void decode(const PackedChunk<kBlocks>& packed, __half2 scales) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float scale = i == 0 ? __low2float(scales) : __high2float(scales);
      blocks[i] = Dot::decode(packed.codes[2 * i], packed.codes[2 * i + 1], scale);
    }
  }

  __device__ void accumulate(float& sum, const PackedChunk<kBlocks>& row, __half2 scales) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float scale = i == 0 ? __low2float(scales) : __high2float(scales);
      sum = fmaf(Dot::dot(row.codes[2 * i], row.codes[2 * i + 1], blocks[i]), scale, sum);
    }
  }
};

}  // namespace nvfp4
