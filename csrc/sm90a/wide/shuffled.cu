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
void copy_and_launch(const LinearParams& params, const WgmmaConfig& config, const Call& call) {
  const int64_t sum_bytes = stream_k_bytes(config.tile_tokens), pitch = shuffled_pitch(params.k),
                pieces = params.batches * params.tokens * pitch / 8;
  require(pieces <= 1 << 30 && config.stream_k, "a shuffled copy needs stream-K, and under 16 GiB");
  uint8_t* workspace = call.workspace(sum_bytes + 16 * pieces);
  auto* shuffled = reinterpret_cast<uint4*>(workspace + sum_bytes);
  LinearParams p = params;
  p.x = {shuffled, p.x.type, pitch, p.tokens * pitch};
  const StreamKSchedule schedule(make_problem(p, config, false, true), workspace);
  launch_dependent<shuffle_tokens_kernel>(
      thin_shape(ceil_div(pieces, kThreadPieces * kShuffleThreads), kShuffleThreads), call.stream,
      params.x, int(p.k), unsigned(pieces), Divisor(pitch / 8), Divisor(p.tokens), shuffled);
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
