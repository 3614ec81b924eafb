// Multiplies an NVFP4 matrix by a vector with the torch-free library, and checks the result.
// Exits with 77 where there is no GPU.
#include <cuda_fp16.h>

#include <cstdio>
#include <vector>

#include "common/error.h"
#include "sm80/gemv_portable.h"

namespace {

constexpr int kRows = 100;
constexpr int kK = 256;

uint8_t* device_bytes(size_t count, uint8_t value) {
  void* data;
  nvfp4::check_cuda(cudaMalloc(&data, count), "allocating");
  nvfp4::check_cuda(cudaMemset(data, value, count), "filling");
  return static_cast<uint8_t*>(data);
}

nvfp4::Fp4Matrix constant_matrix(int rows, uint8_t code, uint8_t scale) {
  nvfp4::Fp4Matrix matrix{};
  matrix.row_stride = kK / 2;
  matrix.codes = device_bytes(rows * matrix.row_stride, code << 4 | code);
  matrix.scale_layout = nvfp4::ScaleLayout::kLinear;
  matrix.scale_row_stride = kK / nvfp4::kBlockSize;
  matrix.scales = device_bytes(rows * matrix.scale_row_stride, scale);
  return matrix;
}

}  // namespace

int main() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::puts("no GPU");
    return 77;
  }

  std::vector<__half> result(kRows);
  const size_t result_bytes = result.size() * sizeof(__half);
  nvfp4::ProductParams params{};
  params.a = constant_matrix(kRows, 0x3, 0x40);  // 1.5 x 2
  params.b = constant_matrix(1, 0xC, 0x30);      // -2 x 0.5
  params.out = {device_bytes(result_bytes, 0), nvfp4::FloatType::kFloat16, 1, 1, kRows};
  params.m = kRows;
  params.n = 1;
  params.k = kK;
  params.batches = 1;
  params.alpha.value = 0.25f;
  nvfp4::gemv_portable(params, nvfp4::PortableGemvConfig{}, nullptr);
  nvfp4::check_cuda(
      cudaMemcpy(result.data(), params.out.data, result_bytes, cudaMemcpyDeviceToHost), "copying");

  const float expected = 0.25f * kK * 3 * -1;
  int wrong = 0;
  for (const __half& value : result) wrong += __half2float(value) != expected;
  std::printf("%d of %d rows are %g\n", kRows - wrong, kRows, expected);
  return wrong != 0;
}
