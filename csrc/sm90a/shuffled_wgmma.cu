// One batched product on the wgmma kernel (kernel.cuh), with tokens in the order of
// common/shuffled_tokens.cuh. gemm's are decoded into that order. For a layer a kernel goes ahead,
// which makes a shuffled copy, and the stages are always spread (spread.h).
#include "common/early_launch.cuh"
#include "common/shuffled_tokens.cuh"
#include "sm90a/dense_schedule.cuh"

namespace nvfp4 {
namespace {

using namespace sm90a;

constexpr int kLargestTile = 128;  // beyond it, the tensor cores hide either way of decoding
constexpr int kShuffleThreads = 256;
constexpr int kThreadPieces = 4;

// A thread takes four pieces of 16 bytes, a CTA's width apart.
__global__ void __launch_bounds__(kShuffleThreads)
    shuffle_tokens_kernel(const DenseMatrix x, int k, unsigned pieces, const Divisor row_pieces,
                          const Divisor tokens, uint4* out) {
  let_next_kernel_start();
  const unsigned first = blockIdx.x * kThreadPieces * kShuffleThreads + threadIdx.x;
  const uint16_t* from[kThreadPieces];
#pragma unroll
  for (int i = 0; i < kThreadPieces; ++i) {
    unsigned piece = first + i * kShuffleThreads;
    const bool exists = piece < pieces;
    unsigned token = row_pieces.take_from(piece);
    const unsigned batch = tokens.take_from(token);
    const auto* row =
        static_cast<const uint16_t*>(x.data) + batch * x.batch_stride + token * x.row_stride;
    from[i] = exists && k_to_shuffle(piece) < k ? row + k_to_shuffle(piece) : nullptr;
  }
  wait_for_earlier_kernels();
  uint32_t words[kThreadPieces][4] = {};
#pragma unroll
  for (int i = 0; i < kThreadPieces; ++i) {
    if (from[i]) load_once(words[i], from[i]);
  }
#pragma unroll
  for (int i = 0; i < kThreadPieces; ++i) {
    const uint4 values = shuffle_in_quad({words[i][0], words[i][1], words[i][2], words[i][3]});
    if (first + i * kShuffleThreads < pieces) out[first + i * kShuffleThreads] = values;
  }
}

// The copy of x follows the sums in the workspace.
void launch_layer(const LinearParams& params, const Call& call) {
  const GroupedWgmmaConfig config{call.config<1>()[0], call.workspace, call.workspace_bytes};
  const int sms = current_device().sm_count;
  const int64_t sum_bytes = spread_bytes(config.tile_tokens, sms), pitch = shuffled_pitch(params.k),
                pieces = params.batches * params.tokens * pitch / 8;
  require(pieces <= 1 << 30 && call.workspace_bytes >= sum_bytes + 16 * pieces,
          "the workspace is too small");
  uint4* shuffled = static_cast<uint4*>(call.workspace) + sum_bytes / sizeof(uint4);
  LinearParams p = params;
  p.x = {shuffled, p.x.type, pitch, p.tokens * pitch};
  const WgmmaConfig tile{config.tile_tokens};
  const SpreadSchedule schedule(make_problem(p, tile, true, true), config);
  launch_dependent<shuffle_tokens_kernel>(
      thin_shape(ceil_div(pieces, kThreadPieces * kShuffleThreads), kShuffleThreads), call.stream,
      params.x, int(p.k), unsigned(pieces), Divisor(pitch / 8), Divisor(p.tokens), shuffled);
  launch_schedule<ShuffledReader, kLargestTile>(schedule, schedule.spread.ctas, tile, call.stream);
}

// A workspace makes it spread.
void launch_decoded(const LinearParams& p, const Call& call) {
  const auto [tile_tokens, splits] = call.config<2>();
  const WgmmaConfig config{tile_tokens, splits};
  const Problem problem = make_problem(p, config);
  require(p.x.type == FloatType::kBFloat16 && problem.forms.is_aligned(),
          "expected x in bfloat16, K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  if (call.workspace) {
    const SpreadSchedule spread(problem, {tile_tokens, call.workspace, call.workspace_bytes});
    return launch_schedule_as<ShuffledReader<FloatType::kBFloat16, false>, kLargestTile>(
        spread, spread.spread.ctas, {tile_tokens}, call.stream);
  }
  const DenseSchedule schedule{problem, TileOrder(problem)};
  launch_schedule_as<ShuffledReader<FloatType::kBFloat16, true>, kLargestTile>(
      schedule, schedule.order.works(), config, call.stream);
}

const Registered<LinearParams> kLayer("wgmma_shuffling", launch_layer);
const Registered<LinearParams> kDecoded("wgmma_shuffled", launch_decoded);

}  // namespace
}  // namespace nvfp4
