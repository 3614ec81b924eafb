// dequantize.cuh divides the work.
#include "sm80/dequantize.cuh"

#include <climits>

#include "common/groups.cuh"
#include "common/launch.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

template <FloatType kType>
__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_kernel(const __grid_constant__ DequantizeParams p) {
  let_next_kernel_start();
  Dequantizer<kType>::run(p, int64_t(blockIdx.x) * kDequantizeThreads + threadIdx.x);
}

__global__ void __launch_bounds__(kDequantizeThreads)
    dequantize_groups_kernel(const __grid_constant__ GroupList<DequantizeParams> list, uint4* flags,
                             int flag_count) {
  let_next_kernel_start();
  int cta = blockIdx.x;
  const DequantizeParams& p = list.find(cta);
  Dequantizer<FloatType::kBFloat16>::run(p, int64_t(cta) * kDequantizeThreads + threadIdx.x);
  if (blockIdx.x > 0) return;
  wait_for_earlier_kernels();
  for (int i = threadIdx.x; i < flag_count; i += kDequantizeThreads) flags[i] = {};
}

void check(const DequantizeParams& p) {
  require(p.k % kBlockSize == 0 && p.k <= INT_MAX && aligned_to(16, p.out) &&
              aligned_to(4, p.matrix.codes, p.matrix.row_stride, p.matrix.batch_stride),
          "dequantize needs whole blocks, codes aligned to 4 bytes and out to 16");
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
  check(p);
  if (p.type == FloatType::kFloat32) return launch<FloatType::kFloat32>(p, stream);
  if (p.type == FloatType::kFloat16) return launch<FloatType::kFloat16>(p, stream);
  launch<FloatType::kBFloat16>(p, stream);
}

void dequantize_groups(const std::vector<DequantizeParams>& groups, void* flags, int64_t flag_bytes,
                       cudaStream_t stream) {
  require(aligned_to(16, flags, flag_bytes) && flag_bytes <= INT_MAX, "flags come in 16 bytes");
  GroupList<DequantizeParams> list;
  for (const DequantizeParams& p : groups) {
    check(p);
    require(p.type == FloatType::kBFloat16, "groups are dequantised to bfloat16");
    list.add(p, ceil_div(Dequantizer<FloatType::kBFloat16>::threads(p), kDequantizeThreads));
  }
  if (list.size() > 0)
    launch_dependent<dequantize_groups_kernel>({unsigned(list.size()), kDequantizeThreads}, stream,
                                               list, static_cast<uint4*>(flags),
                                               int(flag_bytes / 16));
}

}  // namespace nvfp4
