// The epilogue alone, for float32 sums that torch's own product has left in the workspace.
//
// A CTA takes 128 rows by 32 tokens. Its lanes lie along the rows, two rows each, and four pairs of
// warps take turns over the tokens, as a quad does in the tiled kernels.
#include "common/launch.cuh"
#include "common/row_pairs.cuh"

namespace nvfp4 {
namespace {

constexpr int kRows = 128;
constexpr int kOctets = 4;

__global__ void __launch_bounds__(2 * kRows)
    finish_sums_kernel(const __grid_constant__ LinearParams p, Pairs pairs, const float* all,
                       int pitch, const RowValues token_scales) {
  const int row = blockIdx.x * kRows + threadIdx.x % (kRows / 2) * 2;
  const int token = blockIdx.y * 8 * kOctets + threadIdx.x / (kRows / 2) * 2;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const RowPair::Raw factors = RowPair::load(p, 0, row);
  // All the loads come before any use, so that they overlap.
  uint32_t twos[2 * kOctets][2] = {};
  float scales[2 * kOctets], sums[4 * kOctets];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int own = token + i / 2 * 8 + i % 2;
    if (row < p.n && own < p.tokens) load_once(twos[i], all + int64_t(own) * pitch + row);
    scales[i] = read_scale(token_scales, 0, min(own, int(p.tokens) - 1));
  }
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    sums[i / 2 * 4 + i % 2] = scales[i] * __uint_as_float(twos[i][0]);
    sums[i / 2 * 4 + i % 2 + 2] = scales[i] * __uint_as_float(twos[i][1]);
  }
  const int end = min(int(p.tokens) - token, 8 * kOctets);
  RowPair(p, 0, token, row, 0, end, factors, 1).store<true>(pairs, sums);
}

// The sums are [tokens, n], with n rounded up to 16. The tokens' scales come first, so that what is
// left may be gated.
void launch_call(const LinearParams& params, const Call& call) {
  LinearParams p = params;
  p.token_scales = {};
  const int64_t pitch = ceil_div(p.n, 16) * 16, token_tiles = ceil_div(p.tokens, 8 * kOctets);
  require(p.batches == 1 && pitch <= 1 << 30 && token_tiles <= 65535 &&
              aligned_to(8, call.workspace) && call.workspace_bytes >= 4 * pitch * p.tokens,
          "expected the sums of one batch in the workspace");
  launch_dependent<finish_sums_kernel>(
      {{unsigned(ceil_div(p.n, kRows)), unsigned(token_tiles)}, 2 * kRows}, call.stream, p,
      pairs_of(p), static_cast<const float*>(call.workspace), int(pitch), params.token_scales);
}
const Registered<LinearParams> kRegistered("finish_sums", launch_call);

}  // namespace
}  // namespace nvfp4
