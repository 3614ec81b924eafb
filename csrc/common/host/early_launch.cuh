// Launches of a few small CTAs, which wait on their SMs while the kernel ahead finishes.
#pragma once

#include <algorithm>

#include "common/host/launch.cuh"
#include "common/math.h"

namespace nvfp4 {

// Whether all the CTAs start while the kernel ahead still runs, or just as it ends.
inline bool starts_early(int64_t ctas) {
  const DeviceInfo& device = current_device();
  return launches_overlap(device) && ctas <= 8 * device.sm_count;
}

// Early CTAs would crowd onto the few SMs that the kernel ahead leaves idle, and queue there for
// their stores. Shared memory that they do not use keeps them to three an SM, or an even share.
inline LaunchShape thin_shape(int64_t ctas, int threads) {
  const DeviceInfo& device = current_device();
  const int per_sm = std::max<int>(ceil_div(ctas, device.sm_count), 3);
  const int claim = starts_early(ctas) ? device.shared_bytes_per_cta / (per_sm + 1) + 1024 : 0;
  return {unsigned(ctas), threads, claim};
}

}  // namespace nvfp4
