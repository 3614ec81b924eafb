// Operators for what is done to tokens before and after a product.
#include "api/launches.h"
#include "common/math.h"
#include "sm80/moe/routing.h"

namespace nvfp4::api {
namespace {

Tokens tokens_of(const Tensor& x) {
  require(x.dim() == 2, "expected a matrix of tokens");
  const MatrixView view = matrix_view(x);
  return {dense_matrix(x, view), view.rows, view.columns};
}

template <class T = void>
T* room_of(const Tensor& out, int64_t bytes, const Tensor& beside) {
  require_same_device(out, beside);
  require(compact_bytes(out) == bytes && aligned_to(16, out.const_data_ptr()),
          "an output has the wrong size, or is not aligned to 16 bytes");
  return static_cast<T*>(out.mutable_data_ptr());
}

// With `fit`, `scales` is written, with one for each token.
ScaledTokens scaled_tokens(const Tensor& x, const Tensor& scales, bool fit,
                           const MaybeTensor& offsets) {
  const int experts = offsets ? offsets->numel() : 1;
  return {tokens_of(x), fit ? RowValues{} : row_scales(scales, 1, experts, x),
          fit ? room_of<float>(scales, 4 * x.size(0), x) : nullptr,
          offsets ? int32s(*offsets, experts, x) : nullptr, experts};
}

Tensor fit(Tensor x, double top) {
  require(x.is_contiguous(), "expected a compact tensor");
  const Tensor scale = torch::stable::new_empty(x, {}, ScalarType::Float);
  LaunchScope scope(x);
  void* workspace =
      fit_needs_workspace(x.numel()) ? scope.workspace(4 * kFitWorkspaceFloats) : nullptr;
  fit_global_scale(x.const_data_ptr(), float_type(x), x.numel(), float(top),
                   static_cast<float*>(scale.mutable_data_ptr()), static_cast<float*>(workspace),
                   scope.stream());
  return scale;
}

void round(Tensor x, Tensor scales, bool fit, MaybeTensor offsets, Tensor values,
           MaybeTensor factors, MaybeTensor products) {
  ScaleProducts wanted{};
  if (products) {
    const int64_t count = products->numel();
    wanted = {row_scales(factors, count, 1, x), room_of<float>(*products, 4 * count, x), count};
  }
  const LaunchScope scope(x);
  round_tokens(scaled_tokens(x, scales, fit, offsets), room_of(values, 2 * x.numel(), x), wanted,
               scope.stream());
}

void pack(Tensor x, Tensor scales, bool fit, MaybeTensor offsets, Tensor codes, Tensor blocked) {
  const ScaledTokens tokens = scaled_tokens(x, scales, fit, offsets);
  const int64_t bands = ceil_div(tokens.count, 128) + (offsets ? tokens.experts : 0);
  const LaunchScope scope(x);
  pack_tokens(tokens, room_of<uint8_t>(codes, x.numel() / 2, x),
              room_of<uint8_t>(blocked, bands * ceil_div(tokens.k, 64) * 512, x), scope.stream());
}

void sort(Tensor x, Tensor ids, Tensor offsets, Tensor places, Tensor rows, MaybeTensor scales,
          MaybeTensor sorted_scales) {
  const Tokens tokens = tokens_of(x);
  SortedScales along{};
  if (scales) {
    along = {room_of<float>(*scales, 4 * tokens.count, x),
             room_of<float>(sorted_scales.value(), 4 * ids.numel(), x)};
  }
  const LaunchScope scope(x);
  sort_tokens(tokens, routing(ids, offsets, places, x), offsets.numel(),
              room_of(rows, 2 * ids.numel() * tokens.k, x), along, scope.stream());
}

void add_up(Tensor rows, Tensor places, Tensor weights, Tensor out) {
  const Tokens terms = tokens_of(rows);
  require_same_device(rows, weights);
  require(weights.dim() == 2 && weights.is_contiguous(), "expected compact weights [T, top_k]");
  const int64_t tokens = weights.size(0), top_k = weights.size(1);
  const LaunchScope scope(rows);
  weighted_sums(terms, int32s(places, weights.numel(), rows),
                {weights.const_data_ptr(), float_type(weights), top_k}, tokens, top_k,
                room_of(out, 2 * tokens * terms.k, rows), scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("fit_global_scale(Tensor x, float top) -> Tensor");
  m.def(
      "round_tokens(Tensor x, Tensor(c!) scales, bool fit, Tensor? offsets, Tensor(a!) values, "
      "Tensor? row_scales, Tensor(b!)? products) -> ()");
  m.def(
      "pack_tokens(Tensor x, Tensor(c!) scales, bool fit, Tensor? offsets, Tensor(a!) codes, "
      "Tensor(b!) blocked) -> ()");
  m.def(
      "sort_tokens(Tensor x, Tensor ids, Tensor(a!) offsets, Tensor(b!) places, "
      "Tensor(c!) rows, Tensor? scales, Tensor(d!)? sorted_scales) -> ()");
  m.def("weighted_sums(Tensor rows, Tensor places, Tensor weights, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  implement<fit>(m, "fit_global_scale");
  implement<round>(m, "round_tokens");
  implement<pack>(m, "pack_tokens");
  implement<sort>(m, "sort_tokens");
  implement<add_up>(m, "weighted_sums");
}

}  // namespace nvfp4::api
