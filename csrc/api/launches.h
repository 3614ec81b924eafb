// What only the operators for a GPU need.
#pragma once

#include <cuda_runtime_api.h>
#include <torch/csrc/stable/accelerator.h>

#include <atomic>
#include <memory>

#include "api/operators.h"
#include "common/error.h"
#include "sm80/convert/convert.h"
#include "sm80/fp8/weight.h"

namespace nvfp4::api {

// For tests: whether each new workspace is filled with bytes of 0xFF.
inline std::atomic<bool> dirty_workspaces{false};

// Makes a tensor's device current, and finds torch's current stream there.
class LaunchScope {
 public:
  explicit LaunchScope(const Tensor& tensor);
  cudaStream_t stream() const { return stream_; }

  // Memory from torch's allocator, for the work that is queued in this scope. It is asked for once.
  // A tensor around it would add 8% to the host's time in `moe`.
  uint8_t* workspace(int64_t bytes);

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  cudaStream_t stream_;
  std::unique_ptr<void, int32_t (*)(void*)> workspace_{nullptr, nullptr};
};

// For the gradient of a layer's input: `k` counts the weight's rows, and `n` its columns.
LinearParams transposed_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                               const MaybeTensor& global_scales, const Tensor& out);

Fp8LinearParams fp8_linear_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                                  int64_t block_rows, int64_t block_columns,
                                  const MaybeTensor& bias, const Tensor& out);

DequantizeParams dequantize_params(const Tensor& codes, const Tensor& scales,
                                   const MaybeTensor& global_scales, const Tensor& out);

}  // namespace nvfp4::api
