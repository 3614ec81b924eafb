// The operator for the benchmarks' floor.
#include "sm80/bench/pure_read.h"

#include "api/launches.h"

namespace nvfp4::api {
namespace {

void read(Tensor data, Tensor sink, int64_t threads, int64_t loads_in_flight, int64_t ctas_per_sm) {
  require_same_device(data, sink);
  require(data.is_contiguous() && sink.scalar_type() == ScalarType::Int && sink.numel() == 1,
          "expected contiguous data and one int32");
  const LaunchScope scope(data);
  pure_read(data.const_data_ptr(), data.numel() * data.element_size(),
            static_cast<uint32_t*>(sink.mutable_data_ptr()), threads, loads_in_flight, ctas_per_sm,
            scope.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def(
      "pure_read(Tensor data, Tensor(a!) sink, int threads, int loads_in_flight, "
      "int ctas_per_sm) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) { implement<read>(m, "pure_read"); }

}  // namespace nvfp4::api
