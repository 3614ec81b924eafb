// The operator for the SM100 kernels. On CPU tensors it runs the host walk, which is for tests.
#include "api/tensors.h"
#include "sm100/cutlass_gemm.h"

namespace nvfp4::api {

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "cutlass_gemm(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha, float beta, int sm_count) -> ()");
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
  const Tensor workspace = torch::stable::new_empty(out, {workspace_bytes}, ScalarType::Byte);
  if (!a.is_cuda()) return variant.walk_on_host(params);
  const LaunchScope scope(a);
  variant.launch(params, workspace.mutable_data_ptr(), scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) { m.impl("cutlass_gemm", TORCH_BOX(&gemm)); }
STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CPU, m) { m.impl("cutlass_gemm", TORCH_BOX(&gemm)); }
#endif

}  // namespace nvfp4::api
