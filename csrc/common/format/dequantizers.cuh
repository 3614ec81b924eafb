// Dequantising weights to the tensor cores' 16-bit types. The product of a code and a scale has at
// most six significant bits, so nothing rounds.
#pragma once

#include <cuda_bf16.h>

#include <type_traits>

#include "common/format/convert.cuh"
#include "params.h"

namespace nvfp4 {

template <FloatType kType>
using HalfPair = std::conditional_t<kType == FloatType::kFloat16, __half2, __nv_bfloat162>;

// Written through __half2, which the compiler folds into the multiply-add's operand.
__device__ inline uint32_t twice(uint32_t pair, int index) {
  const __half2 halves = bit_cast<__half2>(pair);
  return bit_cast<uint32_t>(index == 0 ? __low2half2(halves) : __high2half2(halves));
}

template <FloatType kType>
__device__ void scale_pairs(uint32_t (&pairs)[4], uint32_t scales) {
  using Pair = HalfPair<kType>;
#pragma unroll
  for (uint32_t& pair : pairs)
    pair = bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(pair), bit_cast<Pair>(scales)));
}

// Keeps the order of k. A biased byte under a fixed exponent byte is a float worth an offset plus
// value / kRescale, and one fused multiply-add by the scale takes the offset off again.
template <FloatType kType>
struct OrderedDequantizer {
  static constexpr bool kIsHalf = kType == FloatType::kFloat16;
  // float16's weights come out at an eighth of their value, since 448 times the offset has to fit.
  static constexpr uint32_t kExponentByte = kIsHalf ? 0x54 : 0x42;
  static constexpr uint32_t kMinusOffsets = kIsHalf ? 0xD4C0D4C0u : 0xC2C0C2C0u;  // -76 or -96
  static constexpr float kRescale = kIsHalf ? 8.0f : 1.0f;

  // Two neighbouring blocks' scales, and each times minus the offset.
  struct Scales {
    uint32_t scales;
    uint32_t offsets;
  };

  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    using Pair = HalfPair<kType>;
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

  // From two bytes, with no conversion that Ampere lacks. In the type's fields a scale is worth a
  // power of two of its value, subnormals too.
  __device__ static uint32_t shift_scales(uint32_t first, uint32_t second) {
    const uint32_t spread = multiply_add(second, 1 << 16, first);
    // All ones, a NaN in either type, where the byte is 0x7F.
    uint32_t nans;
    asm("set.eq.u32.f16x2 %0, %1, %2;" : "=r"(nans) : "r"(spread), "r"(0x007F007Fu));
    return fma(spread << (kIsHalf ? 7 : 4), kIsHalf ? 0x5C005C00u : 0x7B807B80u,
               nans);  // 2^8, 2^120
  }

  __device__ static Scales scales_of(uint32_t first, uint32_t second) {
    return with_offsets(shift_scales(first, second));
  }

  // The four codes in the low 16 bits, of block 0 or 1 of the pair, as two pairs of weights.
  __device__ static void dequantize(uint32_t codes, const Scales& pair, int block, uint32_t& first,
                                    uint32_t& second, const CodeTables& tables = {}) {
    const uint32_t bytes = biased_bytes(codes, tables);
    const uint32_t scale = twice(pair.scales, block), offset = twice(pair.offsets, block);
    first = fma(prmt(bytes, kExponentByte + tables.zero, 0x4140), scale, offset);
    second = fma(prmt(bytes, kExponentByte + tables.zero, 0x4342), scale, offset);
  }

  __device__ static void dequantize(uint32_t word, const Scales& pair, int block,
                                    uint32_t (&pairs)[4]) {
    dequantize(word, pair, block, pairs[0], pairs[1]);
    dequantize(word >> 16, pair, block, pairs[2], pairs[3]);
  }

  __device__ static uint4 shuffle(uint4 x) { return x; }
};

// A sixth fewer instructions, where the other operand can be shuffled to match: of a word's eight
// codes, pair i holds k = i and k = i + 4.
//
// A code's bits go to the float's sign, its two lowest exponent bits and its top mantissa bit. That
// is worth 2^-14 of the value in float16 and 2^-126 in bfloat16, subnormals included. The scale
// makes up all but 2^7 of that, as much as it can hold.
template <FloatType kType>
struct ShuffledDequantizer {
  static constexpr bool kIsHalf = kType == FloatType::kFloat16;
  static constexpr float kRescale = 128.0f;
  static constexpr float kCodeUnit = kIsHalf ? 0x1p-14f : 0x1p-126f;

  using Scales = uint32_t;

  __device__ static Scales enlarged(uint32_t scales) {
    constexpr uint32_t kFactors = kIsHalf ? 0x58005800u : 0x7B007B00u;  // 2^7 or 2^119
    return bit_cast<uint32_t>(
        __hmul2(bit_cast<HalfPair<kType>>(scales), bit_cast<HalfPair<kType>>(kFactors)));
  }

  __device__ static Scales convert_scales(uint32_t pair) {
    return enlarged(OrderedDequantizer<kType>::convert_scales(pair));
  }

  __device__ static Scales scales_of(uint32_t first, uint32_t second) {
    return enlarged(OrderedDequantizer<kType>::shift_scales(first, second));
  }

  // Each `select` spreads two codes of each half apart, and puts one of them in place.
  __device__ static void dequantize_unscaled(uint32_t word, uint32_t (&pairs)[4]) {
    if constexpr (kIsHalf) {
      pairs[2] = select_bits(0x80808080u, word << 4, word << 1);
      pairs[3] = select_bits(0x80808080u, word, word >> 3);
      pairs[0] = pairs[2] << 8;
      pairs[1] = pairs[3] << 8;
    } else {
      pairs[1] = select_bits(0x88008800u, word << 8, word << 2);
      pairs[3] = select_bits(0x88008800u, word, word >> 6);
      pairs[0] = pairs[1] << 4;
      pairs[2] = pairs[3] << 4;
    }
#pragma unroll
    for (uint32_t& pair : pairs) pair &= kIsHalf ? 0x8E008E00u : 0x81C081C0u;
  }

  __device__ static void dequantize(uint32_t word, uint32_t scales, int block,
                                    uint32_t (&pairs)[4]) {
    dequantize_unscaled(word, pairs);
    scale_pairs<kType>(pairs, twice(scales, block));
  }

  // Eight 16-bit values, in the order of `dequantize`'s pairs.
  __device__ static uint4 shuffle(uint4 x) {
    return {prmt(x.x, x.z, 0x5410), prmt(x.x, x.z, 0x7632), prmt(x.y, x.w, 0x5410),
            prmt(x.y, x.w, 0x7632)};
  }
};

// Blackwell's conversion, which keeps the order of k and takes half the instructions. It gives only
// float16, and going on from there to bfloat16 would take more than either dequantiser above.
struct ConvertingDequantizer {
  using Scales = uint32_t;
  static constexpr float kRescale = 1.0f;
  static constexpr float kCodeUnit = 1.0f;

  __device__ static Scales convert_scales(uint32_t pair) {
    return bit_cast<uint32_t>(scale_pair(pair));
  }

  __device__ static Scales scales_of(uint32_t first, uint32_t second) {
    return convert_scales(multiply_add(second, 1 << 8, first));
  }

  __device__ static void dequantize_unscaled(uint32_t word, uint32_t (&pairs)[4]) {
    __half2 codes[4];
    convert_codes(word, codes);
    memcpy(pairs, codes, sizeof(pairs));
  }

  __device__ static void dequantize(uint32_t word, Scales scales, int block, uint32_t (&pairs)[4]) {
    dequantize_unscaled(word, pairs);
    scale_pairs<FloatType::kFloat16>(pairs, twice(scales, block));
  }

  __device__ static uint4 shuffle(uint4 x) { return x; }
};

#if __CUDA_ARCH__ >= 1000
constexpr bool kConvertsCodes = true;
#else
constexpr bool kConvertsCodes = false;
#endif

// The shortest dequantiser that keeps the order of k, and the shortest of all.
template <FloatType kType, class Otherwise>
using ConvertingOr = std::conditional_t<kConvertsCodes && kType == FloatType::kFloat16,
                                        ConvertingDequantizer, Otherwise>;
template <FloatType kType>
using InOrderDequantizer = ConvertingOr<kType, OrderedDequantizer<kType>>;
template <FloatType kType>
using AnyOrderDequantizer = ConvertingOr<kType, ShuffledDequantizer<kType>>;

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

}  // namespace nvfp4
