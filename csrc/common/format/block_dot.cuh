// Two ways to take the exact dot product of a block of 16 codes with a block of a vector.
//
// Each dequantises the vector's block once, into a `Vector`, and then serves many matrix rows.
// `dot` includes the vector's scale; the caller multiplies by the matrix's scale in fp32.
#pragma once

#include "common/format/convert.cuh"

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

  __device__ static Vector dequantize(uint32_t low, uint32_t high, float scale) {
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

  // Ampere's way on Hopper too, so that a timing there is of Ampere's instructions.
  __device__ static __half2 scales(uint32_t pair) { return scale_pair_by_shifts(pair); }
};

// Blackwell's conversion. Eight products are multiples of 1/4 that sum to at most 288, which fp16
// holds exactly.
struct ConvertingDot {
  struct Vector {
    __half2 pairs[2][4];
    float scale;
  };

  __device__ static Vector dequantize(uint32_t low, uint32_t high, float scale) {
    Vector vector;
    convert_codes(low, vector.pairs[0]);
    convert_codes(high, vector.pairs[1]);
    vector.scale = scale;
    return vector;
  }

  __device__ static float dot(uint32_t low, uint32_t high, const Vector& vector) {
    const Vector row = dequantize(low, high, 0);
    __half2 sums = __hmul2(row.pairs[0][0], vector.pairs[0][0]);
#pragma unroll
    for (int i = 1; i < 8; ++i)
      sums = __hfma2(row.pairs[i / 4][i % 4], vector.pairs[i / 4][i % 4], sums);
    return (__low2float(sums) + __high2float(sums)) * vector.scale;
  }

  __device__ static __half2 scales(uint32_t pair) { return scale_pair(pair); }
};

// The one with fewer instructions. It differs between passes, so it is in no kernel's signature.
#if __CUDA_ARCH__ >= 1000
using BlockDot = ConvertingDot;
#else
using BlockDot = IntegerDot;
#endif

// What one thread loads of one row: one or two neighbouring blocks, and their scales.
template <int kBlocks>
struct PackedChunk {
  uint32_t codes[2 * kBlocks];
  uint32_t scales;
};

// A vector's chunk, dequantised.
template <class Dot, int kBlocks>
struct alignas(16) VectorChunk {
  typename Dot::Vector blocks[kBlocks];

  __device__ void dequantize(const PackedChunk<kBlocks>& packed, __half2 scales) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float scale = i == 0 ? __low2float(scales) : __high2float(scales);
      blocks[i] = Dot::dequantize(packed.codes[2 * i], packed.codes[2 * i + 1], scale);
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
