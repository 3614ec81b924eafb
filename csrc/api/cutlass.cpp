// The operators for the SM100 kernels. On CPU tensors they run the host walk, which is for tests.
#include "api/launches.h"
#include "sm100/stock/cutlass_gemm.h"

namespace nvfp4::api {

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "cutlass_gemm(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha, float beta, int sm_count) -> ()");
  m.def(
      "cutlass_grouped_gemm(Tensor[] a, Tensor[] b, Tensor[] sfa, Tensor[] sfb, Tensor(a!)[] out, "
      "Tensor[] alpha_tensors, int[] alpha_slots, float[] alphas, int sm_count, int device_sms) -> "
      "()");
}

#ifdef NVFP4_WITH_SM100
namespace {

template <int kSmCount>
CutlassGemm variant_for(FloatType output) {
  return output == FloatType::kFloat16 ? cutlass_gemm<kSmCount, FloatType::kFloat16>()
                                       : cutlass_gemm<kSmCount, FloatType::kBFloat16>();
}

void gemm(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
          std::optional<Tensor> alpha_tensor, double alpha, double beta, int64_t sm_count) {
  require(sm_count == 1 || sm_count == 2, "sm_count must be 1 or 2");
  ProductParams params = product_params(a, b, sfa, sfb, out, alpha_tensor, alpha);
  params.beta = float(beta);
  const CutlassGemm variant =
      sm_count == 1 ? variant_for<1>(params.out.type) : variant_for<2>(params.out.type);
  const int64_t workspace_bytes = variant.workspace_bytes(params);
  if (!a.is_cuda()) return variant.walk_on_host(params);
  LaunchScope scope(a);
  variant.launch(params, scope.workspace(workspace_bytes), scope.stream());
}

template <int kSmCount>
CutlassGroupedGemm grouped_variant_for(FloatType output) {
  return output == FloatType::kFloat16 ? cutlass_grouped_gemm<kSmCount, FloatType::kFloat16>()
                                       : cutlass_grouped_gemm<kSmCount, FloatType::kBFloat16>();
}

void grouped_gemm(Tensors a, Tensors b, Tensors sfa, Tensors sfb, Tensors out,
                  Tensors alpha_tensors, std::vector<int64_t> alpha_slots,
                  std::vector<double> alphas, int64_t sm_count, int64_t device_sms) {
  require((sm_count == 1 || sm_count == 2) && device_sms >= 2, "sm_count must be 1 or 2");
  const FloatType output = float_type(out.at(0));
  CutlassGroupedGemm::Groups groups;
  for (size_t i = 0; i < out.size(); ++i) {
    require_same_device(out[i], out[0]);
    require(float_type(out[i]) == output, "the groups of a launch have one output dtype");
    groups.push_back(product_params(a.at(i), b.at(i), sfa.at(i), sfb.at(i), out[i],
                                    alpha_tensor_of(alpha_tensors, alpha_slots.at(i)),
                                    alphas.at(i)));
  }
  const CutlassGroupedGemm variant =
      sm_count == 1 ? grouped_variant_for<1>(output) : grouped_variant_for<2>(output);
  const int64_t workspace_bytes = variant.workspace_bytes(groups, device_sms);
  if (!out[0].is_cuda()) {
    const Tensor workspace = torch::stable::new_empty(out[0], {workspace_bytes}, ScalarType::Byte);
    return variant.walk_on_host(groups, device_sms, workspace.mutable_data_ptr());
  }
  LaunchScope scope(out[0]);
  variant.launch(groups, device_sms, scope.workspace(workspace_bytes), scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  implement<gemm>(m, "cutlass_gemm");
  implement<grouped_gemm>(m, "cutlass_grouped_gemm");
}
STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CPU, m) {
  implement<gemm>(m, "cutlass_gemm");
  implement<grouped_gemm>(m, "cutlass_grouped_gemm");
}
#endif

}  // namespace nvfp4::api
