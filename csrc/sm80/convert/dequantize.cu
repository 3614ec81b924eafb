// dequantize.cuh divides the work.
#include "sm80/convert/dequantize.cuh"

#include <climits>

#include "common/host/early_launch.cuh"
#include "common/work/groups.cuh"

namespace nvfp4 {
namespace {

using namespace sm80;

// It goes ahead of the main work, which has no register to spare for it.
__device__ void write_product(const JointScale& joint) {
  if (blockIdx.x > 0 || threadIdx.x > 0 || !joint.product) return;
  wait_for_earlier_kernels();
  *joint.product = *joint.first * *joint.second;
}

template <FloatType kType, bool kGuess>
__global__ void __launch_bounds__(kDequantizeThreads, kGuess ? 4 : 5)
    dequantize_kernel(const JointScale joint, const __grid_constant__ DequantizeParams p) {
  let_next_kernel_start();
  write_product(joint);
  Dequantizer<kType>::template run<kGuess>(p,
                                           int64_t(blockIdx.x) * kDequantizeThreads + threadIdx.x);
}

template <bool kGuess, bool kShuffled>
__global__ void __launch_bounds__(kDequantizeThreads, kGuess ? 4 : 5)
    dequantize_groups_kernel(const JointScale joint,
                             const __grid_constant__ GroupList<DequantizeParams> list) {
  let_next_kernel_start();
  write_product(joint);
  int cta = blockIdx.x;
  const DequantizeParams& p = list.find(cta);
  Dequantizer<FloatType::kBFloat16, kShuffled>::template run<kGuess>(
      p, int64_t(cta) * kDequantizeThreads + threadIdx.x);
}

void check(const DequantizeParams& p) {
  require(p.k % kBlockSize == 0 && p.k <= INT_MAX && aligned_to(16, p.out) &&
              aligned_to(4, p.matrix.codes, p.matrix.row_stride, p.matrix.batch_stride),
          "dequantize needs whole blocks, codes aligned to 4 bytes and out to 16");
}

template <FloatType kType>
void launch(const DequantizeParams& p, const JointScale& joint, cudaStream_t stream) {
  const int64_t ctas = ceil_div(Dequantizer<kType>::threads(p), kDequantizeThreads);
  require(ctas <= INT_MAX, "too many values to dequantize at once");
  if (ctas == 0) return;
  if (kType == FloatType::kBFloat16 && !p.global_scales.data && starts_early(ctas)) {
    launch_dependent<dequantize_kernel<FloatType::kBFloat16, true>>(
        thin_shape(ctas, kDequantizeThreads), stream, joint, p);
  } else {
    launch_dependent<dequantize_kernel<kType, false>>(thin_shape(ctas, kDequantizeThreads), stream,
                                                      joint, p);
  }
}

template <bool kShuffled>
void launch_groups(const std::vector<DequantizeParams>& groups, const JointScale& joint,
                   cudaStream_t stream) {
  GroupList<DequantizeParams> list;
  for (const DequantizeParams& p : groups) {
    check(p);
    require(p.type == FloatType::kBFloat16 && !p.global_scales.data,
            "groups are dequantised to bfloat16, with no global scale");
    require(!kShuffled || p.k % kShuffledRun == 0, "to be shuffled, K must be a multiple of 64");
    list.add(p, ceil_div(Dequantizer<FloatType::kBFloat16>::threads(p), kDequantizeThreads));
  }
  if (list.size() == 0) return;
  const auto launcher =
      starts_early(list.size())
          ? launch_dependent<dequantize_groups_kernel<true, kShuffled>, JointScale, decltype(list)>
          : launch_dependent<dequantize_groups_kernel<false, kShuffled>, JointScale,
                             decltype(list)>;
  launcher(thin_shape(list.size(), kDequantizeThreads), stream, joint, list);
}

}  // namespace

void dequantize(const DequantizeParams& p, const JointScale& joint, cudaStream_t stream) {
  check(p);
  if (p.type == FloatType::kFloat32) return launch<FloatType::kFloat32>(p, joint, stream);
  if (p.type == FloatType::kFloat16) return launch<FloatType::kFloat16>(p, joint, stream);
  launch<FloatType::kBFloat16>(p, joint, stream);
}

void dequantize_groups(const std::vector<DequantizeParams>& groups, const JointScale& joint,
                       cudaStream_t stream, bool shuffled) {
  const auto launcher = shuffled ? launch_groups<true> : launch_groups<false>;
  launcher(groups, joint, stream);
}

}  // namespace nvfp4
