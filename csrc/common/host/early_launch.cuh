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

// Crowded CTAs queue for their stores, so early ones keep to three an SM, or an even share.
inline LaunchShape thin_shape(int64_t ctas, int threads) {
  const DeviceInfo& device = current_device();
  const int per_sm = std::max<int>(ceil_div(ctas, device.sm_count), 3);
  return {unsigned(ctas), threads, starts_early(ctas) ? device.shared_bytes_to_keep_to(per_sm) : 0};
}

}  // namespace nvfp4
