// Few tokens on the TMA ring.
//
// common/ring.cuh divides the weight: a CTA owns panels of up to 64 rows, and a warp 128 k of each
// slab. A stage is mma.sync's A operand, and up to two tiles of eight tokens are its B. The
// kernel's own producer copies the tokens a slab at a time, and a warp holds its part in registers
// for all the slab's stages. At the end of a panel, the first warps add up all the warps' sums in a
// fixed order, while the rest go on. Every CTA reads all the tokens, which soon costs L2 more than
// the weight does, so pairs of CTAs can share those loads.
#pragma once

#include "common/epilogue.cuh"
#include "common/half_decode.cuh"
#include "common/ring.cuh"

namespace nvfp4::ring {

constexpr int kMaxTokens = 16;
// A lane's tokens are 64 bytes, so a quad that read neighbouring k would meet itself in the banks.
// From five tokens on that matters, and half of each quad reads the slab's second half instead,
// which is stored this much further on.
constexpr int kSkewBytes = 32;
constexpr int kSumsWritten = 1;  // a named barrier

struct Header {
  PipeBarriers weights;
  PipeBarriers tokens;
  Inbox inbox;
  RowEpilogue factors[kPanelRows];
  uint4 zeros[4];
  Barrier sums_read;  // the adders are done with the last panel's sums
};

// What follows the header in shared memory: the token slots, the sums that other CTAs send, and the
// warps' sums.
struct Layout {
  int tokens;
  int warps;
  int splits;
  int slots;
  bool sums_in_slot;  // a CTA with one panel reuses a slot for them, which leaves room for two
  bool paired;        // two CTAs each load every other token, for both

  __device__ bool skewed() const { return tokens > 4 && warps % 2 == 0; }
  __host__ __device__ int pitch() const { return 2 * warps * kWarpK + kSkewBytes + 16; }
  __host__ __device__ int sum_bytes(int count) const {
    return count * ceil_div(tokens, 8) * 8 * kPanelRows * sizeof(float);
  }
  __host__ __device__ int slot_bytes() const {
    return max(tokens * pitch(), sums_in_slot ? sum_bytes(warps) : 0);
  }
  __host__ __device__ int received_offset() const { return sizeof(Header) + slots * slot_bytes(); }
  __host__ __device__ int sums_offset() const { return received_offset() + sum_bytes(splits - 1); }
  int bytes() const { return sums_offset() + (sums_in_slot ? 0 : sum_bytes(warps)); }
};

// A panel, and the tokens that it serves.
struct Job : Panel {
  int token;
  int tokens;
};

template <bool kCluster, class Jobs>
__device__ void copy_tokens(const Source& source, const LinearParams& p, const Layout& layout,
                            Pipe pipe, Jobs panels) {
  const bool paired = kCluster && layout.paired;
  if (paired) cluster_wait();
  if (!elect_one()) return;
  WaitOnce wait;
  while (!panels.done()) {
    const Job job = panels.next();
    const uint16_t* x = static_cast<const uint16_t*>(p.x.data) + job.batch * p.x.batch_stride +
                        job.token * p.x.row_stride;
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const int bytes = 2 * min(source.k - k, source.slab_k());
      uint8_t* slot = pipe.wait_until_free();
      pipe.full_barrier().arrive_and_expect(job.tokens * bytes);
      wait();
      const auto load = [&](int token, int offset, int skew, int size) {
        uint8_t* to = slot + token * layout.pitch() + offset + skew;
        const uint16_t* from = x + token * p.x.row_stride + k + offset / 2;
        if (paired) {
          load_range_for_pair(to, from, size, pipe.full_barrier());
        } else {
          load_range(to, from, size, pipe.full_barrier());
        }
      };
      const int first = layout.skewed() ? min(bytes, source.slab_k()) : bytes;
#pragma unroll 1
      for (int token = paired ? blockIdx.x % 2 : 0; token < job.tokens; token += 1 + paired) {
        load(token, 0, 0, first);
        if (first < bytes) load(token, first, kSkewBytes, bytes - first);
      }
      pipe.advance();
    }
  }
  // This CTA has to outlive the other's last arrivals at its barriers.
  for (int slot = 0; paired && slot < layout.slots; ++slot, pipe.advance()) pipe.wait_until_free();
}

// A warp of its own fetches each panel's scales and biases, so that no consumer waits for them.
template <class Jobs>
__device__ void fetch_factors(const LinearParams& p, Header& header, int warps, Jobs panels,
                              float rescale) {
  const int row = threadIdx.x % 32 * 2;
  wait_for_earlier_kernels();
  for (int turn = 0; !panels.done(); ++turn) {
    const Panel panel = panels.next();
    const RowEpilogue::Raw raw[2] = {RowEpilogue::load(p, panel.batch, panel.row + row),
                                     RowEpilogue::load(p, panel.batch, panel.row + row + 1)};
    header.sums_read.wait(turn % 2 ^ 1);
    header.factors[row] = RowEpilogue::finish(p, raw[0], rescale);
    header.factors[row + 1] = RowEpilogue::finish(p, raw[1], rescale);
    arrive_at_barrier(kSumsWritten, 32 * (warps + 1));
  }
}

template <FloatType kType, int kTokenTiles, bool kCluster>
struct Consumer {
  using Decoder = ShuffledDecoder<kType>;
  using Sums = float[kPanelStages][kTokenTiles][4];
  using Tokens = uint4[4][kTokenTiles];  // for each of a lane's words of codes
  // An adder takes one lane's four sums of one stage and token tile, from every warp.
  static constexpr int kAdders = 32 * kPanelStages * kTokenTiles;

  const Source& source;
  const LinearParams& p;
  const Layout& layout;
  uint8_t* shared;
  Header& header;
  const int g = threadIdx.x % 32 / 4;
  const bool in_second_half = layout.skewed() && threadIdx.x % 4 >= 2;
  const int lane_k = own_k();

  __device__ int own_k() const {
    const int warp = threadIdx.x / 32;
    if (!layout.skewed()) return warp * kWarpK + threadIdx.x % 4 * 32;
    // Swapping with the neighbouring warp keeps the two halves' codes in different banks.
    return (in_second_half * layout.warps + (warp ^ in_second_half)) * (kWarpK / 2) +
           threadIdx.x % 2 * 32;
  }

  __device__ void take_tokens(Pipe& pipe, int slab_k, Tokens& x) const {
    const uint8_t* slot = pipe.wait_until_full();
    // Past K the slot is stale, and a NaN there would survive the weights' zeros.
    const bool valid = slab_k + lane_k < source.k;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int token = min(8 * tile + g, layout.tokens - 1);
      const uint4* row =
          valid ? reinterpret_cast<const uint4*>(slot + token * layout.pitch() + 2 * lane_k +
                                                 in_second_half * kSkewBytes)
                : header.zeros;
#pragma unroll
      for (int word = 0; word < 4; ++word) x[word][tile] = Decoder::shuffle(row[word]);
    }
    fence_async_proxy();
    pipe.release();
    if (kCluster && layout.paired) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) arrive_in(blockIdx.x % 2 ^ 1, pipe.empty_barrier());
    }
    pipe.advance();
  }

  template <bool kWhole>
  __device__ static void multiply(const PackedChunk<2> (&rows)[2], const Tokens& x,
                                  float (&sums)[kTokenTiles][4]) {
    const uint32_t scales[2] = {Decoder::convert_scales(rows[0].scales),
                                Decoder::convert_scales(rows[1].scales)};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t upper[4], lower[4] = {};
      Decoder::decode(rows[0].codes[word], scales[0], word / 2, upper);
      if (kWhole) Decoder::decode(rows[1].codes[word], scales[1], word / 2, lower);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint4& b = x[word][tile];
        mma<kType>(sums[tile], {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
        mma<kType>(sums[tile], {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
      }
    }
  }

  __device__ void share_sums(const Job& panel, const Sums& sums, float4* warp_sums) const {
    if (threadIdx.x % 4 * 2 >= panel.tokens) return;
    float4* own = warp_sums + threadIdx.x / 32 * kAdders + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kPanelStages * kTokenTiles; ++i) {
      const float* four = sums[i % kPanelStages][i / kPanelStages];
      if (i % kPanelStages * 2 < panel.octets) own[32 * i] = {four[0], four[1], four[2], four[3]};
    }
  }

  // An adder's first row in a panel, and its first token. It also has the row 8 on, and the next
  // token.
  __device__ int adder_row() const { return threadIdx.x / 32 % kPanelStages * kStageRows + g; }
  __device__ int adder_token() const {
    return threadIdx.x / (32 * kPanelStages) * 8 + threadIdx.x % 4 * 2;
  }

  __device__ void add_and_store(const Job& panel, const float4* warp_sums) const {
    const int row = panel.row + adder_row(), token = adder_token();
    const int rows_left = min(panel.row + 8 * panel.octets, source.rows) - row;
    uint16_t* out = static_cast<uint16_t*>(p.out.data) +
                    output_index(p.out, panel.batch, panel.token + token, row >> p.gated);
    sync_threads(kSumsWritten, 32 * (layout.warps + 1));
    const float4* own = warp_sums + threadIdx.x;
    auto* received = reinterpret_cast<float4*>(shared + layout.received_offset()) + threadIdx.x;
    const bool active = token < panel.tokens && adder_row() < 8 * panel.octets;
    float4 total = {};
    if (active) {
#pragma unroll 8
      for (int warp = 0; warp < layout.warps; ++warp) total = total + own[warp * kAdders];
    }
    if (kCluster) total = header.inbox.sum_in_rank_0(received, kAdders, total, active);
    const RowEpilogue rows[2] = {header.factors[adder_row()], header.factors[adder_row() + 8]};
    const auto is_output = [&](int i) {
      return split_rank() == 0 && i / 2 * 8 < rows_left && token + i % 2 < panel.tokens;
    };
    const float sums[4] = {total.x, total.y, total.z, total.w};
    if (p.gated) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float own = rows[i / 2].apply(sums[i]);
        const float next_row = __shfl_down_sync(kWholeWarp, own, 4);
        const uint16_t bits = round_pair(p.out.type, silu_mul(own, next_row), 0);
        if (is_output(i) && g % 2 == 0)
          out[i % 2 * p.out.row_stride + i / 2 * 4 * p.out.column_stride] = bits;
      }
    } else if (p.beta == 0 && !p.token_scales.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint16_t bits = round_pair(p.out.type, rows[i / 2].apply(sums[i]), 0);
        if (is_output(i)) out[i % 2 * p.out.row_stride + i / 2 * 8 * p.out.column_stride] = bits;
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < 4; ++i, total = {total.y, total.z, total.w, 0}) {
        if (is_output(i))
          RowEpilogue(header.factors[adder_row() + i / 2 * 8])
              .store(p, panel.batch, panel.token + token + i % 2, row + i / 2 * 8, total.x);
      }
    }
  }

  template <bool kPrefetch, class Jobs>
  __device__ void run(Pipe weights, Pipe tokens, Jobs panels) const {
    if (kPrefetch) prefetch_start(source, panels.peek());
    if (kCluster)
      expect_sums(header.inbox,
                  ceil_div(panels.peek().octets, 2) * kStageRows * ceil_div(layout.tokens, 2) * 2);
    if (kCluster && layout.paired) cluster_wait();
    wait_for_earlier_kernels();
    for (int turn = 0; !panels.done(); ++turn) {
      const Job panel = panels.next();
      Sums sums = {};
#pragma unroll 1
      for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
        Tokens x;
        take_tokens(tokens, k, x);
#pragma unroll
        for (int stage = 0; stage < kPanelStages; ++stage) {
          if (2 * stage >= panel.octets) break;
          PackedChunk<2> rows[2];
          take_stage(source, weights, lane_k, rows);
          if (stage == kPanelStages - 1 && panel.octets < kPanelOctets) {
            multiply<false>(rows, x, sums[stage]);
          } else {
            multiply<true>(rows, x, sums[stage]);
          }
        }
      }
      header.sums_read.wait(turn % 2 ^ 1);
      auto* warp_sums = reinterpret_cast<float4*>(
          layout.sums_in_slot ? tokens.wait_until_free() : shared + layout.sums_offset());
      share_sums(panel, sums, warp_sums);
      if (warp_index() < kAdders / 32) {
        add_and_store(panel, warp_sums);
        header.sums_read.arrive();
      } else {
        arrive_at_barrier(kSumsWritten, 32 * (layout.warps + 1));
      }
    }
  }
};

// The whole kernel. `make_jobs` is called by every thread, and returns this CTA's walk over its
// Jobs.
template <FloatType kType, int kTokenTiles, bool kCluster, bool kPrefetch, class MakeJobs>
__device__ void multiply_tokens(const Source& source, const LinearParams& params,
                                const Layout& layout, uint8_t* shared, MakeJobs make_jobs) {
  auto& header = *reinterpret_cast<Header*>(shared);
  let_next_kernel_start();
  const Pipe weights = open_ring(source, header.weights, shared);
  header.tokens.init(layout.slots, 1, source.warps * (32 + layout.paired));
  const Pipe tokens(header.tokens, shared + sizeof(Header), layout.slot_bytes(), layout.slots);
  if (warp_index() == source.warps && elect_one())
    header.sums_read.init(32 * kPanelStages * kTokenTiles);
  if (warp_index() == 0 && threadIdx.x < 4) header.zeros[threadIdx.x] = {};
  if (kCluster) header.inbox.open();
  if (kCluster && layout.paired) cluster_arrive();
  const auto panels = make_jobs();
  __syncthreads();

  if (is_consumer(source)) {
    Consumer<kType, kTokenTiles, kCluster>{source, params, layout, shared, header}
        .template run<kPrefetch>(weights, tokens, panels);
  } else if (is_producer(source, 0)) {
    copy_codes(source, weights, panels);
  } else if (is_producer(source, 1)) {
    copy_scales(source, weights, panels);
  } else if (is_producer(source, 2)) {
    copy_tokens<kCluster>(source, params, layout, tokens, panels);
  } else {
    fetch_factors(params, header, source.warps, panels, ShuffledDecoder<kType>::kRescale);
  }
}

inline void check_tokens(int64_t tokens, const RingConfig& ring, int slots) {
  require(tokens >= 1 && tokens <= kMaxTokens && ring.warps >= kPanelStages * ceil_div(tokens, 8) &&
              slots >= 1 && slots <= kMaxSlots,
          "the ring takes up to 16 tokens, with at least four warps for every eight");
}

constexpr int kFactorThreads = 32;

}  // namespace nvfp4::ring
