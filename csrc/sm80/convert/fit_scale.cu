// The global scale that fits a tensor. CTAs take its 16-byte pieces in turn, and leave a maximum
// each, for a second launch of one CTA. That CTA alone takes a small tensor.
#include <algorithm>

#include "common/epilogue/values.cuh"
#include "common/host/launch.cuh"
#include "sm80/convert/quantize_block.cuh"
#include "sm80/convert/tokens.h"

namespace nvfp4 {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoads = 4;

__global__ void __launch_bounds__(kThreads)
    fit_scale_kernel(const uint4* x, FloatType type, int64_t pieces, float top, float* out) {
  const bool is_wide = type == FloatType::kFloat32;
  const int64_t step = int64_t(gridDim.x) * kThreads;
  uint32_t most = 0;
  let_next_kernel_start();
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < pieces; at += kLoads * step) {
    uint32_t words[kLoads][4] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (at + i * step < pieces) load_once(words[i], x + at + i * step);
    }
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i)
      most = larger_magnitudes(most, words[i / 4][i % 4], is_wide);
  }
  const float largest = float_of(max_in_cta(is_wide ? most : max(most >> 16, most & 0xFFFF)), type);
  if (threadIdx.x == 0) out[blockIdx.x] = gridDim.x > 1 ? largest : scale_that_fits(largest, top);
}

}  // namespace

bool fit_needs_workspace(int64_t count) { return count > 8 * kLoads * kThreads; }

void fit_global_scale(const void* x, FloatType type, int64_t count, float top, float* scale,
                      float* workspace, cudaStream_t stream) {
  require(count % kBlockSize == 0 && aligned_to(16, x, workspace),
          "expected whole blocks, aligned to 16 bytes");
  int64_t pieces = count / (type == FloatType::kFloat32 ? 4 : 8);
  if (fit_needs_workspace(count)) {
    const int64_t most = std::min(2 * current_device().sm_count, kFitWorkspaceFloats);
    const unsigned quads = ceil_div(std::min(ceil_div(pieces, kThreads), most), 4);
    launch_dependent<fit_scale_kernel>({4 * quads, kThreads}, stream, static_cast<const uint4*>(x),
                                       type, pieces, top, workspace);
    x = workspace;
    type = FloatType::kFloat32;
    pieces = quads;
  }
  launch_dependent<fit_scale_kernel>({1, kThreads}, stream, static_cast<const uint4*>(x), type,
                                     pieces, top, scale);
}

}  // namespace nvfp4
