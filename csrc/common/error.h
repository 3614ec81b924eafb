// Host-side failures are exceptions: the library never exits or asserts.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include "common/require.h"

namespace nvfp4 {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // or the caller's next check would report it a second time
    throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
  }
}

}  // namespace nvfp4
