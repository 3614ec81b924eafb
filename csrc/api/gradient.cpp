// The gradients of layers' inputs, and the experts' operator for them. The weight is batch last.
#include "api/launches.h"
#include "common/math.h"
#include "sm80/gradient/transposed_experts.h"

namespace nvfp4::api {

LinearParams transposed_params(const Tensor& x, const Tensor& codes, const Tensor& scales,
                               const MaybeTensor& global_scales, const Tensor& out) {
  require_same_device(x, codes);
  require_same_device(x, out);
  const MatrixView tokens = matrix_view(x);
  LinearParams p = weight_params(codes, scales, tokens.rows);
  std::swap(p.n, p.k);
  require(tokens.batches == 1 && tokens.columns == 8 * ceil_div(p.k, 8) &&
              out.scalar_type() == x.scalar_type() && compact_bytes(out) == 2 * p.tokens * p.n &&
              aligned_to(8, out.const_data_ptr()),
          "the shapes of x, the weight and out do not match");
  p.x = dense_matrix(x, tokens);
  p.x.batch_stride = 0;
  p.row_scales = row_scales(global_scales, p.k, p.batches, x);
  p.out = {out.mutable_data_ptr(), p.x.type, p.n, 1, 0};
  return p;
}

static void transposed(Tensor x, Tensor codes, Tensor scales, MaybeTensor global_scales,
                       Tensor offsets, Tensor out) {
  const LinearParams p = transposed_params(x, codes, scales, global_scales, out);
  const LaunchScope scope(x);
  transposed_experts({p, int32s(offsets, p.batches, x)}, scope.stream());
}

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "transposed_experts(Tensor x, Tensor codes, Tensor scales, Tensor? global_scales, "
      "Tensor offsets, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) { implement<transposed>(m, "transposed_experts"); }

}  // namespace nvfp4::api
