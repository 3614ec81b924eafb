#pragma once

#include <cstdint>

#include "params.h"

namespace nvfp4 {

template <class T>
NVFP4_ANYWHERE constexpr T ceil_div(T value, int64_t divisor) {
  return (value + T(divisor) - 1) / T(divisor);
}

// Divides numbers below 2^31 in three instructions. A division takes a lone warp 0.1 us.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(unsigned value) : value_(value), shift_(0) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  NVFP4_ANYWHERE unsigned value() const { return value_; }

  NVFP4_ANYWHERE unsigned divide(unsigned number) const {
    return (unsigned(uint64_t{number} * multiplier_ >> 32) + number) >> shift_;
  }

  // Leaves the remainder in `number`.
  NVFP4_ANYWHERE unsigned take_from(unsigned& number) const {
    const unsigned quotient = divide(number);
    number -= quotient * value_;
    return quotient;
  }

 private:
  unsigned value_;
  unsigned shift_;
  unsigned multiplier_;
};

// Whether every pointer, stride and size is a multiple of `bytes`, a power of two.
template <class... T>
NVFP4_ANYWHERE bool aligned_to(int bytes, T... values) {
  return ((uintptr_t(values) | ...) & (bytes - 1)) == 0;
}

}  // namespace nvfp4
