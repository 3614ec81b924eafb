#include "api/tensors.h"

#include "common/math.h"

namespace nvfp4::api {
namespace {

bool is_compact_blocked(const Tensor& scales, int64_t bands, int64_t quads, int64_t batches) {
  if (scales.numel() != bands * quads * 512 * batches) return false;
  if (scales.dim() == 1) return scales.is_contiguous();
  const int64_t sizes[] = {32, 4, bands, 4, quads, batches};
  const int64_t strides[] = {16, 4, 512 * quads, 1, 512, 512 * quads * bands};
  for (int i = 0; i < 6; ++i) {
    if (scales.size(i) != sizes[i] || (sizes[i] > 1 && scales.stride(i) != strides[i]))
      return false;
  }
  return true;
}

}  // namespace

// A dimension of size 1 may have any stride. It gets a compact tensor's, which TMA accepts.
MatrixView matrix_view(const Tensor& tensor, Batches batches) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  const size_t rank = sizes.size();
  require(rank >= 1 && rank <= 3, "expected a tensor of rank 1, 2 or 3");
  const bool batches_lead = rank == 3 && batches == Batches::kFirst;
  const size_t row_axis = batches_lead, column_axis = row_axis + (rank > 1);
  const size_t batch_axis = batches_lead ? 0 : 2;
  MatrixView view{rank == 1 ? 1 : sizes[row_axis], sizes[column_axis],
                  rank == 3 ? sizes[batch_axis] : 1};
  view.column_stride = view.columns > 1 ? strides[column_axis] : 1;
  view.row_stride = view.rows > 1 ? strides[row_axis] : view.columns;
  view.batch_stride = view.batches > 1 ? strides[batch_axis] : view.rows * view.row_stride;
  return view;
}

FloatType float_type(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Half:
      return FloatType::kFloat16;
    case ScalarType::BFloat16:
      return FloatType::kBFloat16;
    case ScalarType::Float:
      return FloatType::kFloat32;
    default:
      throw std::invalid_argument("expected a float16, bfloat16 or float32 tensor");
  }
}

int64_t compact_bytes(const Tensor& tensor) {
  require(tensor.is_contiguous(), "expected a compact tensor");
  return tensor.numel() * tensor.element_size();
}

void require_same_device(const Tensor& tensor, const Tensor& other) {
  require(tensor.get_device_index() == other.get_device_index(), "expected a single device");
}

Fp4Matrix fp4_matrix(const Tensor& codes, const MatrixView& view, const Tensor& scales,
                     Batches batches) {
  require_same_device(codes, scales);
  require(codes.element_size() == 1 && scales.element_size() == 1 && view.column_stride == 1 &&
              view.columns % 8 == 0,
          "expected bytes, with K contiguous and a multiple of 16");
  Fp4Matrix matrix{static_cast<const uint8_t*>(codes.const_data_ptr()), view.row_stride,
                   view.batch_stride, static_cast<const uint8_t*>(scales.const_data_ptr())};

  const int64_t blocks = view.columns / 8;
  const int64_t rank = scales.dim();
  if (rank == 6 || (rank == 1 && (codes.dim() > 1 || scales.numel() != blocks))) {
    const int64_t bands = ceil_div(view.rows, 128), quads = ceil_div(blocks, 4);
    require(is_compact_blocked(scales, bands, quads, view.batches),
            "the blocked scales do not match the codes");
    matrix.scale_layout = ScaleLayout::kBlocked;
    matrix.scale_row_stride = quads * 512;
    matrix.scale_batch_stride = bands * quads * 512;
  } else {
    const MatrixView linear = matrix_view(scales, batches);
    require(linear.rows == view.rows && linear.columns == blocks &&
                linear.batches == view.batches && linear.column_stride == 1,
            "the linear scales do not match the codes");
    matrix.scale_layout = ScaleLayout::kLinear;
    matrix.scale_row_stride = linear.row_stride;
    matrix.scale_batch_stride = linear.batch_stride;
  }
  return matrix;
}

RowValues row_values(const std::optional<Tensor>& values, int64_t rows, int64_t batches,
                     const Tensor& beside) {
  if (!values) return {};
  require_same_device(*values, beside);
  RowValues result{values->const_data_ptr(), float_type(*values)};
  const auto sizes = values->sizes();
  const int64_t expected[] = {rows, 1, batches};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1) continue;
    require(axis < 3 && sizes[axis] == expected[axis], "expected one value, or one for each row");
    (axis == 0 ? result.row_stride : result.batch_stride) = values->stride(axis);
  }
  return result;
}

RowValues row_scales(const std::optional<Tensor>& scales, int64_t rows, int64_t batches,
                     const Tensor& beside) {
  const RowValues values = row_values(scales, rows, batches, beside);
  require(values.type == FloatType::kFloat32, "expected float32 scales");
  return values;
}

ProductParams product_params(const Tensor& a, const Tensor& b, const Tensor& sfa, const Tensor& sfb,
                             const Tensor& out, const std::optional<Tensor>& alpha_tensor,
                             double alpha) {
  require_same_device(a, b);
  require_same_device(a, out);
  const MatrixView left = matrix_view(a), right = matrix_view(b);
  MatrixView result = matrix_view(out);
  if (out.dim() == 1) result = {result.columns, 1, 1, result.column_stride, 1, 0};
  require(left.columns == right.columns && left.batches == right.batches &&
              result.rows == left.rows && out.numel() > 0 && result.columns <= right.rows &&
              result.batches == left.batches && out.element_size() == 2,
          "the shapes of a, b and out do not match");

  Factor factor{float(alpha)};
  if (alpha_tensor) {
    require_same_device(a, *alpha_tensor);
    require(float_type(*alpha_tensor) == FloatType::kFloat32 && alpha_tensor->numel() == 1,
            "alpha must hold one float32");
    factor.pointer = static_cast<const float*>(alpha_tensor->const_data_ptr());
  }
  return {fp4_matrix(a, left, sfa),
          fp4_matrix(b, right, sfb),
          {out.mutable_data_ptr(), float_type(out), result.row_stride, result.column_stride,
           result.batch_stride},
          left.rows,
          result.columns,
          2 * left.columns,
          left.batches,
          factor};
}

DenseMatrix dense_matrix(const Tensor& x, const MatrixView& view) {
  require(x.element_size() == 2 && view.column_stride == 1 &&
              aligned_to(16, x.const_data_ptr(), 2 * view.row_stride, 2 * view.batch_stride),
          "x must be 16-bit, with K contiguous and rows aligned to 16 bytes");
  return {x.const_data_ptr(), float_type(x), view.row_stride, view.batch_stride};
}

LinearParams weight_params(const Tensor& codes, const Tensor& scales, int64_t tokens,
                           Batches batches) {
  const MatrixView weight = matrix_view(codes, batches);
  require(tokens > 0 && weight.rows > 0 && weight.batches > 0, "expected no size of 0");
  return {{},
          {},
          fp4_matrix(codes, weight, scales, batches),
          tokens,
          weight.rows,
          2 * weight.columns,
          weight.batches};
}

// All but the tokens' memory. `tokens` is changed to what kernels see.
static LinearParams layer_params(MatrixView& tokens, int64_t k, const Tensor& codes,
                                 const Tensor& scales, const Tensor& out, bool gated,
                                 bool experts) {
  require_same_device(codes, out);
  LinearParams params = weight_params(codes, scales, tokens.rows);
  MatrixView result = matrix_view(out);
  // Experts share one x and one out.
  if (experts) {
    require(tokens.batches == 1 && result.batches == 1, "experts have one x and one out");
    tokens.batches = result.batches = params.batches;
    tokens.batch_stride = result.batch_stride = 0;
  }
  require(k == params.k && tokens.batches == params.batches && result.rows == tokens.rows &&
              result.columns << gated == params.n && result.batches == params.batches &&
              out.element_size() == 2,
          "the shapes of x, the weight and out do not match");
  params.out = {out.mutable_data_ptr(), float_type(out), result.row_stride, result.column_stride,
                result.batch_stride};
  params.gated = gated;
  return params;
}

LinearParams linear_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                           const Tensor& out, bool gated, bool experts, int top_k) {
  require_same_device(x, codes);
  MatrixView tokens = matrix_view(x);
  tokens.rows *= top_k;
  LinearParams params = layer_params(tokens, tokens.columns, codes, scales, out, gated, experts);
  params.x = dense_matrix(x, tokens);
  return params;
}

PackedParams packed_params(const Tensor& x_codes, const Tensor& x_scales, const Tensor& codes,
                           const Tensor& scales, const Tensor& out, bool gated, bool experts) {
  require_same_device(x_codes, codes);
  MatrixView tokens = matrix_view(x_codes);
  PackedParams params{layer_params(tokens, 2 * tokens.columns, codes, scales, out, gated, experts)};
  if (experts) {
    tokens.rows += 128 * tokens.batches;  // a further band of scales for each
    tokens.batches = 1;
  }
  params.packed_x = fp4_matrix(x_codes, tokens, x_scales);
  if (experts) params.packed_x.scale_batch_stride = 0;
  return params;
}

int32_t* int32s(const Tensor& tensor, int64_t count, const Tensor& beside) {
  require_same_device(tensor, beside);
  require(tensor.scalar_type() == ScalarType::Int && compact_bytes(tensor) == 4 * count,
          "expected a compact int32 offset for each expert, or place for each id");
  return static_cast<int32_t*>(tensor.data_ptr());
}

Routing routing_ids(const Tensor& ids, const Tensor& x) {
  require_same_device(ids, x);
  const bool wide = ids.scalar_type() == ScalarType::Long;
  require((wide || ids.scalar_type() == ScalarType::Int) && ids.is_contiguous() && ids.dim() == 2 &&
              ids.size(0) == x.size(0) && ids.numel() <= 1 << 30,
          "expected compact int32 or int64 ids, with a row for each token");
  return {ids.const_data_ptr(), wide, int(ids.size(1))};
}

Routing routing(const Tensor& ids, const Tensor& offsets, const Tensor& places, const Tensor& x) {
  Routing result = routing_ids(ids, x);
  result.offsets = int32s(offsets, offsets.numel(), x);
  result.places = int32s(places, ids.numel(), x);
  return result;
}

}  // namespace nvfp4::api
