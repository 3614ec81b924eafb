// Operators for the streaming GEMV kernels.
#include "api/tensors.h"
#include "sm80/gemv_portable.h"
#include "sm90/gemv_ring.h"

namespace nvfp4::api {
namespace {

void portable(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
              std::optional<Tensor> alpha_tensor, double alpha, int64_t threads,
              int64_t lanes_per_row, int64_t rows_per_lane, int64_t tiles_per_cta,
              bool stage_vector) {
  const LaunchScope scope(a);
  gemv_portable(
      product_params(a, b, sfa, sfb, out, alpha_tensor, alpha),
      {int(threads), int(lanes_per_row), int(rows_per_lane), int(tiles_per_cta), stage_vector},
      scope.stream());
}

#ifdef NVFP4_WITH_SM90
void ring(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor out,
          std::optional<Tensor> alpha_tensor, double alpha, int64_t warps, int64_t stages,
          int64_t splits, int64_t workers) {
  const LaunchScope scope(a);
  gemv_ring(product_params(a, b, sfa, sfb, out, alpha_tensor, alpha),
            {int(warps), int(stages), int(splits), int(workers)}, scope.stream());
}
#endif

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "gemv_portable(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha, int threads, int lanes_per_row, int rows_per_lane, "
      "int tiles_per_cta, bool stage_vector) -> ()");
  m.def(
      "gemv_ring(Tensor a, Tensor b, Tensor sfa, Tensor sfb, Tensor(a!) out, "
      "Tensor? alpha_tensor, float alpha, int warps, int stages, int splits, int workers) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) {
  m.impl("gemv_portable", TORCH_BOX(&portable));
#ifdef NVFP4_WITH_SM90
  m.impl("gemv_ring", TORCH_BOX(&ring));
#endif
}

}  // namespace nvfp4::api
