#pragma once

#include <cuda_runtime.h>

#include "common/device.h"

namespace nvfp4 {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
};

// Launches a kernel that calls wait_for_earlier_kernels() before it touches global memory.
// No PTX is embedded, so a device from Hopper on always runs code that holds the wait.
template <auto kKernel, class... Arguments>
void launch_dependent(const LaunchShape& shape, cudaStream_t stream,
                      const Arguments&... arguments) {
  const DeviceInfo& device = current_device();
  static std::array<std::once_flag, kMaxDevices> limit_raised;
  if (shape.shared_bytes > 48 * 1024) {
    std::call_once(limit_raised[device.index], [&] {
      check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device.shared_bytes_per_cta),
                 "raising a kernel's shared memory limit");
    });
  }

  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = &overlap;
  config.numAttrs = device.major >= 9 && overlap_launches.load(std::memory_order_relaxed);
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace nvfp4
