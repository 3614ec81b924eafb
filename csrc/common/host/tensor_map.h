// Encoding TMA's tensor maps, for our kernels and for CUTLASS's.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "common/error.h"

namespace nvfp4 {

// Blackwell's drivers may mark a smaller tensor as this large if it is not dense, and TMA then
// faults on memory past it. The mark is bit 21 of the map's second word. Some drivers that claim
// the mend lack it, so their version is not asked. NVIDIA's release notes for 595.71.05 have this.
constexpr uint64_t kLargeTensorBytes = 128 * 1024;
constexpr uint64_t kLargeTensorMark = uint64_t{1} << 21;

inline int element_bits(CUtensorMapDataType type) {
  constexpr int kBits[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6};
  return kBits[type];
}

// Calls `encode`, which takes cuTensorMapEncodeTiled's arguments, and throws if it fails.
template <class Encoder, class... Others>
CUresult encode_tensor_map(Encoder encode, CUtensorMap* map, CUtensorMapDataType type,
                           cuuint32_t rank, void* data, const cuuint64_t* extents,
                           const cuuint64_t* strides, Others... others) {
  CUresult status = encode(map, type, rank, data, extents, strides, others...);
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread has no context until the runtime binds one.
    int device;
    check_cuda(cudaGetDevice(&device), "finding the current device");
    check_cuda(cudaSetDevice(device), "binding the device's context");
    status = encode(map, type, rank, data, extents, strides, others...);
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  uint64_t last_offset = (extents[0] - 1) * element_bits(type) / 8;
  for (cuuint32_t i = 1; i < rank; ++i) last_offset += (extents[i] - 1) * strides[i - 1];
  if (last_offset + 1 < kLargeTensorBytes) map->opaque[1] &= ~kLargeTensorMark;
  return status;
}

}  // namespace nvfp4
