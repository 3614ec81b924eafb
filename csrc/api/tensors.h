// Tensors to params, through libtorch's stable ABI.
//
// The Python layer checks operands and words the errors. The checks here only keep a direct call
// of an operator from reaching outside its tensors.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "common/require.h"
#include "params.h"

namespace nvfp4::api {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

// A tensor of rank 1, 2 or 3 read as [rows, columns, batches]. A vector is one row.
struct MatrixView {
  int64_t rows, columns, batches;
  int64_t row_stride, column_stride, batch_stride;
};

// Where a tensor of rank 3 has its batches.
enum class Batches { kLast, kFirst };

MatrixView matrix_view(const Tensor& tensor, Batches batches = Batches::kLast);
FloatType float_type(const Tensor& tensor);
int64_t compact_bytes(const Tensor& tensor);
void require_same_device(const Tensor& tensor, const Tensor& other);

// `codes` and `scales` in gemv's forms, with the scales linear or blocked.
Fp4Matrix fp4_matrix(const Tensor& codes, const MatrixView& view, const Tensor& scales,
                     Batches batches = Batches::kLast);

// One float, or one for each row: [rows], [rows, 1] or [rows, 1, batches], where any size may be 1.
RowValues row_values(const std::optional<Tensor>& values, int64_t rows, int64_t batches,
                     const Tensor& beside);

// The same, for float32 alone.
RowValues row_scales(const std::optional<Tensor>& scales, int64_t rows, int64_t batches,
                     const Tensor& beside);

// The problem's N is the output's, so that a GEMV can be handed a padded `b`.
ProductParams product_params(const Tensor& a, const Tensor& b, const Tensor& sfa, const Tensor& sfb,
                             const Tensor& out, const std::optional<Tensor>& alpha_tensor,
                             double alpha);

// 16-bit, with K contiguous and rows aligned to 16 bytes.
DenseMatrix dense_matrix(const Tensor& x, const MatrixView& view);

// With neither x nor out.
LinearParams weight_params(const Tensor& codes, const Tensor& scales, int64_t tokens,
                           Batches batches = Batches::kLast);

// Of the epilogue, these set only what decides the output's shape. Each row of x gives `top_k`.
LinearParams linear_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                           const Tensor& out, bool gated = false, bool experts = false,
                           int top_k = 1);
PackedParams packed_params(const Tensor& x_codes, const Tensor& x_scales, const Tensor& codes,
                           const Tensor& scales, const Tensor& out, bool gated = false,
                           bool experts = false);

// Compact, with that many elements.
int32_t* int32s(const Tensor& tensor, int64_t count, const Tensor& beside);

Routing routing_ids(const Tensor& ids, const Tensor& x);
Routing routing(const Tensor& ids, const Tensor& offsets, const Tensor& places, const Tensor& x);

// Groups' factors: `alpha_slots[i]` is the index of group i's tensor, or -1 for its number alone.
inline MaybeTensor alpha_tensor_of(const Tensors& tensors, int64_t slot) {
  return slot < 0 ? MaybeTensor() : tensors.at(slot);
}

}  // namespace nvfp4::api
