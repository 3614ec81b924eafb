// Few tokens on the TMA ring.
//
// sm90/ring/ring.cuh divides the weight: a CTA owns panels of up to 64 rows, and a warp 128 k of
// each slab. A stage is mma.sync's A operand, and up to two tiles of eight tokens are its B. The
// kernel's own producer copies the tokens a slab at a time, and a warp holds its part in registers
// for all the slab's stages. At the end of a panel every warp leaves its sums in shared memory. The
// first warps add them up in a fixed order, a slab later, when none has to be waited for. Every CTA
// reads all the tokens, which soon costs L2 more than the weight does, so pairs of CTAs can share
// those loads.
//
// Where a CTA has only one token, lone_token.cuh multiplies and adds instead.
#pragma once

#include "common/format/dequantizers.cuh"
#include "sm90/ring/lone_token.cuh"
#include "sm90/ring/skewed_rows.cuh"
#include "sm90/ring/token_producers.cuh"

namespace nvfp4::ring {

constexpr int kPrefetchStages = 2;  // the tokens queue behind them too

// For one token tile, this leaves registers for two CTAs of eight consumer warps.
template <int kTokenTiles>
constexpr int kThreadBound = kTokenTiles == 1 ? 2 * 32 * (8 + kProducers) : kMaxThreads;

// mma.sync's own: a lane's rows are 8 apart, and the next row is in the next quad.
struct AdderLayout : MmaLayout {
  static constexpr int kRowStep = 8, kGateLanes = 4;
};

template <FloatType kType, int kTokenTiles, bool kCluster>
struct Consumer {
  using Dequantizer = AnyOrderDequantizer<kType>;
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
  const int token_offsets[2] = {token_offset(0), token_offset(1)};

  __device__ int token_offset(int tile) const {
    return kept((8 * tile + g) * layout.pitch() + 2 * lane_k + in_second_half * kSkewBytes);
  }

  __device__ int own_k() const {
    const int warp = threadIdx.x / 32;
    if (!layout.skewed()) return warp * kWarpK + threadIdx.x % 4 * 32;
    // Swapping with the neighbouring warp keeps the two halves' codes in different banks.
    return (in_second_half * layout.warps + (warp ^ in_second_half)) * (kWarpK / 2) +
           threadIdx.x % 2 * 32;
  }

  __device__ void take_tokens(Pipe& pipe, int slab_k, int count, Tokens& x) const {
    const uint8_t* slot = pipe.wait_until_full();
    // Past K the slot is stale, and a NaN there would survive the weights' zeros.
    const bool valid = slab_k + lane_k < source.k;
    uint32_t loaded = 0;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint4* row =
          valid ? reinterpret_cast<const uint4*>(slot + token_offsets[tile]) : header.zeros;
      // Lanes that have no token would keep shared memory busy for up to four times as long.
      const bool has_token = tile + 1 < kTokenTiles || 8 * tile + g < count;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint4 values = {};
        if (has_token) values = row[word];
        x[word][tile] = Dequantizer::shuffle(values);
        loaded |= x[word][tile].x;
      }
    }
    pipe.empty_barrier_after(loaded).arrive();
    if (kCluster && layout.paired) arrive_in(blockIdx.x % 2 ^ 1, pipe.empty_barrier_after(loaded));
    pipe.advance();
  }

  template <bool kWhole>
  __device__ static void multiply(const PackedChunk<2> (&rows)[2], const Tokens& x,
                                  float (&sums)[kTokenTiles][4]) {
    const uint32_t scales[2] = {Dequantizer::convert_scales(rows[0].scales),
                                Dequantizer::convert_scales(rows[1].scales)};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t upper[4], lower[4] = {};
      Dequantizer::dequantize(rows[0].codes[word], scales[0], word / 2, upper);
      if (kWhole) Dequantizer::dequantize(rows[1].codes[word], scales[1], word / 2, lower);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const uint4& b = x[word][tile];
        mma<kType>(sums[tile], {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
        mma<kType>(sums[tile], {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
      }
    }
  }

  // Half a stage always has the last sums, so that its code stands only once.
  __device__ void multiply_slab(StageReader<>& weights, Pipe& tokens, int k, const Job& job,
                                Sums& sums) const {
    Tokens x;
    take_tokens(tokens, k, job.tokens, x);
    PackedChunk<2> rows[2];
#pragma unroll
    for (int stage = 0; stage < kPanelStages; ++stage) {
      if (stage >= job.octets / 2) break;
      weights.take(rows);
      multiply<true>(rows, x, sums[stage]);
    }
    if (job.octets % 2 == 0) return;
    weights.take(rows);
    multiply<false>(rows, x, sums[kPanelStages - 1]);
  }

  __device__ void share_sums(const Job& panel, const Sums& sums, float4* warp_sums) const {
    if (threadIdx.x % 4 * 2 >= panel.tokens) return;
    float4* own = warp_sums + threadIdx.x / 32 * kAdders + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kPanelStages * kTokenTiles; ++i) {
      const int stage = i % kPanelStages, whole = panel.octets / 2;
      const bool is_half = stage == kPanelStages - 1 && panel.octets % 2 == 1;
      const float* four = sums[stage][i / kPanelStages];
      if (stage < whole || is_half)
        own[32 * (is_half ? i - stage + whole : i)] = {four[0], four[1], four[2], four[3]};
    }
  }

  // An adder's first row in a panel, and its first token. It also has the row 8 on, and the next
  // token.
  __device__ int adder_row() const { return threadIdx.x / 32 % kPanelStages * kStageRows + g; }
  __device__ int adder_token() const {
    return threadIdx.x / (32 * kPanelStages) * 8 + threadIdx.x % 4 * 2;
  }

  __device__ void add_and_store(const Job& panel, int parity, const float4* warp_sums) const {
    const int row = panel.row + adder_row(), token = adder_token();
    const int rows_left = min(panel.row + 8 * panel.octets, source.rows) - row;
    const Corner corner{panel.batch, panel.token + token, row, split_rank() == 0 ? rows_left : 0,
                        panel.tokens - token};
    float sums[4];
    using Sums = Fragment<AdderLayout, 4>;
    const Sums::Scales scales(p.token_scales, corner.batch, corner.token, corner.token_end);
    Sums fragment(p, corner, sums, &scales);
    const bool is_plain = kept(!p.has_more_terms());
    header.sums_written.wait(parity);
    const float4* own = warp_sums + threadIdx.x;
    auto* received = reinterpret_cast<float4*>(shared + layout.received_offset()) + threadIdx.x;
    const bool active = token < panel.tokens && adder_row() < 8 * panel.octets;
    float4 total = {};
    if (active) {
#pragma unroll 8
      for (int warp = 0; warp < layout.warps; ++warp) total = total + own[warp * kAdders];
    }
    if (kCluster) total = header.inbox.sum_in_rank_0(received, kAdders, total, active);
    memcpy(sums, &total, sizeof(sums));
    const RowTerms first = header.terms[adder_row()], second = header.terms[adder_row() + 8];
    // The usual case goes first, since a jump over a pass misses the instruction cache.
    if (__builtin_expect(is_plain, true))
      return Fragment<AdderLayout, 4, Terms::kOfGroups>(p, corner, sums).store(first, second);
    fragment.store(first, second);
  }

  template <class Jobs>
  __device__ void run(const Pipe& stages, Pipe tokens, Jobs panels, bool prefetches) const {
    StageReader<> weights(source, stages, lane_k);
    if (prefetches) prefetch_start(source, panels.peek(), kPrefetchStages);
    if (kCluster)
      expect_sums(header.inbox,
                  ceil_div(panels.peek().octets, 2) * kStageRows * ceil_div(layout.tokens, 2) * 2);
    if (kCluster && layout.paired) cluster_wait();
    wait_for_earlier_kernels();
    if (panels.done()) return;
    Job panel = panels.next(), finished;
    float4* warp_sums;
    Sums sums = {};
    bool adding = false;
    // A turn takes a slab, if one is left, and then the finished panel's sums, if they wait.
#pragma unroll 1
    for (int k = source.k_begin(), parity = 1;;) {
      const bool more = k < source.k_end();
      if (more) {
        multiply_slab(weights, tokens, k, panel, sums);
        k += source.slab_k();
      }
      if (adding) {
        add_and_store(finished, parity, warp_sums);
        header.sums_read.arrive();
        adding = false;
      }
      if (!more) break;
      if (k < source.k_end()) continue;
      header.sums_read.wait(parity);
      parity ^= 1;
      warp_sums = reinterpret_cast<float4*>(layout.sums_in_slot ? tokens.wait_until_free()
                                                                : shared + layout.sums_offset());
      share_sums(panel, sums, warp_sums);
      header.sums_written.arrive();
      adding = warp_index() < kAdders / 32;
      finished = panel;
      if (panels.done()) continue;
      panel = panels.next();
      k = source.k_begin();
      memset(&sums, 0, sizeof(sums));
    }
  }
};

// Every thread of a kernel makes one, passes a barrier, and runs it.
// `Jobs` is a CTA's walk over its Jobs, which also has row_of_x(job, token), has_one_token(), and
// kMayHaveOneToken. Only one token may have SkewedRows.
template <FloatType kType, int kTokenTiles, class Jobs, bool kCluster = false,
          class Rows = AlignedRows>
class TokenRing {
 public:
  __device__ TokenRing(const Source& source, const Layout& layout, uint8_t* shared)
      : source_(source),
        layout_(layout),
        shared_(shared),
        header_(*reinterpret_cast<Header*>(shared)),
        weights_(open_ring(source, header_.weights, shared)),
        tokens_(header_.tokens, shared + sizeof(Header), layout.slot_bytes(), layout.slots) {
    header_.tokens.init(layout.slots, 1, 32 * source.warps * (1 + layout.paired));
    if (is_producer(source, 0) && elect_one()) header_.tokens_requested.init(1);
    if (is_producer(source, 1) && elect_one()) header_.sums_written.init(32 * (source.warps + 1));
    if (is_producer(source, 2) && elect_one())
      header_.sums_read.init(32 * kPanelStages * kTokenTiles);
    if (warp_index() == 0 && threadIdx.x < 4) header_.zeros[threadIdx.x] = {};
    if (Jobs::kMayHaveOneToken) open_sums(source, header_.lone_sums);
    if (kCluster) header_.inbox.open();
    if (kCluster && layout.paired) cluster_arrive();
  }

  __device__ void run(const LinearParams& p, const Jobs& jobs, bool prefetches = false) const {
    const bool is_lone = jobs.has_one_token();
    const Pipe sums = sums_pipe(source_, header_.lone_sums, shared_ + layout_.sums_offset());
    if (kCluster && !is_consumer(source_)) cluster_wait();
    if (is_consumer(source_) && is_lone) {
      if (prefetches) prefetch_start<Rows>(source_, jobs.peek(), kPrefetchStages);
      if (kCluster) expect_sums(header_.inbox, kPanelRows);
      multiply_panels<LoneToken<kType>, Rows>(source_, weights_, tokens_, sums, jobs);
    } else if (is_consumer(source_)) {
      Consumer<kType, kTokenTiles, kCluster>{source_, p, layout_, shared_, header_}.run(
          weights_, tokens_, jobs, prefetches);
    } else if (is_producer(source_, 0)) {
      if constexpr (Rows::kSkewed)
        copy_skewed_codes(source_, weights_, jobs, header_.tokens_requested);
      else
        copy_codes(source_, weights_, jobs, &header_.tokens_requested);
    } else if (is_producer(source_, 1)) {
      if constexpr (Rows::kSkewed)
        copy_skewed_scales(source_, weights_, jobs);
      else
        copy_scales(source_, weights_, jobs);
    } else if (is_producer(source_, 2)) {
      copy_tokens<kCluster>(source_, p, layout_, header_, tokens_, jobs);
    } else if (is_lone) {
      store_lone_token<kCluster>(source_, p, header_.inbox,
                                 reinterpret_cast<float2*>(shared_ + layout_.received_offset()),
                                 sums, jobs, LoneToken<kType>::kRescale);
    } else {
      fetch_row_terms(p, header_, jobs, AnyOrderDequantizer<kType>::kRescale);
    }
  }

 private:
  const Source& source_;
  const Layout& layout_;
  uint8_t* shared_;
  Header& header_;
  const Pipe weights_;
  const Pipe tokens_;
};

inline void check_tokens(int64_t tokens, const RingConfig& ring, int slots) {
  require(tokens >= 1 && tokens <= kMaxTokens && ring.warps >= kPanelStages * ceil_div(tokens, 8) &&
              slots >= 1 && slots <= kMaxSlots,
          "the ring takes up to 16 tokens, with at least four warps for every eight");
}

}  // namespace nvfp4::ring
