#include "api/launches.h"

#include <dlfcn.h>

namespace nvfp4::api {
namespace {

// Looked up late, so that the module links and loads beside a CPU-only torch.
template <class... Arguments>
auto from_torch_cuda(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error("this torch has no CUDA support");
  return reinterpret_cast<int32_t (*)(Arguments...)>(symbol);
}

}  // namespace

LaunchScope::LaunchScope(const Tensor& tensor) {
  static const auto current_stream =
      from_torch_cuda<int32_t, void**>("aoti_torch_get_current_cuda_stream");
  const int device = tensor.get_device_index();
  if (device != torch::stable::accelerator::getCurrentDeviceIndex()) guard_.emplace(device);
  void* stream;
  TORCH_ERROR_CODE_CHECK(current_stream(device, &stream));
  stream_ = static_cast<cudaStream_t>(stream);
}

uint8_t* LaunchScope::workspace(int64_t bytes) {
  static const auto allocate =
      from_torch_cuda<uint64_t, void**>("aoti_torch_cuda_caching_allocator_raw_alloc");
  static const auto release =
      from_torch_cuda<void*>("aoti_torch_cuda_caching_allocator_raw_delete");
  require(!workspace_, "a launch has one workspace");
  void* memory;
  if (allocate(bytes, &memory) != AOTI_TORCH_SUCCESS)
    throw std::runtime_error("could not allocate a workspace of " + std::to_string(bytes) +
                             " bytes");
  workspace_ = {memory, release};
  if (dirty_workspaces && bytes > 0)
    check_cuda(cudaMemsetAsync(memory, 0xFF, bytes, stream_), "filling a workspace");
  return static_cast<uint8_t*>(memory);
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
