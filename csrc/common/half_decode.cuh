// Decoding weights to the tensor cores' 16-bit types, exactly and in their natural order.
//
// A biased byte under a fixed exponent byte is a float worth kOffset + value / kRescale. One fused
// multiply-add by the scale then takes the offset off again. The product of a code and a scale
// has at most six significant bits, so nothing rounds.
#pragma once

#include <cuda_bf16.h>

#include "common/decode.cuh"
#include "params.h"

namespace nvfp4 {

template <FloatType kType>
struct HalfDecoder {
  static constexpr bool kIsHalf = kType == FloatType::kFloat16;
  // float16's weights come out at an eighth of their value, since 448 * kOffset has to fit.
  static constexpr uint32_t kExponentByte = kIsHalf ? 0x54 : 0x42;
  static constexpr uint32_t kMinusOffsets = kIsHalf ? 0xD4C0D4C0u : 0xC2C0C2C0u;  // -76 or -96
  static constexpr float kRescale = kIsHalf ? 8.0f : 1.0f;

  // Two neighbouring blocks' scales, and each times -kOffset.
  struct Scales {
    uint32_t scales;
    uint32_t offsets;
  };

  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
    return bit_cast<uint32_t>(__hfma2(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
  }

  // The two e4m3 scales in the low 16 bits, in this type.
  __device__ static uint32_t convert_scales(uint32_t pair) {
    if constexpr (kIsHalf) return bit_cast<uint32_t>(scale_pair(pair));
    return bit_cast<uint32_t>(__float22bfloat162_rn(__half22float2(scale_pair(pair))));
  }

  __device__ static Scales with_offsets(uint32_t scales) {
    return {scales, fma(scales, kMinusOffsets, 0)};
  }

  // The four codes in the low 16 bits, of block 0 or 1 of the pair, as two pairs of weights.
  __device__ static void decode(uint32_t codes, const Scales& pair, int block, uint32_t& first,
                                uint32_t& second) {
    const uint32_t bytes = biased_bytes(codes);
    const uint32_t scale = twice(pair.scales, block), offset = twice(pair.offsets, block);
    first = fma(prmt(bytes, kExponentByte + threadIdx.y, 0x4140), scale, offset);
    second = fma(prmt(bytes, kExponentByte + threadIdx.y, 0x4342), scale, offset);
  }

  // Written through __half2, which the compiler folds into the multiply-add's operand.
  __device__ static uint32_t twice(uint32_t pair, int index) {
    const __half2 halves = bit_cast<__half2>(pair);
    return bit_cast<uint32_t>(index == 0 ? __low2half2(halves) : __high2half2(halves));
  }
};

// sums[16 x 8] += a[16 x 16] * b[16 x 8].
template <FloatType kType>
__device__ inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NVFP4_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == FloatType::kFloat16) {
    NVFP4_MMA("f16");
  } else {
    NVFP4_MMA("bf16");
  }
#undef NVFP4_MMA
}

// Multiplies one word of codes from each of rows g and g + 8 by the same eight k of token g of each
// tile. The order of k within a product is free, so each lane keeps to the k that it loaded.
template <FloatType kType, int kTokenTiles>
__device__ inline void multiply_words(float (&sums)[kTokenTiles][4], const uint32_t (&words)[2],
                                      const typename HalfDecoder<kType>::Scales (&scales)[2],
                                      int block, const uint4 (&x)[kTokenTiles]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[4];
    HalfDecoder<kType>::decode(words[0] >> 16 * half, scales[0], block, a[0], a[2]);
    HalfDecoder<kType>::decode(words[1] >> 16 * half, scales[1], block, a[1], a[3]);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      mma<kType>(sums[tile], a, half ? x[tile].z : x[tile].x, half ? x[tile].w : x[tile].y);
    }
  }
}

}  // namespace nvfp4
