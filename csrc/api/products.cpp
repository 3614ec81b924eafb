// The operators that launch registered kernels (common/host/registry.h). Tensors are batch last,
// but for `launch_moe`'s weights.
#include "api/epilogue.h"
#include "api/launches.h"
#include "common/host/registry.h"
#include "common/math.h"
#include "sm90a/gradient/transposed.h"
#include "sm90a/wide/variants.h"

namespace nvfp4::api {
namespace {

using Groups = std::vector<LinearParams>;
using PackedGroups = std::vector<PackedParams>;

int64_t bind_kernel(std::string problem, std::string name, std::vector<int64_t> config) {
  static const std::map<std::string, decltype(&Registered<Groups>::bind)> binders = {
      {"gemv", Registered<ProductParams>::bind},
      {"linear", Registered<LinearParams>::bind},
      {"transposed", Registered<TransposedParams>::bind},
      {"fp8_weight", Registered<Fp8LinearParams>::bind},
      {"experts", Registered<ExpertParams>::bind},
      {"groups", Registered<Groups>::bind},
      {"routed", Registered<RoutedParams>::bind},
      {"moe", Registered<MoeParams>::bind},
      {"packed", Registered<PackedParams>::bind},
      {"packed_experts", Registered<PackedExpertParams>::bind},
      {"packed_groups", Registered<PackedGroups>::bind}};
  require(binders.count(problem), "there is no such kind of problem");
  return binders.at(problem)(name, config);
}

// Without a `workspace`, the kernel gets a new one of the size that it asks for.
template <class Params>
void launch(int64_t kernel, const Params& params, const Tensor& beside,
            MaybeTensor workspace = {}) {
  const auto& bound = Registered<Params>::bound(kernel);
  LaunchScope scope(beside);
  const auto provide = [&](int64_t bytes) {
    if (!workspace) return scope.workspace(bytes);
    require_same_device(beside, *workspace);
    if (compact_bytes(*workspace) < bytes || !aligned_to(128, workspace->const_data_ptr()))
      throw std::invalid_argument("expected an aligned workspace of " + std::to_string(bytes) +
                                  " bytes");
    return static_cast<uint8_t*>(workspace->mutable_data_ptr());
  };
  bound.launch(params, {bound.settings, provide, scope.stream()});
}

void launch_gemv(int64_t kernel, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
                 MaybeTensor alpha_tensor, double alpha) {
  launch(kernel, product_params(a, b, sfa, sfb, out, alpha_tensor, alpha), a);
}

// Experts have `offsets`.
void launch_linear(int64_t kernel, Tensor x, Tensor codes, Tensor scales, bool static_weight,
                   MaybeTensor offsets, MaybeTensor workspace, EpilogueArguments e) {
  LinearParams p = e.added_to(linear_params(x, codes, scales, e.out, e.gated, offsets.has_value()));
  p.static_weight = static_weight;
  if (!offsets) return launch(kernel, p, x, workspace);
  launch(kernel, ExpertParams{p, int32s(*offsets, p.batches, x)}, x, workspace);
}

void launch_transposed(int64_t kernel, Tensor x, Tensor codes, Tensor scales,
                       MaybeTensor global_scale, Tensor out) {
  TransposedParams p{transposed_params(x, codes, scales, global_scale, out)};
  require(p.k % 8 == 0, "a transposed weight needs a multiple of 8 rows");
  launch(kernel, p, x);
}

void launch_fp8_weight(int64_t kernel, Tensor x, Tensor codes, Tensor scales, int64_t block_rows,
                       int64_t block_columns, MaybeTensor bias, Tensor out) {
  launch(kernel, fp8_linear_params(x, codes, scales, block_rows, block_columns, bias, out), x);
}

void launch_packed(int64_t kernel, Tensor x_codes, Tensor x_scales, Tensor codes, Tensor scales,
                   MaybeTensor offsets, EpilogueArguments e) {
  PackedParams p = e.added_to(
      packed_params(x_codes, x_scales, codes, scales, e.out, e.gated, offsets.has_value()));
  if (p.token_scales.row_stride == 0) std::swap(p.token_scales, p.input_scales);
  if (!offsets) return launch(kernel, p, codes);
  launch(kernel, PackedExpertParams{p, int32s(*offsets, p.batches, codes)}, codes);
}

void launch_routed(int64_t kernel, Tensor x, Tensor codes, Tensor scales, Tensor ids,
                   Tensor offsets, Tensor places, EpilogueArguments e) {
  const Routing pairs = routing(ids, offsets, places, x);
  const LinearParams p =
      e.added_to(linear_params(x, codes, scales, e.out, e.gated, true, pairs.top_k));
  require(offsets.numel() == p.batches, "expected an offset for each expert");
  launch(kernel, RoutedParams{p, pairs}, x);
}

// The epilogue is the first product's, with the layer's `out`. The second's comes before its
// experts are added up, so it has few terms. The weights have their experts first, as they are
// stored, since four views would add 5% to the host's time.
void launch_moe(int64_t kernel, Tensor x, Tensor ids, Tensor weights, Tensor up_codes,
                Tensor up_scales, Tensor down_codes, Tensor down_scales,
                MaybeTensor down_row_scales, MaybeTensor down_bias, EpilogueArguments e) {
  for (const Tensor* other : {&weights, &up_codes, &down_codes, &e.out})
    require_same_device(x, *other);
  const MatrixView tokens = matrix_view(x);
  MoeParams p{e.added_to(weight_params(up_codes, up_scales, ids.numel(), Batches::kFirst)),
              weight_params(down_codes, down_scales, tokens.rows, Batches::kFirst),
              routing_ids(ids, x)};
  LinearParams &first = p.first, &second = p.second;
  first.x = dense_matrix(x, tokens);
  first.x.batch_stride = 0;
  first.gated = e.gated;
  second.out = {e.out.mutable_data_ptr(), first.x.type, second.n, 1};
  second.row_scales = row_scales(down_row_scales, second.n, second.batches, x);
  second.bias = row_values(down_bias, second.n, second.batches, x);
  p.weights = {weights.const_data_ptr(), float_type(weights), p.routing.top_k};
  require(x.dim() == 2 && first.k == tokens.columns && second.k << e.gated == first.n &&
              first.batches == second.batches && float_type(e.out) == first.x.type &&
              compact_bytes(e.out) == 2 * second.tokens * second.n &&
              aligned_to(16, second.out.data) &&
              compact_bytes(weights) == ids.numel() * int64_t(weights.element_size()),
          "the shapes of x, the two weights, the ids' factors and out do not match");
  launch(kernel, p, x);
}

// `params_of(i)` gives group i's, which then gets its one factor.
template <class ParamsOf>
void launch_each(int64_t kernel, const Tensors& out, const Tensors& alpha_tensors,
                 const std::vector<int64_t>& alpha_slots, const std::vector<double>& alphas,
                 ParamsOf params_of) {
  std::vector<decltype(params_of(0))> groups;
  for (size_t i = 0; i < out.size(); ++i) {
    require_same_device(out[i], out[0]);
    LinearParams& p = groups.emplace_back(params_of(i));
    p.alpha = float(alphas.at(i));
    p.row_scales = row_scales(alpha_tensor_of(alpha_tensors, alpha_slots.at(i)), 1, 1, out[i]);
  }
  launch(kernel, groups, out.at(0));
}

void launch_groups(int64_t kernel, Tensors x, Tensors codes, Tensors scales, Tensors out,
                   Tensors alpha_tensors, std::vector<int64_t> alpha_slots,
                   std::vector<double> alphas) {
  launch_each(kernel, out, alpha_tensors, alpha_slots, alphas,
              [&](size_t i) { return linear_params(x.at(i), codes.at(i), scales.at(i), out[i]); });
}

void launch_packed_groups(int64_t kernel, Tensors x_codes, Tensors x_scales, Tensors codes,
                          Tensors scales, Tensors out, Tensors alpha_tensors,
                          std::vector<int64_t> alpha_slots, std::vector<double> alphas) {
  launch_each(kernel, out, alpha_tensors, alpha_slots, alphas, [&](size_t i) {
    return packed_params(x_codes.at(i), x_scales.at(i), codes.at(i), scales.at(i), out[i]);
  });
}

#ifdef NVFP4_WITH_SM90A
int64_t cluster_capacity(int64_t device, int64_t size) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  return sm90a::cluster_capacity(size);
}
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("bind_kernel(str problem, str name, int[] config) -> int");
  m.def(
      "launch_gemv(int kernel, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha) -> ()");
  m.def(
      "launch_transposed(int kernel, Tensor x, Tensor codes, Tensor scales, Tensor? global_scale, "
      "Tensor(a!) out) -> ()");
  m.def(
      "launch_fp8_weight(int kernel, Tensor x, Tensor codes, Tensor scales, int block_rows, "
      "int block_columns, Tensor? bias, Tensor(a!) out) -> ()");
#define NVFP4_GROUPS                                                                               \
  "Tensor[] codes, Tensor[] scales, Tensor(a!)[] out, Tensor[] alpha_tensors, int[] alpha_slots, " \
  "float[] alphas) -> ()"
  const auto define_with_epilogue = [&](std::string start) {
    m.def((start + EpilogueArguments::kSchema + ") -> ()").c_str());
  };
  define_with_epilogue(
      "launch_linear(int kernel, Tensor x, Tensor codes, Tensor scales, bool static_weight, "
      "Tensor? offsets, Tensor(b!)? workspace, ");
  define_with_epilogue(
      "launch_packed(int kernel, Tensor x_codes, Tensor x_scales, Tensor codes, Tensor scales, "
      "Tensor? offsets, ");
  define_with_epilogue(
      "launch_routed(int kernel, Tensor x, Tensor codes, Tensor scales, Tensor ids, "
      "Tensor(b!) offsets, Tensor(c!) places, ");
  define_with_epilogue(
      "launch_moe(int kernel, Tensor x, Tensor ids, Tensor weights, Tensor up_codes, "
      "Tensor up_scales, Tensor down_codes, Tensor down_scales, "
      "Tensor? down_row_scales, Tensor? down_bias, ");
  m.def("launch_groups(int kernel, Tensor[] x, " NVFP4_GROUPS);
  m.def("launch_packed_groups(int kernel, Tensor[] x_codes, Tensor[] x_scales, " NVFP4_GROUPS);
  m.def("cluster_capacity(int device, int size) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  implement<launch_gemv>(m, "launch_gemv");
  implement<launch_linear>(m, "launch_linear");
  implement<launch_transposed>(m, "launch_transposed");
  implement<launch_fp8_weight>(m, "launch_fp8_weight");
  implement<launch_packed>(m, "launch_packed");
  implement<launch_routed>(m, "launch_routed");
  implement<launch_moe>(m, "launch_moe");
  implement<launch_groups>(m, "launch_groups");
  implement<launch_packed_groups>(m, "launch_packed_groups");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("bind_kernel", TORCH_BOX(&bind_kernel));
#ifdef NVFP4_WITH_SM90A
  m.impl("cluster_capacity", TORCH_BOX(&cluster_capacity));
#endif
}

}  // namespace nvfp4::api
