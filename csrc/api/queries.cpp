// Host-side queries and settings. As operators, they keep the library free of Python's ABI.
#include <tuple>

#include "api/launches.h"
#include "common/host/device.h"

#define NVFP4_QUOTE(text) #text
#define NVFP4_STRING(macro) NVFP4_QUOTE(macro)

namespace nvfp4::api {
namespace {

std::string architectures() { return NVFP4_STRING(NVFP4_ARCHITECTURES); }

int64_t cuda_version() { return CUDART_VERSION; }

std::tuple<int64_t, int64_t, int64_t, int64_t, double> describe_device(int64_t index) {
  const DeviceInfo& device = device_info(index);
  return {device.major, device.minor, device.sm_count, device.shared_bytes_per_cta,
          device.memory_rate};
}

// Sets what this thread may do during a graph's capture, and returns the previous mode.
int64_t swap_capture_mode(int64_t mode) {
  auto swapped = cudaStreamCaptureMode(mode);
  check_cuda(cudaThreadExchangeStreamCaptureMode(&swapped), "setting the capture mode");
  return swapped;
}

bool swap_launch_overlap(bool enabled) { return overlap_launches.exchange(enabled); }

bool swap_dirty_workspaces(bool dirty) { return dirty_workspaces.exchange(dirty); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("architectures() -> str");
  m.def("cuda_version() -> int");
  m.def("describe_device(int index) -> (int, int, int, int, float)");
  m.def("swap_capture_mode(int mode) -> int");
  m.def("swap_launch_overlap(bool enabled) -> bool");
  m.def("swap_dirty_workspaces(bool dirty) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("architectures", TORCH_BOX(&architectures));
  m.impl("cuda_version", TORCH_BOX(&cuda_version));
  m.impl("describe_device", TORCH_BOX(&describe_device));
  m.impl("swap_capture_mode", TORCH_BOX(&swap_capture_mode));
  m.impl("swap_launch_overlap", TORCH_BOX(&swap_launch_overlap));
  m.impl("swap_dirty_workspaces", TORCH_BOX(&swap_dirty_workspaces));
}

}  // namespace nvfp4::api
