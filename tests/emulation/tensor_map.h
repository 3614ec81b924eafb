// What stands in the 128 bytes of a CUTLASS kernel's CUtensorMap. Hopper's TMA has no 4-bit type.
#pragma once

#include <cstdint>

struct TensorMap {
  // A faulty Blackwell driver sets this mark on tensors that are not so large.
  static constexpr uint64_t kLargeMark = uint64_t{1} << 21;
  static constexpr uint64_t kLargeBytes = 128 * 1024;

  uint8_t* base;
  uint64_t marks;
  uint32_t rank, element_bits, swizzle_bytes;
  uint32_t extents[5], box[5];
  uint64_t strides[4];  // in bytes, from dimension 1 on
};
