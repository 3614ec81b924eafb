// The Python module: host-side queries only. Importing it registers the operators.
#include <pybind11/pybind11.h>

#include "common/host/device.h"

#define NVFP4_QUOTE(text) #text
#define NVFP4_STRING(macro) NVFP4_QUOTE(macro)

PYBIND11_MODULE(_C, module) {
  module.attr("architectures") = NVFP4_STRING(NVFP4_ARCHITECTURES);
  module.attr("cuda_version") = CUDART_VERSION;
  module.def(
      "describe_device",
      [](int index) {
        const nvfp4::DeviceInfo& device = nvfp4::device_info(index);
        return std::tuple(device.major, device.minor, device.sm_count, device.shared_bytes_per_cta,
                          device.memory_rate);
      },
      "The compute capability, the SMs, a CTA's shared memory and the memory's rate, as launches "
      "see them.");
  module.def(
      "swap_capture_mode",
      [](int mode) {
        auto swapped = cudaStreamCaptureMode(mode);
        nvfp4::check_cuda(cudaThreadExchangeStreamCaptureMode(&swapped),
                          "setting the capture mode");
        return int(swapped);
      },
      "Sets what this thread may do during a graph's capture, and returns the previous mode.");
  module.def(
      "set_launch_overlap", [](bool enabled) { return nvfp4::overlap_launches.exchange(enabled); },
      "Turns programmatic dependent launch on or off, and returns the previous setting.");
}
