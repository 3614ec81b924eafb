// What each instruction set supplies: the innermost loops. All else is compiled once, for any CPU.
#pragma once

#include <cstdint>

#include "cpu/codes.h"

namespace nvfp4::cpu {

constexpr int kTaskRows = 96;  // of the weight, at most
constexpr int kTaskTokens = 256;

// Codes are looked up at this share of their value, so that eight products never overflow.
constexpr float kCodeUnit = 0x1p-7f;
constexpr auto kCodes = codes_times<float>(kCodeUnit);
constexpr auto kDoubledCodes = codes_times<int8_t>(2);
constexpr int kByteBias = 12;  // makes those unsigned

constexpr int kFp8Columns = 32;  // the fewest that share a scale

// The rows of one task. An FP8 row's scales are floats, one for every kFp8Columns of its chunks.
struct WeightRows {
  const uint8_t* codes[kTaskRows];
  const uint8_t* scales[kTaskRows];
  int64_t quad_stride;  // from four of a row's scales to the next four, in NVFP4
  int64_t blocks;       // of 16 values, in a row
  int count;
  int64_t scale_period;  // in FP8, the columns from one scale to the next; 0 if a row has one
};

// Tokens come as words of 32 bits, in chunks of 8 * lanes values, the last padded with zeros. A
// lane has eight neighbouring values. Word j * lanes + lane of a chunk is that lane's value j, as a
// float; or with `pairs`, its values j and j + 4 in bfloat16. For a weight in FP8, the words
// have the values in their own order.
//
// `few` takes one token after another. `many` takes groups of 2 * lanes tokens, word by word.
// Both write sums[token * kTaskRows + row].
struct Products {
  using Loop = void (*)(const WeightRows&, const uint32_t* tokens, int count, float* sums);
  Loop few;
  Loop many;
};

struct WeightFormat {
  Products floats;
  Products pairs = {};  // null where there is no such instruction
};

struct InstructionSet {
  int lanes;
  WeightFormat nvfp4;
  WeightFormat fp8;
  // `blocks` is a multiple of `lanes`. docs/formats.md has the arithmetic.
  void (*quantize)(const float* values, const float* global_scales, int blocks, bool search,
                   uint8_t* codes, uint8_t* scales);
  // Optional, for NVFP4 tokens, as `few`. A lane has four words: its even doubled codes, its odd
  // ones, their sum times -kByteBias, and their scale times kCodeUnit / 4.
  Products::Loop bytes = nullptr;
};

extern const InstructionSet kAvx512Bf16, kAvx512, kAvx2, kNeon, kPlain;

}  // namespace nvfp4::cpu
