// A weight in e4m3, with a scale for each block of rows and columns.
#pragma once

#include <algorithm>

#include "common/math.h"
#include "cpu/instruction_set.h"
#include "cpu/values.h"

namespace nvfp4::cpu {

struct E8m0 {
  uint8_t exponent;

  // The least is a subnormal, and the greatest a NaN. Both have the top bit of the fraction.
  operator float() const {
    return __builtin_bit_cast(float, exponent << 23 | (uint8_t(exponent + 1) < 2) << 22);
  }
};

// Codes and scales are compact. K and a block's columns are multiples of kFp8Columns.
struct Fp8Matrix {
  const uint8_t* codes;
  int64_t n;
  int64_t k;
  const void* scales;
  FloatType scale_type;  // here kFloat8 is e8m0
  int64_t block_rows;
  int64_t block_columns;

  // Writes one for every kFp8Columns.
  void spread_scales(int64_t row, float* out) const {
    const int64_t count = ceil_div(k, block_columns), repeats = block_columns / kFp8Columns;
    const auto spread = [&](auto zero) {
      const auto* own = static_cast<const decltype(zero)*>(scales) + row / block_rows * count;
      if (repeats == 1) return void(std::copy_n(own, count, out));
      for (int64_t i = 0; i < k / kFp8Columns; i += repeats)
        std::fill_n(out + i, std::min(repeats, k / kFp8Columns - i), float(*own++));
    };
    scale_type == FloatType::kFloat8 ? spread(E8m0{}) : with_type(scale_type, spread);
  }
};

}  // namespace nvfp4::cpu
