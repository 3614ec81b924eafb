#include "api/launches.h"

#include <dlfcn.h>

namespace nvfp4::api {
namespace {

// Looked up late, so that the module links and loads beside a CPU-only torch.
cudaStream_t current_stream(int device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("this torch has no CUDA support");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

}  // namespace

LaunchScope::LaunchScope(const Tensor& tensor) {
  const int device = tensor.get_device_index();
  if (device != torch::stable::accelerator::getCurrentDeviceIndex()) guard_.emplace(device);
  stream_ = current_stream(device);
}

DequantizeParams dequantize_params(const Tensor& codes, const Tensor& scales,
                                   const MaybeTensor& global_scales, const Tensor& out) {
  require_same_device(codes, out);
  require(out.is_contiguous() && out.numel() == 2 * codes.numel(),
          "expected a compact out of the codes' size");
  const MatrixView view = matrix_view(codes);
  return {fp4_matrix(codes, view, scales),
          row_scales(global_scales, view.rows, view.batches, codes),
          out.mutable_data_ptr(),
          float_type(out),
          view.rows,
          2 * view.columns,
          view.batches};
}

}  // namespace nvfp4::api
