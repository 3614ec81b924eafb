// What launches need to know of the current device.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "common/error.h"

namespace nvfp4 {

constexpr int kMaxDevices = 64;

struct DeviceInfo {
  int index;
  int major;
  int sm_count;
  int shared_bytes_per_cta;
};

inline const DeviceInfo& current_device() {
  static std::array<DeviceInfo, kMaxDevices> devices;
  static std::array<std::once_flag, kMaxDevices> queried;
  int index;
  check_cuda(cudaGetDevice(&index), "finding the current device");
  std::call_once(queried.at(index), [index] {
    const auto query = [index](cudaDeviceAttr attribute) {
      int value;
      check_cuda(cudaDeviceGetAttribute(&value, attribute, index), "querying the device");
      return value;
    };
    devices[index] = {index, query(cudaDevAttrComputeCapabilityMajor),
                      query(cudaDevAttrMultiProcessorCount),
                      query(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  });
  return devices[index];
}

// Whether a kernel may start, and prefetch, while the one before it in the stream finishes.
inline std::atomic<bool> overlap_launches{true};

}  // namespace nvfp4
