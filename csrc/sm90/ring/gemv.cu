// GEMV on the TMA ring.
//
// vector_ring.cuh divides the work. The kernel's own producer copies and dequantises the vector, a
// slab at a time. A consumer lane takes its 32 values of that, and uses them for up to eight rows.
#include "common/epilogue/values.cuh"
#include "sm90/ring/vector_ring.cuh"

namespace nvfp4::ring {
namespace {

constexpr int kPrefetchStages = 2;
constexpr int kVectorSlots = 2;
constexpr int kSlabsAhead = 3;  // of the vector, on their way while one is dequantised
constexpr int kChunkK = 32;
constexpr int kMostChunkBytes = 80;  // of a dequantised one, whose form the host does not know
constexpr int kSlabChunks = kMaxSlabK / kChunkK;
constexpr int kVectorSlotBytes = kSlabChunks * kMostChunkBytes;

// cp.async splits its requests unless it fills aligned lines. Every CTA sends them to the same
// slices of L2, so that would add up to a quarter to the time.
struct alignas(128) PackedSlab {
  uint4 codes[kSlabChunks];
  uint16_t scales[kSlabChunks];
};

struct Storage {
  PipeBarriers matrix_barriers;
  PipeBarriers vector_barriers;
  PipeBarriers sum_barriers;
  Inbox inbox;
  float2 received[kMaxSplits - 1][32];
  PackedSlab packed[kSlabsAhead + 1];
  alignas(128) uint8_t vector[kVectorSlots * kVectorSlotBytes];
  uint8_t sums[kSumSlots * kMaxWarps * kWarpSumBytes];
};

// A line of blocked scales serves four octets that are 32 rows apart. So in each whole band of 128
// rows the panels take those four one after another, and a CTA uses what it fetches.
struct WovenRows : AlignedRows {
  __device__ static int row_at(const Source& source, int place) {
    const int woven = (place & ~0x78) | (place << 2 & 0x60) | (place >> 2 & 0x18);
    return (place | 127) < source.rows ? woven : place;
  }
};

class Fp4Vector {
  using Chunk = VectorChunk<BlockDot, 2>;
  static_assert(sizeof(Chunk) <= kMostChunkBytes);

 public:
  // Called by the producer.
  __device__ static void dequantize(const PackedSlab& packed, Pipe& pipe) {
    auto* chunks = reinterpret_cast<Chunk*>(pipe.wait_until_free());
#pragma unroll
    for (int first = 0; first < kSlabChunks; first += 32) {
      const int own = first + threadIdx.x % 32;
      const uint4 codes = packed.codes[own];
      Chunk chunk;
      chunk.dequantize({{codes.x, codes.y, codes.z, codes.w}}, scale_pair(packed.scales[own]));
      chunks[own] = chunk;
    }
    pipe.full_barrier().arrive();
    pipe.advance();
  }

  __device__ Fp4Vector(Pipe& pipe, int)
      : chunk_(reinterpret_cast<const Chunk*>(pipe.wait_until_full())[lane_k() / kChunkK]) {
    pipe.release();
    pipe.advance();
  }

  template <bool kWhole>
  __device__ void accumulate(float2& sums, const PackedChunk<2> (&rows)[2]) const {
    chunk_.accumulate(sums.x, rows[0], scale_pair(rows[0].scales));
    if (kWhole) chunk_.accumulate(sums.y, rows[1], scale_pair(rows[1].scales));
  }

 private:
  Chunk chunk_;
};

__device__ void copy_slab(PackedSlab& slab, const Fp4Matrix& vector, int batch, int k, int size) {
  const int lane = threadIdx.x % 32;
  const uint8_t* codes = code_row(vector, batch, 0) + k / 2;
#pragma unroll
  for (int first = 0; first < kSlabChunks; first += 32) {
    const int own = first + lane;
    copy_async<16>(slab.codes + own, codes + own * kChunkK / 2, own * kChunkK < size);
  }
  const uint8_t* scales =
      scale_row(vector, batch, 0) + scale_column(vector, k / kBlockSize + 4 * lane);
  copy_async<4>(slab.scales + 2 * lane, scales, 2 * lane * kChunkK < size);
}

__device__ void produce_vector(const Source& source, const Fp4Matrix& vector, Storage& storage,
                               Pipe pipe, Panels panels) {
  int batch = panels.next().batch, k = source.k_begin();
  if (const int own_k = k + threadIdx.x % 32 * 64; own_k < source.k) {
    prefetch_to_l2(code_row(vector, batch, 0) + own_k / 2);
    prefetch_to_l2(scale_row(vector, batch, 0) + scale_column(vector, own_k / kBlockSize));
  }
  const auto packed = [&](unsigned turn) -> auto& {
    return storage.packed[turn % (kSlabsAhead + 1)];
  };
  WaitOnce wait;
  // A turn copies a slab, if one is left, and dequantises an earlier one.
#pragma unroll 1
  for (int copied = 0, dequantized = -kSlabsAhead; dequantized < copied; ++dequantized) {
    if (k < source.k_end()) {
      wait();
      copy_slab(packed(copied++), vector, batch, k, min(source.k - k, source.slab_k()));
      k += source.slab_k();
      if (k >= source.k_end() && !panels.done()) batch = panels.next().batch, k = source.k_begin();
    }
    commit_copies();
    if (dequantized < 0) continue;
    wait_for_committed_copies<kSlabsAhead>();
    __syncwarp();  // lanes dequantise scales that others copied
    Fp4Vector::dequantize(packed(dequantized), pipe);
    __syncwarp();
  }
}

template <bool kSplit, class Rows>
__device__ void store_panels(const Source& source, const ProductParams& p, Storage& storage,
                             Pipe sums, Panels panels) {
  wait_for_earlier_kernels();
  const float alpha = read_factor(p.alpha);
  while (!panels.done()) {
    const Panel panel = panels.next();
    const AdderRows rows(source, panel);
    const int row = Rows::row_at(source, rows.first);
    const float2 total = add_sums<kSplit>(source, sums, storage.inbox, storage.received[0]);
    if (rows.stored > 0) store_output(p.out, panel.batch, row, 0, alpha * total.x);
    if (rows.stored > 1) store_output(p.out, panel.batch, row + 1, 0, alpha * total.y);
  }
}

// The bound leaves registers for two CTAs of up to nine consumer warps, or for one of sixteen.
template <bool kSplit, bool kBlocked>
__global__ void __launch_bounds__(2 * 32 * (9 + kProducers))
    gemv_ring_kernel(const __grid_constant__ Source source,
                     const __grid_constant__ ProductParams params) {
  using Rows = std::conditional_t<kBlocked, WovenRows, AlignedRows>;
  extern __shared__ __align__(128) uint8_t shared[];
  auto& storage = *reinterpret_cast<Storage*>(shared);
  let_next_kernel_start();
  const Panels panels(source.partition);
  // Memory answers in any order, so a last stage that waits for the first lets that land sooner.
  const Pipe matrix = open_ring(source, storage.matrix_barriers, shared, source.stages - 1);
  storage.vector_barriers.init(kVectorSlots, 32, 32 * source.warps);
  const Pipe vectors(storage.vector_barriers, storage.vector, kVectorSlotBytes, kVectorSlots);
  open_sums(source, storage.sum_barriers);
  const Pipe sums = sums_pipe(source, storage.sum_barriers, storage.sums);
  if (kSplit) storage.inbox.open();
  __syncthreads();

  if (kSplit && !is_consumer(source)) cluster_wait();
  if (is_consumer(source)) {
    prefetch_start<Rows>(source, panels.peek(), kPrefetchStages);
    prefetch_factor(params.alpha);
    if (kSplit) expect_sums(storage.inbox, kPanelRows);
    multiply_panels<Fp4Vector>(source, matrix, vectors, sums, panels);
  } else if (is_producer(source, 0)) {
    copy_codes<Rows>(source, matrix, panels);
  } else if (is_producer(source, 1)) {
    if constexpr (kBlocked)
      copy_blocked_scales<Rows>(source, matrix, panels);
    else
      copy_linear_scales(source, matrix, panels);
  } else if (is_producer(source, 2)) {
    produce_vector(source, params.b, storage, vectors, panels);
  } else {
    store_panels<kSplit, Rows>(source, params, storage, sums, panels);
  }
}

template <bool kBlocked>
auto launcher_for(int splits) {
  return splits > 1 ? launch_dependent<gemv_ring_kernel<true, kBlocked>, Source, ProductParams>
                    : launch_dependent<gemv_ring_kernel<false, kBlocked>, Source, ProductParams>;
}

void launch_call(const ProductParams& p, const Call& call) {
  const auto [warps, stages, splits, workers] = call.config<4>();
  const RingConfig config{warps, stages, splits, workers};
  require(p.k % 64 == 0, "the GEMV on the TMA ring needs K to be a multiple of 64");
  require(aligned_to(16, p.b.codes, p.b.batch_stride) &&
              aligned_to(4, p.b.scales, p.b.scale_batch_stride),
          "the TMA ring needs the vector's codes aligned to 16 bytes and its scales to 4");
  const Launch launch = plan_launch(p.a, p.m, p.k, p.batches, config,
                                    partition_for(p.m, p.batches, config, false), sizeof(Storage));
  const auto launcher = p.a.scale_layout == ScaleLayout::kBlocked
                            ? launcher_for<true>(config.splits)
                            : launcher_for<false>(config.splits);
  launcher(launch.shape, call.stream, launch.source, p);
}

const Registered<ProductParams> kRegistered("ring", launch_call);

}  // namespace
}  // namespace nvfp4::ring
