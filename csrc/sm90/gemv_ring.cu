// GEMV on the TMA ring.
//
// common/ring.cuh divides the matrix: a CTA owns panels of up to 64 rows, and a warp 128 k of each
// slab. The kernel's own producer copies the vector, a slab at a time. A lane decodes its 32 values
// of that once, and uses them for up to eight rows. At the end of a panel the lanes' sums meet in
// shared memory, in a fixed order.
#include "sm90/gemv_ring.h"

#include "common/epilogue.cuh"
#include "common/ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

constexpr int kPrefetchStages = 3;
constexpr int kVectorSlots = 4;
constexpr int kVectorCodeBytes = kMaxSlabK / 2;  // a slot's scales follow its codes
constexpr int kVectorSlotBytes = kVectorCodeBytes + kMaxSlabK / kBlockSize;

using LaneSums = float[kPanelOctets][32 * kMaxWarps];

struct Storage {
  PipeBarriers matrix_barriers;
  PipeBarriers vector_barriers;
  Inbox inbox;
  float received[kMaxSplits - 1][kPanelRows];
  alignas(128) uint8_t vector[kVectorSlots * kVectorSlotBytes];
  LaneSums sums[2];  // in turn, so that one barrier a panel is enough
};

__device__ void copy_vector(const Source& source, const Fp4Matrix& vector, Pipe pipe,
                            Panels panels) {
  const int lane = threadIdx.x % 32;
  if (const int k = source.k_begin() + 64 * lane; k < source.k) {
    prefetch_to_l2(code_row(vector, panels.peek().batch, 0) + k / 2);
    prefetch_to_l2(scale_row(vector, panels.peek().batch, 0) +
                   scale_column(vector, k / kBlockSize));
  }
  WaitOnce wait;
  while (!panels.done()) {
    const int batch = panels.next().batch;
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const uint8_t* codes = code_row(vector, batch, 0) + k / 2 + 32 * lane;
      const uint8_t* scales = scale_row(vector, batch, 0) + scale_column(vector, k / 16 + 4 * lane);
      const bool valid = 64 * lane < min(source.k - k, source.slab_k());
      uint8_t* slot = pipe.wait_until_free();
      wait();
      copy_async<16>(slot + 32 * lane, codes, valid);
      copy_async<16>(slot + 32 * lane + 16, codes + 16, valid);
      copy_async<4>(slot + kVectorCodeBytes + 4 * lane, scales, valid);
      pipe.full_barrier().arrive_after_copies();
      pipe.advance();
    }
  }
  wait_for_own_copies();
}

// A warp adds up an octet: lane 8i + g takes row g from every fourth warp, starting at warp i.
template <bool kSplit>
__device__ void store_panel(const Source& source, const OutputMatrix& out, const Panel& panel,
                            const LaneSums& sums, float alpha, Storage& storage) {
  const int lane = threadIdx.x % 32;
  for (int octet = warp_index(); octet < panel.octets; octet += source.warps) {
    float total = 0;
#pragma unroll
    for (int first = 0; first < kMaxWarps; first += 4) {
      if (first + lane / 8 >= source.warps) break;
      const float4 quad = *reinterpret_cast<const float4*>(&sums[octet][32 * first + 4 * lane]);
      total += (quad.x + quad.y) + (quad.z + quad.w);
    }
    total += __shfl_xor_sync(kWholeWarp, total, 8);
    total += __shfl_xor_sync(kWholeWarp, total, 16);
    const int row = 8 * octet + lane % 8;
    if (kSplit)
      total = storage.inbox.sum_in_rank_0(&storage.received[0][row], kPanelRows, total, lane < 8);
    if (split_rank() == 0 && lane < 8 && panel.row + row < source.rows) {
      store_output(out, panel.batch, panel.row + row, 0, alpha * total);
    }
  }
}

template <bool kSplit>
__device__ void consume(const Source& source, const ProductParams& p, Storage& storage, Pipe stages,
                        Pipe vectors, Panels panels) {
  // With an even number of warps all rows start in one bank. Odd rows then swap with the
  // neighbouring warp, which avoids the conflict.
  const int swap = source.warps % 2 == 0 && threadIdx.x / 4 % 2 == 1;
  const int lane_k = (threadIdx.x / 32 ^ swap) * kWarpK + threadIdx.x % 4 * 32;
  StageReader matrix(source, stages, lane_k);
  prefetch_start(source, panels.peek(), kPrefetchStages);
  prefetch_factor(p.alpha);
  if (kSplit) expect_sums(storage.inbox, 8 * panels.peek().octets);
  wait_for_earlier_kernels();
  const float alpha = read_factor(p.alpha);

  for (int turn = 0; !panels.done(); turn ^= 1) {
    const Panel panel = panels.next();
    float sums[kPanelOctets] = {};
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
      const uint8_t* slot = vectors.wait_until_full();
      const PackedChunk<2> packed =
          read_chunk(slot + lane_k / 2, slot + kVectorCodeBytes + lane_k / kBlockSize);
      VectorChunk<BlockDot, 2> vector;
      vector.decode(packed, scale_pair(packed.scales));
      vectors.release();
      vectors.advance();
#pragma unroll
      for (int octet = 0; octet < kPanelOctets; octet += 2) {
        if (octet >= panel.octets) break;
        PackedChunk<2> rows[2];
        matrix.take(rows);
        vector.accumulate(sums[octet], rows[0], scale_pair(rows[0].scales));
        if (octet + 1 >= panel.octets) break;
        vector.accumulate(sums[octet + 1], rows[1], scale_pair(rows[1].scales));
      }
    }
#pragma unroll
    for (int octet = 0; octet < kPanelOctets; ++octet) {
      storage.sums[turn][octet][threadIdx.x] = sums[octet];
    }
    sync_threads(1, 32 * source.warps);
    store_panel<kSplit>(source, p.out, panel, storage.sums[turn], alpha, storage);
  }
}

// The bound leaves registers for two CTAs of up to nine consumer warps, or for one of sixteen.
template <bool kSplit>
__global__ void __launch_bounds__(2 * 32 * (9 + 3))
    gemv_ring_kernel(const __grid_constant__ Source source,
                     const __grid_constant__ ProductParams params) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  let_next_kernel_start();
  const Panels panels(source.partition);
  const Pipe matrix = open_ring(source, storage.matrix_barriers, shared);
  storage.vector_barriers.init(kVectorSlots, 32, 32 * source.warps);
  const Pipe vectors(storage.vector_barriers, storage.vector, kVectorSlotBytes, kVectorSlots);
  if (kSplit) storage.inbox.open();
  __syncthreads();

  if (kSplit && !is_consumer(source)) cluster_wait();
  if (is_consumer(source)) {
    consume<kSplit>(source, params, storage, matrix, vectors, panels);
  } else if (is_producer(source, 0)) {
    copy_codes(source, matrix, panels);
  } else if (is_producer(source, 1)) {
    copy_scales(source, matrix, panels);
  } else {
    copy_vector(source, params.b, vectors, panels);
  }
}

}  // namespace

void gemv_ring(const ProductParams& p, const RingConfig& config, cudaStream_t stream) {
  if (p.m == 0 || p.batches == 0) return;
  require(p.k % 64 == 0, "the GEMV on the TMA ring needs K to be a multiple of 64");
  require(aligned_to(16, p.b.codes, p.b.batch_stride) &&
              aligned_to(4, p.b.scales, p.b.scale_batch_stride),
          "the TMA ring needs the vector's codes aligned to 16 bytes and its scales to 4");
  const Launch launch = plan_launch(p.a, p.m, p.k, p.batches, config,
                                    partition_for(p.m, p.batches, config, false), sizeof(Storage));
  if (config.splits > 1) {
    launch_dependent<gemv_ring_kernel<true>>(launch.shape, stream, launch.source, p);
  } else {
    launch_dependent<gemv_ring_kernel<false>>(launch.shape, stream, launch.source, p);
  }
}

static void launch_call(const ProductParams& p, const Call& call) {
  const auto [warps, stages, splits, workers] = call.config<4>();
  gemv_ring(p, {warps, stages, splits, workers}, call.stream);
}
const Registered<ProductParams> kRegistered("ring", launch_call);

}  // namespace nvfp4
