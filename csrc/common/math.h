#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvfp4 {

template <class T>
__host__ __device__ constexpr T ceil_div(T value, int64_t divisor) {
  return (value + T(divisor) - 1) / T(divisor);
}

// Whether every pointer, stride and size is a multiple of `bytes`, a power of two.
template <class... T>
bool aligned_to(int bytes, T... values) {
  return ((uintptr_t(values) | ...) & (bytes - 1)) == 0;
}

}  // namespace nvfp4
