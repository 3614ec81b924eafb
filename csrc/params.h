// Problems as kernels see them: pointers, sizes and strides. No torch.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define NVFP4_ANYWHERE __host__ __device__
#else
#define NVFP4_ANYWHERE
#endif

namespace nvfp4 {

constexpr int kBlockSize = 16;  // values that share one scale

enum class ScaleLayout : int { kLinear, kBlocked };
enum class FloatType : int { kFloat16, kBFloat16, kFloat32, kFloat8 };  // e4m3, only within kernels

// A batch of NVFP4 matrices with K contiguous. Strides are in bytes.
struct Fp4Matrix {
  const uint8_t* codes;
  int64_t row_stride;
  int64_t batch_stride;
  const uint8_t* scales;
  ScaleLayout scale_layout;
  int64_t scale_row_stride;  // linear: from row to row; blocked: from one 128-row band to the next
  int64_t scale_batch_stride;
};

// Strides are in elements.
struct OutputMatrix {
  void* data;
  FloatType type;
  int64_t row_stride;
  int64_t column_stride;
  int64_t batch_stride;
};

// A factor given by value, or in device memory, which wins.
struct Factor {
  float value = 1.0f;
  const float* pointer = nullptr;
};

// out[m, n, batches] = alpha * a[m, k, batches] x b[n, k, batches]^T + beta * out.
// The GEMV kernels read row 0 of b, and ignore n and beta.
struct ProductParams {
  Fp4Matrix a;
  Fp4Matrix b;
  OutputMatrix out;
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t batches;
  Factor alpha;
  float beta = 0.0f;
};

// A batch of matrices of plain floats with K contiguous. Strides are in elements.
struct DenseMatrix {
  const void* data;
  FloatType type;
  int64_t row_stride;
  int64_t batch_stride;
};

// One optional value for each row of each batch. A stride of 0 repeats a value.
struct RowValues {
  const void* data = nullptr;
  FloatType type = FloatType::kFloat32;
  int64_t row_stride = 0;
  int64_t batch_stride = 0;
};

// All but squared ReLU are a gate's, and do nothing where there is none.
enum class Activation : uint8_t { kSilu, kGeluTanh, kSquaredRelu, kSoftCapped };

// What turns a product's sums [tokens, n, batches] into outputs:
// out = alpha * row_scales[n] * token_scales[tokens] * sum + bias[n] + beta * out. If `gated`,
// columns 2i and 2i + 1 of that are a gate and a value, and column i of out is
// activation(min(gate, gate_clamp)) * (min(max(value, -clamp), clamp) + offset). With soft caps, a
// limit c makes c * tanh(x / c) of x instead, and the sigmoid sees the gate as it was.
struct Epilogue {
  OutputMatrix out;
  RowValues row_scales;
  RowValues token_scales;
  RowValues bias;
  float alpha = 1.0f;
  float beta = 0.0f;
  float clamp = INFINITY;
  float gate_clamp = INFINITY;
  float slope = 1.0f;  // of SiLU's sigmoid
  float offset = 0.0f;
  bool gated = false;  // needs an even n, and no beta
  Activation activation = Activation::kSilu;
  bool has_limits = false;  // either clamp, or an offset

  // Whether anything comes between the bias and the gating or the store.
  NVFP4_ANYWHERE bool has_late_terms() const {
    return (beta != 0) | has_limits | (activation == Activation::kSquaredRelu);
  }

  // Than row scales and a bias.
  NVFP4_ANYWHERE bool has_more_terms() const {
    return (token_scales.data != nullptr) | has_late_terms() | gated;
  }
};

// The epilogue of x[tokens, k, batches] x weight[n, k, batches]^T.
struct LinearParams : Epilogue {
  DenseMatrix x;  // 16-bit, with rows aligned to 16 bytes
  Fp4Matrix weight;
  int64_t tokens;
  int64_t n;
  int64_t k;
  int64_t batches;
  bool static_weight = false;  // no work in flight writes the weight, so it may be loaded early
};

// Groups travel as kernel parameters, so that a graph can capture them. More take more launches.
constexpr int kMaxGroups = 16;

// Tokens sorted by expert. The weight's batches are the experts, and x and out have no batches.
constexpr int kMaxExperts = 1024;

struct ExpertParams {
  LinearParams linear;
  const int32_t* offsets;  // each expert's end row, in device memory
};

// For FP4 tensor cores: the tokens are NVFP4 too, and `x` is not read.
struct PackedParams : LinearParams {
  Fp4Matrix packed_x;
  RowValues input_scales;  // a further factor, with a row stride of 0
};

// Each expert's scales of packed_x start a band of their own.
struct PackedExpertParams {
  PackedParams packed;
  const int32_t* offsets;
};

NVFP4_ANYWHERE inline int64_t first_band_of(int expert, int64_t first_token) {
  return first_token / 128 + expert;
}

// An MoE layer's pairs of a token and an id. nvfp4_gemv/core/routing.py defines their order.
struct Routing {
  const void* ids;  // [tokens, top_k]
  bool wide_ids;    // 64 bits, and not 32
  int top_k;
  int32_t* offsets;  // written: each expert's end row
  int32_t* places;   // written: each pair's row, or -1
};

// Experts that find their rows themselves. `linear.tokens` counts the pairs, and x has the tokens.
constexpr int kMaxRoutedPairs = 1024;

struct RoutedParams {
  LinearParams linear;
  Routing routing;
};

// A whole MoE layer. `first` has a row for each pair, and `second` for each token. What lies
// between them is in the kernel's workspace, so `first` has no output, and `second` no x.
struct MoeParams {
  LinearParams first;
  LinearParams second;
  Routing routing;  // only its ids
  DenseMatrix weights;

  void pass_through(void* hidden, int64_t row_stride) {
    first.out = {hidden, first.x.type, row_stride, 1, 0};
    second.x = {hidden, first.x.type, row_stride, 0};
  }
};

}  // namespace nvfp4
