// What launches need to know of a device.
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
  int minor;
  float memory_rate;  // at its peak, in bytes a microsecond

  // With so many CTAs on an SM. The system keeps 1 KB for each.
  int shared_bytes_of_one_in(int ctas) const { return (shared_bytes_per_cta + 1024) / ctas - 1024; }

  // CTAs that start early crowd onto the first SMs to come free. Claiming so much, even unused,
  // keeps them to `ctas` an SM.
  int shared_bytes_to_keep_to(int ctas) const { return shared_bytes_per_cta / (ctas + 1) + 1024; }
};

inline const DeviceInfo& device_info(int index) {
  static std::array<DeviceInfo, kMaxDevices> devices;
  static std::array<std::once_flag, kMaxDevices> queried;
  std::call_once(queried.at(index), [index] {
    const auto query = [index](cudaDeviceAttr attribute) {
      int value;
      check_cuda(cudaDeviceGetAttribute(&value, attribute, index), "querying the device");
      return value;
    };
    const float transfers = 2e-3f * query(cudaDevAttrMemoryClockRate);  // two a cycle, from kHz
    devices[index] = {index,
                      query(cudaDevAttrComputeCapabilityMajor),
                      query(cudaDevAttrMultiProcessorCount),
                      query(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                      query(cudaDevAttrComputeCapabilityMinor),
                      transfers * query(cudaDevAttrGlobalMemoryBusWidth) / 8};
  });
  return devices[index];
}

inline const DeviceInfo& current_device() {
  int index;
  check_cuda(cudaGetDevice(&index), "finding the current device");
  return device_info(index);
}

// Whether a kernel may start, and prefetch, while the one before it in the stream finishes.
inline std::atomic<bool> overlap_launches{true};

inline bool launches_overlap(const DeviceInfo& device = current_device()) {
  return device.major >= 9 && overlap_launches;
}

}  // namespace nvfp4
