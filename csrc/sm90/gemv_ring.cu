// GEMV on the TMA ring.
//
// common/ring.cuh divides the work: a CTA owns panels of 64 rows, and each warp an eighth of every
// slab. One more warp copies the vector, a slab at a time. A lane decodes its part of that once,
// and uses it for up to eight rows. At the end of a panel the warps' sums are added in order.
#include "sm90/gemv_ring.h"

#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "common/ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

template <int kChunks>
struct Gemv {
  using Weights = Stage<kChunks>;
  static constexpr int kSlabK = Weights::kSlabK;
  static constexpr int kVectorSlots = 8 / kChunks;

struct VectorSlab {
  alignas(16) uint8_t codes[kSlabK / 2];
  uint8_t scales[kSlabK / kBlockSize];
};

// The stages follow this.
struct alignas(128) Storage {
  PipeBarriers weight_barriers, vector_barriers;
  VectorSlab vector[kVectorSlots];
  float warp_sums[2][kConsumerWarps][kPanelRows];  // two in turn, so one barrier a panel is enough
};

static __device__ void copy_vector(const ProductParams& p, Pipe<VectorSlab> pipe, Panels panels) {
  const int lane = threadIdx.x % 32;
  while (!panels.done()) {
    const int batch = panels.next().batch;
    const uint8_t* codes = code_row(p.b, batch, 0);
    const uint8_t* scales = scale_row(p.b, batch, 0);
    for (int slab_k = 0; slab_k < p.k; slab_k += kSlabK) {
      VectorSlab& slab = pipe.wait_until_free();
#pragma unroll
      for (int k = 32 * lane; k < kSlabK; k += 32 * 32) {
        copy_async<16>(&slab.codes[k / 2], codes + (slab_k + k) / 2, slab_k + k < p.k);
      }
#pragma unroll
      for (int k = 64 * lane; k < kSlabK; k += 64 * 32) {
        copy_async<4>(&slab.scales[k / kBlockSize],
                      scales + scale_column(p.b, (slab_k + k) / kBlockSize), slab_k + k < p.k);
      }
      pipe.full_barrier().arrive_after_copies();
      pipe.advance();
    }
  }
  wait_for_own_copies();
}

static __device__ void store_panel(const ProductParams& p, const Panel& panel, float (&sums)[kPanelOctets],
                            float (&warp_sums)[kConsumerWarps][kPanelRows], float alpha) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int octet = 0; octet < kPanelOctets; ++octet) {
    sums[octet] += __shfl_xor_sync(kWholeWarp, sums[octet], 1);
    sums[octet] += __shfl_xor_sync(kWholeWarp, sums[octet], 2);
    if (lane % 4 == 0) warp_sums[threadIdx.x / 32][8 * octet + lane / 4] = sums[octet];
  }
  sync_threads(1, kConsumers);
  const int row = threadIdx.x;
  if (row < 8 * panel.octets && panel.row + row < p.m) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) total += warp_sums[warp][row];
    store_output(p.out, panel.batch, panel.row + row, 0, alpha * total);
  }
}

static __device__ void consume(const ProductParams& p, Storage& storage, Pipe<Weights> weights,
                        Pipe<VectorSlab> vectors, Panels panels, int flags) {
  const float alpha = read_factor(p.alpha);
  for (int turn = 0; !panels.done(); turn ^= 1) {
    const Panel panel = panels.next();
    float sums[kPanelOctets] = {};
    for (int k = 0; k < int(p.k); k += kSlabK) {
      const VectorSlab& slab = vectors.wait_until_full();
      VectorChunk<IntegerDot, 2> vector[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const PackedChunk<2> packed = read_chunk(slab.codes, slab.scales, Weights::lane_k(chunk));
        vector[chunk].decode(packed, scale_pair(packed.scales));
      }
      vectors.release();
      vectors.advance();
#pragma unroll
      for (int first = 0; first < kPanelOctets; first += Weights::kOctets) {
        if (first >= panel.octets) break;
        PackedChunk<2> rows[Weights::kOctets][kChunks];
        take(weights, rows);
        if (flags & 8) continue;
#pragma unroll
        for (int i = 0; i < Weights::kOctets; ++i) {
#pragma unroll
          for (int chunk = 0; chunk < kChunks; ++chunk) {
            const PackedChunk<2>& row = rows[i][chunk];
            vector[chunk].accumulate(sums[first + i], row, scale_pair(row.scales));
          }
        }
      }
    }
    store_panel(p, panel, sums, storage.warp_sums[turn], alpha);
  }
}
};

template <int kChunks>
__global__ void __launch_bounds__(kThreads, kChunks == 4 ? 1 : 2)
    gemv_ring_kernel(const __grid_constant__ Source source,
                     const __grid_constant__ ProductParams params) {
  using G = Gemv<kChunks>;
  extern __shared__ __align__(128) uint8_t shared[];
  auto& storage = *reinterpret_cast<typename G::Storage*>(shared);
  if (source.tuning.trigger < 0) let_next_kernel_start();
  const Panels panels(source.rows, source.batches);
  if (threadIdx.x == kConsumers) asm volatile("prefetch.tensormap [%0];" ::"l"(&source.codes));
  storage.weight_barriers.init(kProducerArrivals, kConsumerWarps);
  storage.vector_barriers.init(32, kConsumerWarps);
  __syncthreads();
  const Pipe weights(storage.weight_barriers, reinterpret_cast<typename G::Weights*>(&storage + 1), source.stages);
  const Pipe vectors(storage.vector_barriers, storage.vector, G::kVectorSlots);
  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    prefetch_start(source, Panels(panels).next());
    wait_for_earlier_kernels();
    G::consume(params, storage, weights, vectors, panels, source.tuning.flags);
  } else if (warp == kConsumerWarps) {
    if (!(source.tuning.flags & 16)) wait_for_earlier_kernels();
    produce(source, weights, panels);
  } else {
    const int batch = Panels(panels).next().batch, k = threadIdx.x % 32 * 64;
    if (k < source.k) {
      prefetch_to_l2(code_row(params.b, batch, 0) + k / 2);
      prefetch_to_l2(scale_row(params.b, batch, 0) + scale_column(params.b, k / kBlockSize));
    }
    wait_for_earlier_kernels();
    G::copy_vector(params, vectors, panels);
  }
}

template <int kChunks>
void launch(const ProductParams& p, const Tuning& tuning, cudaStream_t stream) {
  Source source = make_source<kChunks>(p.a, p.m, p.k, p.batches, tuning.stages);
  source.tuning = tuning;
  const unsigned ctas = std::min<int64_t>(tuning.ctas * current_device().sm_count, ceil_div(p.m, 8) * p.batches);
  int bytes = sizeof(typename Gemv<kChunks>::Storage) + source.stages * sizeof(Stage<kChunks>);
  if (tuning.flags & 2) bytes = std::max(bytes, 228 * 1024 / (tuning.ctas + 1));
  launch_dependent<gemv_ring_kernel<kChunks>>({ctas, kThreads, bytes}, stream, source, p);
}

}  // namespace

void gemv_ring(const ProductParams& p, const int64_t* t, cudaStream_t stream) {
  if (p.m == 0 || p.batches == 0) return;
  require(aligned_to(16, p.b.codes, p.b.batch_stride) &&
              aligned_to(4, p.b.scales, p.b.scale_batch_stride),
          "the TMA ring needs the vector's codes aligned to 16 bytes and its scales to 4");
  const Tuning tuning{int(t[0]), int(t[1]), int(t[2]), int(t[3]), int(t[4]), int(t[5])};
  (tuning.chunks == 1 ? launch<1> : tuning.chunks == 2 ? launch<2> : launch<4>)(p, tuning, stream);
}

}  // namespace nvfp4
