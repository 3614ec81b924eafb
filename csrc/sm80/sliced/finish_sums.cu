// The epilogue alone, for float32 sums that torch's own product has left in the workspace.
//
// A CTA takes 128 rows by 32 tokens. Its lanes lie along the rows, two rows each, and four pairs of
// warps take turns over the tokens, as a quad does in the tiled kernels.
#include "common/epilogue/fragment.cuh"
#include "common/host/launch.cuh"

namespace nvfp4 {
namespace {

constexpr int kRows = 128;
constexpr int kOctets = 4;

struct RowLanesLayout : MmaLayout {
  static constexpr int kSharers = 32;
};

__global__ void __launch_bounds__(2 * kRows)
    finish_sums_kernel(const __grid_constant__ LinearParams p, Pairs pairs, const float* all,
                       int pitch) {
  const int row = blockIdx.x * kRows + threadIdx.x % (kRows / 2) * 2;
  const int token = blockIdx.y * 8 * kOctets + threadIdx.x / (kRows / 2) * 2;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const RawRowPair terms = RawRowPair::load(p, 0, row);
  // All the loads come before any use, so that they overlap.
  uint32_t twos[2 * kOctets][2] = {};
  float sums[4 * kOctets];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int own = token + MmaLayout::token(i);
    if (row < p.n && own < p.tokens) load_once(twos[i], all + int64_t(own) * pitch + row);
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i)
    sums[MmaLayout::index(i / 2, i % 2)] = __uint_as_float(twos[i / 2][i % 2]);
  const Corner corner{0, token, row, int(p.n) - row, int(p.tokens) - token};
  Fragment<RowLanesLayout, 4 * kOctets>(p, corner, sums)
      .store(terms.finish(p, 0, 1), terms.finish(p, 1, 1), pairs);
}

// The sums are [tokens, n], with n rounded up to 16.
void launch_call(const LinearParams& p, const Call& call) {
  const int64_t pitch = ceil_div(p.n, 16) * 16, token_tiles = ceil_div(p.tokens, 8 * kOctets);
  require(p.batches == 1 && pitch <= 1 << 30 && token_tiles <= 65535,
          "expected the sums of one batch");
  const auto* sums = reinterpret_cast<const float*>(call.workspace(4 * pitch * p.tokens));
  launch_dependent<finish_sums_kernel>(
      {{unsigned(ceil_div(p.n, kRows)), unsigned(token_tiles)}, 2 * kRows}, call.stream, p,
      pairs_of(p), sums, int(pitch));
}
const Registered<LinearParams> kRegistered("finish_sums", launch_call);

}  // namespace
}  // namespace nvfp4
