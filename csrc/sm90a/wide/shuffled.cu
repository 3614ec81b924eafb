// One batched product on the wide kernel (kernel.cuh), with tokens in the order of
// common/format/shuffled_tokens.cuh. gemm's are dequantised into that order. For a layer a kernel
// goes ahead, which makes a shuffled copy, and the product is always by stream-K.
#include "common/format/shuffled_tokens.cuh"
#include "common/host/early_launch.cuh"
#include "sm90a/schedule/dense.cuh"
#include "sm90a/wide/kernel.cuh"
#include "sm90a/wide/variants.h"

namespace nvfp4::sm90a {
namespace {

constexpr int kLargestTile = 128;  // beyond it, the tensor cores hide either way of dequantising
constexpr int kShuffleThreads = 256;
constexpr int kCtaPieces = TokenShuffle::kLoads * kShuffleThreads;

__global__ void __launch_bounds__(kShuffleThreads) shuffle_tokens_kernel(const TokenShuffle job) {
  let_next_kernel_start();
  WaitOnce wait;
  job.copy(blockIdx.x * kCtaPieces + threadIdx.x, kShuffleThreads, wait);
}

void copy_and_launch(LinearParams p, const WgmmaConfig& config, const Call& call) {
  require(config.stream_k, "a shuffled copy needs stream-K");
  const int64_t pitch = shuffled_pitch(p.k);
  const auto [sums, shuffled] =
      call.workspaces(stream_k_bytes(config.tile_tokens), 2 * p.batches * p.tokens * pitch);
  const TokenShuffle job(p.x, p.tokens, p.k, p.batches, reinterpret_cast<uint4*>(shuffled));
  p.x = {shuffled, p.x.type, pitch, p.tokens * pitch};
  const StreamKSchedule schedule(make_problem(p, config, true), sums);
  launch_dependent<shuffle_tokens_kernel>(
      thin_shape(ceil_div(job.pieces, kCtaPieces), kShuffleThreads), call.stream, job);
  launch_schedule<ShuffledReader, kLargestTile>(schedule, config, call.stream);
}

}  // namespace

void launch_shuffled(const LinearParams& p, const WgmmaConfig& config, const Call& call) {
  if (config.order == TokenOrder::kShuffledByCopy) return copy_and_launch(p, config, call);
  const Problem problem = make_problem(p, config);
  require(p.x.type == FloatType::kBFloat16 && problem.forms.is_aligned(),
          "expected x in bfloat16, K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  if (config.stream_k) {
    const StreamKSchedule schedule(problem, call.workspace(stream_k_bytes(config.tile_tokens)));
    return launch_schedule_as<ShuffledReader<FloatType::kBFloat16, false>, kLargestTile>(
        schedule, config, call.stream);
  }
  launch_schedule_as<ShuffledReader<FloatType::kBFloat16, true>, kLargestTile>(
      DenseSchedule{problem, TileOrder(problem)}, config, call.stream);
}

}  // namespace nvfp4::sm90a
