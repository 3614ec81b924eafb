// Few tokens on the TMA ring.
//
// common/ring.cuh divides the weight: a CTA owns panels of up to 64 rows, and a warp 128 k of each
// slab. A stage is mma.sync's A operand, and up to two tiles of eight tokens are its B. The
// kernel's own producer copies the tokens a slab at a time, and a warp holds its part in registers
// for all the slab's stages. At the end of a panel the warps' sums meet in shared memory, in a
// fixed order.
#include "sm90/linear_ring.h"

#include "common/epilogue.cuh"
#include "common/half_decode.cuh"
#include "common/ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

constexpr int kMaxTokens = 16;
constexpr int kTokenSlotBudget = 66 * 1024;
constexpr int kSumPitch = kPanelRows + 4;  // padded against bank conflicts

struct Barriers {
  PipeBarriers weights;
  PipeBarriers tokens;
  Inbox inbox;
};

// What follows the barriers in shared memory: the token slots, the warps' sums, and the sums that
// other CTAs send.
struct Layout {
  int tokens;
  int warps;
  int splits;
  int slots;
  int flags;

  __host__ __device__ int pitch() const { return 2 * warps * kWarpK + 16; }
  __host__ __device__ int slot_bytes() const { return tokens * pitch(); }
  __host__ __device__ int sums_offset() const { return sizeof(Barriers) + slots * slot_bytes(); }
  int bytes() const {
    return sums_offset() + (warps + splits - 1) * tokens * kSumPitch * sizeof(float);
  }
};

__device__ void copy_tokens(const Source& source, const LinearParams& p, const Layout& layout,
                            Pipe pipe, Panels panels) {
  if (!elect_one()) return;
  WaitOnce wait;
  while (!panels.done()) {
    const uint16_t* x =
        static_cast<const uint16_t*>(p.x.data) + panels.next().batch * p.x.batch_stride;
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const int bytes = layout.flags & 1 ? 16 : 2 * min(source.k - k, source.slab_k());
      uint8_t* slot = pipe.wait_until_free();
      pipe.full_barrier().arrive_and_expect(layout.tokens * bytes);
      wait();
#pragma unroll 1
      for (int token = 0; token < layout.tokens; ++token) {
        load_range(slot + token * layout.pitch(), x + token * p.x.row_stride + k, bytes,
                   pipe.full_barrier());
      }
      pipe.advance();
    }
  }
}

template <FloatType kType, int kTokenTiles>
struct Consumer {
  using Decoder = ShuffledDecoder<kType>;
  using Sums = float[kPanelStages][kTokenTiles][4];
  using Tokens = uint4[4][kTokenTiles];  // for each of a lane's words of codes

  const Source& source;
  const LinearParams& p;
  const Layout& layout;
  float* warp_sums;
  Inbox& inbox;
  const int g = threadIdx.x % 32 / 4;
  const int lane_k = threadIdx.x / 32 * kWarpK + threadIdx.x % 4 * 32;

  // Past K the slot is stale, and a NaN there would survive the weights' zeros.
  __device__ void take_tokens(Pipe& pipe, int slab_k, Tokens& x) const {
    const uint8_t* slot = pipe.wait_until_full();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int token = 8 * tile + g;
      const auto* row = reinterpret_cast<const uint4*>(slot + token * layout.pitch() + 2 * lane_k);
      const bool valid = token < layout.tokens && slab_k + lane_k < source.k;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        x[word][tile] = Decoder::shuffle(valid ? row[word] : uint4{});
    }
    fence_async_proxy();
    pipe.release();
    pipe.advance();
  }

  __device__ void multiply_stage(Pipe& pipe, const Tokens& x, float (&sums)[kTokenTiles][4]) const {
    PackedChunk<2> rows[2];
    take_stage(source, pipe, lane_k, rows);
    const uint32_t scales[2] = {Decoder::convert_scales(rows[0].scales),
                                Decoder::convert_scales(rows[1].scales)};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t upper[4], lower[4];
      Decoder::decode(rows[0].codes[word], scales[0], word / 2, upper);
      Decoder::decode(rows[1].codes[word], scales[1], word / 2, lower);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint4& b = x[word][tile];
        mma<kType>(sums[tile], {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
        mma<kType>(sums[tile], {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
      }
    }
  }

  __device__ void share_sums(const Sums& sums) const {
    const int first_token = threadIdx.x % 4 * 2;
    float* mine = warp_sums + (threadIdx.x / 32 * layout.tokens + first_token) * kSumPitch + g;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = i / 2 * 8 + i % 2;
      if (first_token + token >= layout.tokens) break;
#pragma unroll
      for (int octet = 0; octet < kPanelOctets; ++octet) {
        mine[token * kSumPitch + 8 * octet] = sums[octet / 2][i / 2][octet % 2 * 2 + i % 2];
      }
    }
  }

  // Each pair of warps takes a token at a time, and each of its threads one row.
  __device__ void store_panel(const Panel& panel, const RowEpilogue& epilogue) const {
    const int row = threadIdx.x % kPanelRows, pairs = layout.warps / 2;
    if (row >= 8 * panel.octets || threadIdx.x >= kPanelRows * pairs) return;
    const int stride = layout.tokens * kSumPitch;
    for (int token = threadIdx.x / kPanelRows; token < layout.tokens; token += pairs) {
      float* sums = warp_sums + token * kSumPitch + row;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kMaxWarps; ++warp)
        total += warp < layout.warps ? sums[warp * stride] : 0;
      if (split_count() > 1)
        total = inbox.sum_in_rank_0(sums + layout.warps * stride, stride, total);
      if (split_rank() == 0 && panel.row + row < source.rows) {
        epilogue.store(p, panel.batch, token, panel.row + row, total);
      }
    }
  }

  __device__ void run(Pipe weights, Pipe tokens, Panels panels) const {
    const int row = threadIdx.x % kPanelRows;
    const Panel first = panels.peek();
    if (threadIdx.x < kPanelRows) RowEpilogue::prefetch(p, first.batch, first.row + row);
    prefetch_start(source, first);
    expect_sums(inbox, 8 * first.octets * layout.tokens);
    wait_for_earlier_kernels();
    // Each panel's factors are loaded ahead of it, while there is something else to wait for.
    RowEpilogue::Raw factors = RowEpilogue::load(p, first.batch, first.row + row);
    while (!panels.done()) {
      const Panel panel = panels.next();
      Sums sums = {};
#pragma unroll 1
      for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
        Tokens x;
        take_tokens(tokens, k, x);
#pragma unroll
        for (int stage = 0; stage < kPanelStages; ++stage) {
          if (2 * stage >= panel.octets) break;
          multiply_stage(weights, x, sums[stage]);
        }
      }
      const RowEpilogue epilogue = RowEpilogue::finish(p, factors, Decoder::kRescale);
      if (!panels.done())
        factors = RowEpilogue::load(p, panels.peek().batch, panels.peek().row + row);
      if (layout.flags & 2) continue;
      share_sums(sums);
      sync_threads(1, 32 * layout.warps);
      store_panel(panel, epilogue);
      if (!panels.done()) sync_threads(1, 32 * layout.warps);
    }
  }
};

template <FloatType kType, int kTokenTiles>
__global__ void __launch_bounds__(kMaxThreads, 1)
    linear_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ LinearParams params,
                       const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& barriers = *reinterpret_cast<Barriers*>(shared);
  let_next_kernel_start();
  const Panels panels(source.partition);
  const Pipe weights = open_ring(source, barriers.weights, shared);
  barriers.tokens.init(layout.slots, 1, source.warps);
  const Pipe tokens(barriers.tokens, shared + sizeof(Barriers), layout.slot_bytes(), layout.slots);
  barriers.inbox.open();
  __syncthreads();

  const int producer = warp_index() - source.warps;
  if (producer < 0) {
    float* warp_sums = reinterpret_cast<float*>(shared + layout.sums_offset());
    Consumer<kType, kTokenTiles>{source, params, layout, warp_sums, barriers.inbox}.run(
        weights, tokens, panels);
  } else if (producer == 0) {
    copy_codes(source, weights, panels);
  } else if (producer == 1) {
    copy_scales(source, weights, panels);
  } else {
    copy_tokens(source, params, layout, tokens, panels);
  }
}

template <FloatType kType>
auto launcher_for(int tokens) {
  return tokens <= 8 ? launch_dependent<linear_ring_kernel<kType, 1>, Source, LinearParams, Layout>
                     : launch_dependent<linear_ring_kernel<kType, 2>, Source, LinearParams, Layout>;
}

}  // namespace

void linear_ring(const LinearParams& p, const RingConfig& config_, cudaStream_t stream) {
  RingConfig config = config_;
  const int flags = config.stages / 100;
  config.stages %= 100;
  if (p.tokens == 0 || p.n == 0 || p.batches == 0) return;
  require(p.tokens <= kMaxTokens && config.warps >= 2,
          "the ring takes up to 16 tokens, with at least two warps");
  Layout layout{int(p.tokens), config.warps, config.splits};
  layout.flags = flags;
  const int budget = std::min(kTokenSlotBudget, current_device().shared_bytes_per_cta / 3);
  layout.slots = std::clamp(budget / layout.slot_bytes(), 1, 3);
  Launch launch = plan_launch(p.weight, p.n, p.k, p.batches, config, layout.bytes());
  launch.source.early_loads = p.static_weight;
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launcher_for<FloatType::kFloat16>(p.tokens)
                            : launcher_for<FloatType::kBFloat16>(p.tokens);
  launcher(launch.shape, stream, launch.source, p, layout);
}

}  // namespace nvfp4
