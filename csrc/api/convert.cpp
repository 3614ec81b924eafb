// Operators for quantising, dequantising and changing the scales' layout.
#include "sm80/convert/convert.h"

#include "api/launches.h"
#include "common/math.h"

namespace nvfp4::api {
namespace {

bool holds_bytes(const Tensor& tensor, int64_t count) {
  return tensor.is_contiguous() && tensor.element_size() == 1 && tensor.numel() == count;
}

uint8_t* bytes_of(const Tensor& tensor) { return static_cast<uint8_t*>(tensor.data_ptr()); }

void quantize_rows(Tensor x, Tensor global_scales, Tensor codes, Tensor scales, bool search) {
  require_same_device(x, codes);
  require_same_device(x, scales);
  require(x.dim() == 2 && x.is_contiguous() && holds_bytes(codes, x.numel() / 2) &&
              holds_bytes(scales, x.numel() / kBlockSize),
          "expected a compact matrix, and compact codes and scales of its size");
  const LaunchScope scope(x);
  quantize(x.const_data_ptr(), float_type(x), x.size(0), x.size(1),
           row_scales(global_scales, x.size(0), 1, x), bytes_of(codes), bytes_of(scales),
           scope.stream(), search);
}

JointScale joint_scale(const MaybeTensor& first, const MaybeTensor& second,
                       const MaybeTensor& product, const Tensor& beside) {
  if (!product) return {};
  const auto one_float = [&](const MaybeTensor& scale) {
    require(scale && scale->numel() == 1, "expected two scales, and room for their product");
    return static_cast<const float*>(row_scales(scale, 1, 1, beside).data);
  };
  return {one_float(first), one_float(second), const_cast<float*>(one_float(product))};
}

void dequantize_rows(Tensor codes, Tensor scales, MaybeTensor global_scales, Tensor out,
                     MaybeTensor first, MaybeTensor second, MaybeTensor product) {
  const LaunchScope scope(codes);
  dequantize(dequantize_params(codes, scales, global_scales, out),
             joint_scale(first, second, product, codes), scope.stream());
}

void dequantize_many(Tensors codes, Tensors scales, Tensors out, bool shuffled, MaybeTensor first,
                     MaybeTensor second, MaybeTensor product) {
  std::vector<DequantizeParams> groups;
  for (size_t i = 0; i < codes.size(); ++i) {
    require_same_device(codes[i], codes[0]);
    groups.push_back(dequantize_params(codes[i], scales.at(i), {}, out.at(i)));
  }
  const LaunchScope scope(codes.at(0));
  dequantize_groups(groups, joint_scale(first, second, product, codes[0]), scope.stream(),
                    shuffled);
}

LinearScales linear_scales(const Tensor& linear, const Tensor& blocked) {
  require_same_device(linear, blocked);
  const MatrixView view = matrix_view(linear);
  require(
      linear.element_size() == 1 && holds_bytes(blocked, view.batches * ceil_div(view.rows, 128) *
                                                             ceil_div(view.columns, 4) * 512),
      "the blocked scales do not match the linear ones");
  return {bytes_of(linear), view.rows,          view.columns,     view.batches,
          view.row_stride,  view.column_stride, view.batch_stride};
}

void block_scales(Tensor linear, Tensor blocked) {
  const LaunchScope scope(linear);
  to_blocked(linear_scales(linear, blocked), bytes_of(blocked), scope.stream());
}

void unblock_scales(Tensor blocked, Tensor linear) {
  const LaunchScope scope(linear);
  from_blocked(bytes_of(blocked), linear_scales(linear, blocked), scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "quantize_rows(Tensor x, Tensor global_scales, Tensor(a!) codes, Tensor(b!) scales, "
      "bool search=False) -> ()");
#define NVFP4_JOINT "Tensor? first=None, Tensor? second=None, Tensor(b!)? product=None) -> ()"
  m.def(
      "dequantize_rows(Tensor codes, Tensor scales, Tensor? global_scales, Tensor(a!) "
      "out, " NVFP4_JOINT);
  m.def(
      "dequantize_groups(Tensor[] codes, Tensor[] scales, Tensor(a!)[] out, bool "
      "shuffled, " NVFP4_JOINT);
  m.def("block_scales(Tensor linear, Tensor(a!) blocked) -> ()");
  m.def("unblock_scales(Tensor blocked, Tensor(a!) linear) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  implement<quantize_rows>(m, "quantize_rows");
  implement<dequantize_rows>(m, "dequantize_rows");
  implement<dequantize_many>(m, "dequantize_groups");
  implement<block_scales>(m, "block_scales");
  implement<unblock_scales>(m, "unblock_scales");
}

}  // namespace nvfp4::api
