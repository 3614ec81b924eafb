// The operators for layers whose weight is stored in FP8.
#include "api/launches.h"

namespace nvfp4::api {
namespace {

constexpr int64_t kMaxSize = 1 << 30;

Fp8Weight fp8_weight(const Tensor& codes, const Tensor& scales, int64_t rows, int64_t columns) {
  require_same_device(codes, scales);
  require(codes.dim() == 2 && codes.element_size() == 1 && codes.is_contiguous() &&
              aligned_to(16, codes.const_data_ptr()),
          "expected a compact matrix of bytes, aligned to 16");
  const int64_t n = codes.size(0), k = codes.size(1);
  require(rows > 0 && rows <= n && n <= kMaxSize && columns > 0 && columns <= k && k <= kMaxSize &&
              (k | columns) % kFp8LeastColumns == 0,
          "expected blocks within the weight, and their columns and K to be multiples of 32");
  const int64_t scale_columns = ceil_div(k, columns);
  require(scales.is_contiguous() && scales.numel() == ceil_div(n, rows) * scale_columns &&
              scales.numel() <= kMaxSize,
          "the scales do not match the codes");
  return {static_cast<const uint8_t*>(codes.const_data_ptr()),
          int(n),
          int(k),
          scales.const_data_ptr(),
          scales.element_size() == 1 ? FloatType::kFloat8 : float_type(scales),
          int(scale_columns),
          Divisor(rows),
          Divisor(columns)};
}

void multiply(Tensor x, Tensor codes, Tensor scales, int64_t block_rows, int64_t block_columns,
              MaybeTensor bias, Tensor out) {
  const Fp8LinearParams p =
      fp8_linear_params(x, codes, scales, block_rows, block_columns, bias, out);
  const LaunchScope scope(x);
  fp8_linear(p, scope.stream());
}

void dequantize_slice(Tensor codes, Tensor scales, int64_t block_rows, int64_t block_columns,
                      int64_t first_row, int64_t first_column, bool scaled, Tensor out) {
  require_same_device(codes, out);
  const Fp8Weight weight = fp8_weight(codes, scales, block_rows, block_columns);
  require(out.dim() == 2 && out.element_size() == 2 && out.is_contiguous() && first_row >= 0 &&
              first_row <= weight.n - out.size(0) && first_column >= 0 &&
              first_column <= weight.k - out.size(1),
          "expected a compact 16-bit out, for a slice within the weight");
  const LaunchScope scope(codes);
  dequantize_fp8({weight, int(first_row), int(first_column), int(out.size(0)), int(out.size(1)),
                  out.mutable_data_ptr(), float_type(out), scaled},
                 scope.stream());
}

}  // namespace

Fp8LinearParams fp8_linear_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                                  int64_t block_rows, int64_t block_columns,
                                  const MaybeTensor& bias, const Tensor& out) {
  require_same_device(x, codes);
  require_same_device(x, out);
  const Fp8Weight weight = fp8_weight(codes, scales, block_rows, block_columns);
  const MatrixView tokens = matrix_view(x);
  require(tokens.rows > 0 && tokens.rows <= kMaxSize && tokens.columns == weight.k &&
              tokens.batches == 1 && out.scalar_type() == x.scalar_type() &&
              compact_bytes(out) == 2 * tokens.rows * weight.n,
          "the shapes of x, the weight and out do not match");
  return {weight, dense_matrix(x, tokens), row_values(bias, weight.n, 1, x), out.mutable_data_ptr(),
          int(tokens.rows)};
}

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "launch_fp8_linear(Tensor x, Tensor codes, Tensor scales, int block_rows, "
      "int block_columns, Tensor? bias, Tensor(a!) out) -> ()");
  m.def(
      "dequantize_fp8_slice(Tensor codes, Tensor scales, int block_rows, int block_columns, "
      "int first_row, int first_column, bool scaled, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  implement<multiply>(m, "launch_fp8_linear");
  implement<dequantize_slice>(m, "dequantize_fp8_slice");
}

}  // namespace nvfp4::api
