// Include this ahead of any other part of CUTLASS. Its tensor maps then go through
// encode_tensor_map: CUTLASS 4.2 only asserts that they were encoded, which release builds drop.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/cuda_host_adapter.hpp>

#include "common/host/tensor_map.h"

namespace nvfp4::cutlass_driver {

using cutlass::call_cuTensorMapEncodeIm2col;

template <class... Arguments>
CUresult call_cuTensorMapEncodeTiled(Arguments... arguments) {
  const auto encode = [](auto... given) { return cutlass::call_cuTensorMapEncodeTiled(given...); };
  return encode_tensor_map(encode, arguments...);
}

}  // namespace nvfp4::cutlass_driver

namespace nvfp4 {

inline void check_cutlass(cutlass::Status status, const char* action) {
  if (status != cutlass::Status::kSuccess) {
    throw std::runtime_error(std::string(action) + ": " + cutlassGetStatusString(status));
  }
}

}  // namespace nvfp4

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(name) nvfp4::cutlass_driver::call_##name
