// dequantize.cuh divides the work.
#include "sm80/dequantize.cuh"

#include <climits>

#include "common/launch.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

template <FloatType kType>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const __grid_constant__ DequantizeParams p) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  Dequantizer<kType>::run(p, int64_t(blockIdx.x) * kDequantizeThreads + threadIdx.x);
}

template <FloatType kType>
void launch(const DequantizeParams& p, cudaStream_t stream) {
  const int64_t ctas = ceil_div(Dequantizer<kType>::threads(p), kDequantizeThreads);
  require(ctas <= INT_MAX, "too many values to dequantize at once");
  if (ctas > 0)
    launch_dependent<dequantize_kernel<kType>>({unsigned(ctas), kDequantizeThreads}, stream, p);
}

}  // namespace

void dequantize(const DequantizeParams& p, cudaStream_t stream) {
  require(p.k % kBlockSize == 0 && p.k <= INT_MAX && aligned_to(16, p.out) &&
              aligned_to(4, p.matrix.codes, p.matrix.row_stride, p.matrix.batch_stride),
          "dequantize needs whole blocks, codes aligned to 4 bytes and out to 16");
  if (p.type == FloatType::kFloat32) return launch<FloatType::kFloat32>(p, stream);
  if (p.type == FloatType::kFloat16) return launch<FloatType::kFloat16>(p, stream);
  launch<FloatType::kBFloat16>(p, stream);
}

}  // namespace nvfp4
