// The operators that launch registered kernels (common/registry.h). Tensors are batch last.
#include "api/tensors.h"
#include "common/registry.h"
#include "sm90a/linear_wgmma.h"

namespace nvfp4::api {
namespace {

using Groups = std::vector<LinearParams>;

int64_t bind_kernel(std::string problem, std::string name, std::vector<int64_t> config) {
  if (problem == "gemv") return Registered<ProductParams>::bind(name, config);
  if (problem == "linear") return Registered<LinearParams>::bind(name, config);
  if (problem == "experts") return Registered<ExpertParams>::bind(name, config);
  require(problem == "groups", "expected gemv, linear, experts or groups");
  return Registered<Groups>::bind(name, config);
}

template <class Params>
void launch(int64_t kernel, const Params& params, const Tensor& beside,
            const MaybeTensor& workspace = {}) {
  const auto& bound = Registered<Params>::bound(kernel);
  if (workspace) require_same_device(beside, *workspace);
  const LaunchScope scope(beside);
  bound.launch(params, {bound.settings, workspace ? workspace->mutable_data_ptr() : nullptr,
                        workspace ? compact_bytes(*workspace) : 0, scope.stream()});
}

void launch_gemv(int64_t kernel, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
                 MaybeTensor alpha_tensor, double alpha) {
  launch(kernel, product_params(a, b, sfa, sfb, out, alpha_tensor, alpha), a);
}

// From `out` on, the arguments are the fields of Python's Epilogue. Experts have `offsets`.
void launch_linear(int64_t kernel, Tensor x, Tensor codes, Tensor scales, bool static_weight,
                   MaybeTensor offsets, MaybeTensor workspace, Tensor out, double alpha,
                   MaybeTensor row_scales, MaybeTensor token_scales, MaybeTensor bias, double beta,
                   bool gated) {
  LinearParams p = linear_params(x, codes, scales, out, gated, offsets.has_value());
  p.alpha = float(alpha);
  p.row_scales = api::row_scales(row_scales, p.n, p.batches, x);
  p.token_scales = api::row_scales(token_scales, p.tokens, p.batches, x);
  p.bias = row_values(bias, p.n, p.batches, x);
  p.beta = float(beta);
  p.static_weight = static_weight;
  require(!gated || p.is_by_row(), "a gated product has no beta or token scales");
  if (!offsets) return launch(kernel, p, x, workspace);

  require_same_device(x, *offsets);
  require(x.dim() == 2 && out.dim() == 2 && offsets->scalar_type() == ScalarType::Int &&
              offsets->is_contiguous() && offsets->numel() == p.batches,
          "expected one x, one out, and a compact int32 offset for each expert");
  launch(kernel, ExpertParams{p, static_cast<const int32_t*>(offsets->const_data_ptr())}, x,
         workspace);
}

void launch_groups(int64_t kernel, Tensors x, Tensors codes, Tensors scales, Tensors out,
                   Tensors alpha_tensors, std::vector<int64_t> alpha_slots,
                   std::vector<double> alphas, double beta, MaybeTensor workspace) {
  Groups groups;
  for (size_t i = 0; i < x.size(); ++i) {
    require_same_device(x[i], x[0]);
    LinearParams& p =
        groups.emplace_back(linear_params(x[i], codes.at(i), scales.at(i), out.at(i)));
    p.alpha = float(alphas.at(i));
    p.row_scales = row_scales(alpha_tensor_of(alpha_tensors, alpha_slots.at(i)), 1, 1, x[i]);
    p.beta = float(beta);
  }
  launch(kernel, groups, x.at(0), workspace);
}

#ifdef NVFP4_WITH_SM90A
int64_t cluster_capacity(int64_t device, int64_t size) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  return wgmma_cluster_capacity(size);
}
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("bind_kernel(str problem, str name, int[] config) -> int");
  m.def(
      "launch_gemv(int kernel, Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha) -> ()");
  m.def(
      "launch_linear(int kernel, Tensor x, Tensor codes, Tensor scales, bool static_weight, "
      "Tensor? offsets, Tensor(b!)? workspace, Tensor(a!) out, float alpha, Tensor? row_scales, "
      "Tensor? token_scales, Tensor? bias, float beta, bool gated) -> ()");
  m.def(
      "launch_groups(int kernel, Tensor[] x, Tensor[] codes, Tensor[] scales, Tensor(a!)[] out, "
      "Tensor[] alpha_tensors, int[] alpha_slots, float[] alphas, float beta, "
      "Tensor(b!)? workspace) -> ()");
  m.def("cluster_capacity(int device, int size) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  m.impl("launch_gemv", TORCH_BOX(&launch_gemv));
  m.impl("launch_linear", TORCH_BOX(&launch_linear));
  m.impl("launch_groups", TORCH_BOX(&launch_groups));
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("bind_kernel", TORCH_BOX(&bind_kernel));
#ifdef NVFP4_WITH_SM90A
  m.impl("cluster_capacity", TORCH_BOX(&cluster_capacity));
#endif
}

}  // namespace nvfp4::api
