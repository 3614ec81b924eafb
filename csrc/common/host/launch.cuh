#pragma once

#include <cuda_runtime.h>

#include "common/host/device.h"
#include "common/host/registry.h"

namespace nvfp4 {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  dim3 cluster = 1;
};

template <auto kKernel>
void allow_all_shared_memory(const DeviceInfo& device) {
  static std::array<std::once_flag, kMaxDevices> done;
  std::call_once(done[device.index], [&] {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_cta - int(attributes.sharedSizeBytes)),
               "raising a kernel's shared memory limit");
  });
}

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const LaunchShape& shape, cudaStream_t on, bool overlap) : cudaLaunchConfig_t{} {
    gridDim = shape.grid;
    blockDim = shape.threads;
    dynamicSmemBytes = shape.shared_bytes;
    stream = on;
    attrs = attributes_;
    if (overlap) {
      attrs[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attrs[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster.x * shape.cluster.y > 1) {
      attrs[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attrs[numAttrs++].val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

 private:
  cudaLaunchAttribute attributes_[2] = {};
};

// Launches a kernel that calls wait_for_earlier_kernels() before it relies on global memory.
// No PTX is embedded, so a device from Hopper on always runs code that holds the wait.
template <auto kKernel, class... Arguments>
void launch_dependent(const LaunchShape& shape, cudaStream_t stream,
                      const Arguments&... arguments) {
  const DeviceInfo& device = current_device();
  // The default limit of 48 KB covers static memory too.
  if (shape.shared_bytes > 40 * 1024) allow_all_shared_memory<kKernel>(device);
  const LaunchConfig config(shape, stream, launches_overlap(device));
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace nvfp4
