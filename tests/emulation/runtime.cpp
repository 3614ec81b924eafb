// The parts of CUDA's runtime and driver that differ on the emulated GPU. The linker puts each
// __wrap_ function in place of the real one. The compiler is given MAJOR, MINOR and SHARED_BYTES.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <iterator>

#include "tensor_map.h"

namespace {

std::atomic<decltype(&cuCtxGetCurrent)> current_context;

// cuTensorMapEncodeTiled, with the checks that the driver documents, and Blackwell's fault.
CUresult encode(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  CUcontext context = nullptr;
  current_context.load()(&context);
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  constexpr uint32_t kBits[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4};
  if (type >= std::size(kBits) || interleave || swizzle > CU_TENSOR_MAP_SWIZZLE_128B)
    return CUDA_ERROR_NOT_SUPPORTED;
  if (rank < 1 || rank > 5) return CUDA_ERROR_INVALID_VALUE;
  TensorMap map{static_cast<uint8_t*>(base), TensorMap::kLargeMark, rank, kBits[type],
                16u << swizzle};
  std::fill_n(map.extents, 5, 1);
  std::fill_n(map.box, 5, 1);
  const uint32_t row_bytes = box[0] * map.element_bits / 8;
  bool valid = uintptr_t(base) % 16 == 0 && row_bytes % 16 == 0 &&
               (!swizzle || row_bytes <= map.swizzle_bytes) &&
               extents[0] * map.element_bits % 8 == 0;
  for (uint32_t i = 0; i < rank; ++i) {
    map.extents[i] = extents[i];
    map.box[i] = box[i];
    valid &= extents[i] >= 1 && extents[i] <= 1ull << 32;
    valid &= box[i] >= 1 && box[i] <= 256 && steps[i] == 1;
    if (i == 0) continue;
    map.strides[i - 1] = strides[i - 1];
    valid &= strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40;
  }
  static_assert(sizeof(map) <= sizeof(*out));
  *out = {};
  std::memcpy(out, &map, sizeof(map));
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" {

// Only objects whose tensor copies were lowered are pointed at this.
cudaError_t stand_in_entry_point(const char* name, void** function, unsigned version,
                                 unsigned long long flags, cudaDriverEntryPointQueryResult* found) {
  if (std::strcmp(name, "cuTensorMapEncodeTiled") != 0)
    return cudaGetDriverEntryPointByVersion(name, function, version, flags, found);
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", function, version, flags, found);
  current_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(*function);
  *function = reinterpret_cast<void*>(encode);
  return status;
}

cudaError_t __real_cudaDeviceGetAttribute(int*, cudaDeviceAttr, int);
cudaError_t __real_cudaFuncSetAttribute(const void*, cudaFuncAttribute, int);

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = __real_cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = MAJOR;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = MINOR;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = SHARED_BYTES;
  return status;
}

// A launch may use what was asked for here, so the real driver then holds it to the lower limit.
cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute,
                                        int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    cudaFuncAttributes known;
    if (const cudaError_t status = cudaFuncGetAttributes(&known, kernel)) return status;
    if (value + known.sharedSizeBytes > SHARED_BYTES) return cudaErrorInvalidValue;
  }
  return __real_cudaFuncSetAttribute(kernel, attribute, value);
}

}  // extern "C"
