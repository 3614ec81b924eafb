// Operators for 16-bit activations times NVFP4 weights. Tensors are batch last, as in gemv.
#include "api/tensors.h"
#include "sm80/linear_portable.h"
#include "sm90/linear_ring.h"
#include "sm90a/linear_wgmma.h"

namespace nvfp4::api {
namespace {

// The operators differ only in the kernel, and in the arguments that configure it.
template <auto kLaunch, class... Settings>
void linear(Tensor x, Tensor codes, Tensor scales, Tensor out, MaybeTensor row_scales,
            MaybeTensor token_scales, MaybeTensor bias, double alpha, double beta,
            bool static_weight, bool gated, Settings... settings) {
  const LaunchScope scope(x);
  LinearParams params = linear_params(x, codes, scales, out, row_scales, token_scales, bias, gated);
  require(!gated || (beta == 0 && !token_scales), "a gated product has no beta or token scales");
  params.alpha = float(alpha);
  params.beta = float(beta);
  params.static_weight = static_weight;
  kLaunch(x, params, scope.stream(), settings...);
}

template <class Config, auto kKernel, class... Integers>
void launch(const Tensor&, const LinearParams& params, cudaStream_t stream, Integers... config) {
  kKernel(params, Config{int(config)...}, stream);
}

template <class Config, auto kKernel, class... Integers>
constexpr auto kLinear = &linear<launch<Config, kKernel, Integers...>, Integers...>;

#ifdef NVFP4_WITH_SM90A
void launch_spread(const Tensor& x, const LinearParams& params, cudaStream_t stream,
                   int64_t tile_tokens, Tensor workspace) {
  require_same_device(x, workspace);
  linear_wgmma_spread(
      params, {int(tile_tokens), workspace.mutable_data_ptr(), compact_bytes(workspace)}, stream);
}

int64_t cluster_capacity(int64_t device, int64_t size) {
  const torch::stable::accelerator::DeviceGuard guard(device);
  return wgmma_cluster_capacity(size);
}
#endif

}  // namespace

#define NVFP4_LINEAR_ARGUMENTS                                                   \
  "(Tensor x, Tensor codes, Tensor scales, Tensor(a!) out, Tensor? row_scales, " \
  "Tensor? token_scales, Tensor? bias, float alpha, float beta, bool static_weight, bool gated, "

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("linear_portable" NVFP4_LINEAR_ARGUMENTS "int tile_tokens) -> ()");
  m.def("linear_ring" NVFP4_LINEAR_ARGUMENTS
        "int warps, int stages, int splits, int workers, "
        "int token_slots, int share_tokens) -> ()");
  m.def("linear_wgmma" NVFP4_LINEAR_ARGUMENTS "int tile_tokens, int splits) -> ()");
  m.def("linear_wgmma_spread" NVFP4_LINEAR_ARGUMENTS
        "int tile_tokens, Tensor(b!) workspace) -> ()");
  m.def("cluster_capacity(int device, int size) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  constexpr auto kPortable = kLinear<int, linear_portable, int64_t>;
  m.impl("linear_portable", TORCH_BOX(kPortable));
#ifdef NVFP4_WITH_SM90
  constexpr auto kRing =
      kLinear<LinearRingConfig, linear_ring, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>;
  m.impl("linear_ring", TORCH_BOX(kRing));
#endif
#ifdef NVFP4_WITH_SM90A
  constexpr auto kWgmma = kLinear<WgmmaConfig, linear_wgmma, int64_t, int64_t>;
  constexpr auto kSpread = &linear<launch_spread, int64_t, Tensor>;
  m.impl("linear_wgmma", TORCH_BOX(kWgmma));
  m.impl("linear_wgmma_spread", TORCH_BOX(kSpread));
#endif
}

#ifdef NVFP4_WITH_SM90A
STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) {
  m.impl("cluster_capacity", TORCH_BOX(&cluster_capacity));
}
#endif

}  // namespace nvfp4::api
