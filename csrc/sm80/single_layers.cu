// `linear` and `grouped_linear` a token at a time (single_tokens.cuh). The grid's y is the token.
#include "sm80/single_tokens.cuh"

namespace nvfp4 {
namespace {

using namespace single;

template <FloatType kType>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    single_linear_kernel(const __grid_constant__ LinearParams p, const Strides strides, int prefetching_ctas) {
  let_next_kernel_start();
  if (blockIdx.x < prefetching_ctas && blockIdx.y == 0 && warp_index() == 0)
    prefetch_rows(p, 0, blockIdx.x * kRows, kRows);
  wait_for_earlier_kernels();
  multiply<kType>(p, strides, 0, blockIdx.y, blockIdx.y);
}

// The first whose end is past the token, or -1.
__device__ int expert_of(const ExpertParams& p, int token) {
  constexpr int kLoads = 4;
  const int experts = p.linear.batches;
#pragma unroll 1
  for (int first = 0; first < experts; first += 32 * kLoads) {
    unsigned found = ~0u;
#pragma unroll
    for (int i = kLoads - 1; i >= 0; --i) {
      const int expert = min(first + 32 * i + int(threadIdx.x % 32), experts - 1);
      found = int(load_bytes<4>(p.offsets + expert)) > token ? expert : found;
    }
    if (const int expert = __reduce_min_sync(kWholeWarp, found); expert >= 0) return expert;
  }
  return -1;
}

template <FloatType kType>
__global__ void __launch_bounds__(32 * kMaxWarps, 3)
    single_experts_kernel(const __grid_constant__ ExpertParams params, const Strides strides) {
  const LinearParams& p = params.linear;
  let_next_kernel_start();
  if (threadIdx.x * 8 < p.batches) prefetch_to_l2(params.offsets + threadIdx.x * 8);
  wait_for_earlier_kernels();
  const int token = blockIdx.y, expert = expert_of(params, token);
  if (expert >= 0) return multiply<kType>(p, strides, expert, token, token);
  const int row = blockIdx.x * kRows + threadIdx.x;
  if (threadIdx.x < kRows) store_output(p.out, 0, token, row >> p.gated, 0);
}

void launch_linear(const LinearParams& p, const Call& call) {
  const auto [warps, prefetching_ctas] = call.config<2>();
  require(p.batches == 1, "single tokens have one batch");
  const auto launch =
      p.x.type == FloatType::kFloat16
          ? launch_dependent<single_linear_kernel<FloatType::kFloat16>, LinearParams, Strides, int>
          : launch_dependent<single_linear_kernel<FloatType::kBFloat16>, LinearParams, Strides, int>;
  launch(shape_for(p, p.tokens, warps), call.stream, p, Strides(p), prefetching_ctas);
}

void launch_experts(const ExpertParams& p, const Call& call) {
  const auto launch = p.linear.x.type == FloatType::kFloat16
                          ? launch_dependent<single_experts_kernel<FloatType::kFloat16>, ExpertParams, Strides>
                          : launch_dependent<single_experts_kernel<FloatType::kBFloat16>, ExpertParams, Strides>;
  launch(shape_for(p.linear, p.linear.tokens, call.config<1>()[0]), call.stream, p, Strides(p.linear));
}

const Registered<LinearParams> kLinear("single", launch_linear);
const Registered<ExpertParams> kExperts("single", launch_experts);

}  // namespace
}  // namespace nvfp4
