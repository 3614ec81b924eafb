// The operator for a decoding step's norms.
#include "sm80/norm/rms_norm.h"

#include "api/launches.h"

namespace nvfp4::api {
namespace {

void norm(Tensor x, Tensor weight, double epsilon, Tensor out) {
  require_same_device(x, weight);
  require_same_device(x, out);
  const int64_t width = weight.numel();
  require(x.is_contiguous() && weight.is_contiguous() && out.is_contiguous() && width > 0 &&
              x.numel() % width == 0 && out.numel() == x.numel() &&
              weight.scalar_type() == x.scalar_type() && out.scalar_type() == x.scalar_type(),
          "expected compact tensors of one type, with rows as wide as the weight");
  const LaunchScope scope(x);
  rms_norm({x.const_data_ptr(), weight.const_data_ptr(), out.mutable_data_ptr(), float_type(x),
            x.numel() / width, width, float(epsilon)},
           scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("rms_norm(Tensor x, Tensor weight, float epsilon, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) { implement<norm>(m, "rms_norm"); }

}  // namespace nvfp4::api
