// The CPU library's operators. An instruction set is named by its place in `cpu_instruction_sets`.
#include "api/epilogue.h"
#include "cpu/operations.h"

namespace nvfp4::cpu {
namespace {

using namespace api;

// Those that this CPU has, the fastest first.
const auto kSets = [] {
  std::vector<std::pair<std::string, const InstructionSet*>> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // and so F16C
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni"))
    sets.emplace_back("avx512_bf16", &kAvx512Bf16);
  if (has_avx512) sets.emplace_back("avx512", &kAvx512);
  if (has_avx2) sets.emplace_back("avx2", &kAvx2);
#elif defined(__aarch64__)
  sets.emplace_back("neon", &kNeon);
#endif
  sets.emplace_back("plain", &kPlain);
  return sets;
}();

std::string instruction_sets() {
  std::string names;
  for (const auto& [name, _] : kSets) names += name + " ";
  return names;
}

// Experts have `offsets`.
void linear(int64_t set, Tensor x, Tensor codes, Tensor scales, MaybeTensor offsets,
            EpilogueArguments e) {
  const LinearParams p =
      e.added_to(linear_params(x, codes, scales, e.out, e.gated, offsets.has_value()));
  multiply(*kSets.at(set).second, p, offsets ? int32s(*offsets, p.batches, x) : nullptr);
}

// As a layer, whose one token is the first row of b.
void gemv(int64_t set, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
          MaybeTensor alpha_tensor, double alpha) {
  const ProductParams product = product_params(a, b, sfa, sfb, out, alpha_tensor, alpha);
  PackedParams p{weight_params(a, sfa, 1), product.b};
  p.out = product.out;
  std::swap(p.out.row_stride, p.out.column_stride);
  p.alpha = product.alpha.pointer ? *product.alpha.pointer : product.alpha.value;
  multiply_vector(*kSets.at(set).second, p);
}

void quantize_rows(int64_t set, Tensor x, Tensor global_scales, Tensor codes, Tensor scales,
                   bool search) {
  require(x.dim() == 2 && x.is_contiguous() && x.size(1) % kBlockSize == 0 &&
              compact_bytes(codes) == x.numel() / 2 &&
              compact_bytes(scales) == x.numel() / kBlockSize,
          "expected a compact matrix, and compact codes and scales of its size");
  quantize(*kSets.at(set).second, {x.const_data_ptr(), float_type(x)}, x.size(0), x.size(1),
           row_scales(global_scales, x.size(0), 1, x), search,
           static_cast<uint8_t*>(codes.data_ptr()), static_cast<uint8_t*>(scales.data_ptr()));
}

void dequantize_rows(Tensor codes, Tensor scales, MaybeTensor global_scales, Tensor out) {
  require(out.is_contiguous() && out.numel() == 2 * codes.numel(),
          "expected a compact out of the codes' size");
  LinearParams p = weight_params(codes, scales, 1);
  p.row_scales = row_scales(global_scales, p.n, p.batches, codes);
  dequantize(p, out.mutable_data_ptr(), float_type(out));
}

Fp8Matrix fp8_matrix(const Tensor& codes, const Tensor& scales, int64_t rows, int64_t columns) {
  require(codes.dim() == 2 && compact_bytes(codes) == codes.numel(), "expected a matrix of bytes");
  const int64_t n = codes.size(0), k = codes.size(1);
  require(rows > 0 && rows <= n && columns > 0 && columns <= k &&
              (k | columns) % kFp8Columns == 0 && scales.is_contiguous() &&
              scales.numel() == ceil_div(n, rows) * ceil_div(k, columns),
          "expected a scale for each block, and its columns and K to be multiples of 32");
  return {static_cast<const uint8_t*>(codes.const_data_ptr()),
          n,
          k,
          scales.const_data_ptr(),
          scales.element_size() == 1 ? FloatType::kFloat8 : float_type(scales),
          rows,
          columns};
}

void fp8_linear(int64_t set, Tensor x, Tensor codes, Tensor scales, int64_t block_rows,
                int64_t block_columns, MaybeTensor bias, Tensor out) {
  const Fp8Matrix weight = fp8_matrix(codes, scales, block_rows, block_columns);
  const MatrixView tokens = matrix_view(x);
  require(tokens.columns == weight.k && out.is_contiguous() &&
              out.numel() == tokens.rows * weight.n && tokens.batches == 1,
          "the shapes of x, the weight and out do not match");
  LinearParams p{{}, dense_matrix(x, tokens), {}, tokens.rows, weight.n, weight.k, 1};
  p.out = {out.mutable_data_ptr(), float_type(out), weight.n, 1};
  p.bias = row_values(bias, weight.n, 1, x);
  multiply(*kSets.at(set).second, p, weight);
}

void dequantize_fp8(Tensor codes, Tensor scales, int64_t block_rows, int64_t block_columns,
                    int64_t first_row, int64_t first_column, Tensor out) {
  const Fp8Matrix weight = fp8_matrix(codes, scales, block_rows, block_columns);
  require(float_type(out) == FloatType::kFloat32 && out.dim() == 2 && out.numel() > 0 &&
              out.is_contiguous() && first_row >= 0 && first_column >= 0 &&
              first_row <= weight.n - out.size(0) && first_column <= weight.k - out.size(1) &&
              (first_column | out.size(1)) % kFp8Columns == 0,
          "expected compact floats, for a slice of the weight that is cut at multiples of 32");
  dequantize(weight, first_row, first_column, out.size(0), out.size(1),
             static_cast<float*>(out.mutable_data_ptr()));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("cpu_instruction_sets() -> str");
  m.def(
      "cpu_gemv(int instructions, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha) -> ()");
  m.def((std::string("cpu_linear(int instructions, Tensor x, Tensor codes, Tensor scales, Tensor? "
                     "offsets, ") +
         EpilogueArguments::kSchema + ") -> ()")
            .c_str());
  m.def(
      "cpu_quantize_rows(int instructions, Tensor x, Tensor global_scales, Tensor(a!) codes, "
      "Tensor(b!) scales, bool search) -> ()");
  m.def(
      "cpu_dequantize_rows(Tensor codes, Tensor scales, Tensor? global_scales, Tensor(a!) out) -> "
      "()");
  m.def(
      "cpu_fp8_linear(int instructions, Tensor x, Tensor codes, Tensor scales, int block_rows, int "
      "block_columns, Tensor? bias, Tensor(a!) out) -> ()");
  m.def(
      "cpu_dequantize_fp8(Tensor codes, Tensor scales, int block_rows, int block_columns, int "
      "first_row, int first_column, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CPU, m) {
  implement<gemv>(m, "cpu_gemv");
  implement<linear>(m, "cpu_linear");
  implement<quantize_rows>(m, "cpu_quantize_rows");
  implement<dequantize_rows>(m, "cpu_dequantize_rows");
  implement<fp8_linear>(m, "cpu_fp8_linear");
  implement<dequantize_fp8>(m, "cpu_dequantize_fp8");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("cpu_instruction_sets", TORCH_BOX(&instruction_sets));
}

}  // namespace nvfp4::cpu
