// GEMV on the TMA ring.
//
// common/ring.cuh divides the work: a CTA owns panels of 64 rows, and each warp 128 k of every
// slab. A lane decodes its 32 values of the vector once a slab, and uses them for up to eight
// rows. At the end of a panel the eight warps' sums are added in a fixed order.
#include "sm90/gemv_ring.h"

#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "common/ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

// Two buffers in turn, so that one barrier a panel is enough.
using WarpSums = float[2][kConsumerWarps][kPanelRows];

__device__ PackedChunk<2> load_vector(const ProductParams& p, int batch, int slab_k) {
  PackedChunk<2> chunk{};
  const int k = slab_k + Reader<WarpSums>::lane_k();
  if (k < p.k) {
    load_and_keep(chunk.codes, code_row(p.b, batch, 0) + k / 2);
    chunk.scales = load_bytes<2>(scale_row(p.b, batch, 0) + scale_column(p.b, k / kBlockSize));
  }
  return chunk;
}

__device__ void store_panel(const ProductParams& p, const Panel& panel, float (&sums)[kPanelOctets],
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

__device__ void consume(const Source& source, const ProductParams& p, Storage<WarpSums>& storage,
                        Panels panels) {
  Reader<WarpSums> reader(storage, source.stages);
  if (source.tuning.flags & 2) let_next_kernel_start();
  if (source.tuning.flags & 4) {
    const int batch = panels.current().batch;
    for (int k = threadIdx.x * 64; k < source.k; k += kConsumers * 64) {
      prefetch_to_l2(code_row(p.b, batch, 0) + k / 2);
      prefetch_to_l2(scale_row(p.b, batch, 0) + scale_column(p.b, k / kBlockSize));
    }
  }
  wait_for_earlier_kernels();
  PackedChunk<2> next = load_vector(p, panels.current().batch, 0);
  const float alpha = read_factor(p.alpha);

  for (int turn = 0; !panels.done(); turn ^= 1) {
    const Panel panel = panels.current();
    panels.advance();
    float sums[kPanelOctets] = {};
    for (int k = 0; k < source.k; k += kSlabK) {
      VectorChunk<IntegerDot, 2> vector;
      vector.decode(next, scale_pair(next.scales));
      if (k + kSlabK < source.k) {
        next = load_vector(p, panel.batch, k + kSlabK);
      } else if (!panels.done()) {
        next = load_vector(p, panels.current().batch, 0);
      }
#pragma unroll
      for (int first = 0; first < kPanelOctets; first += kStageOctets) {
        if (first >= panel.octets) break;
        PackedChunk<2> rows[kStageOctets];
        reader.take(rows);
#pragma unroll
        for (int i = 0; i < kStageOctets; ++i) {
          if (i % 2 == 0 && first + i >= panel.octets) break;
          vector.accumulate(sums[first + i], rows[i], scale_pair(rows[i].scales));
        }
      }
    }
    store_panel(p, panel, sums, storage.scratch[turn], alpha);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    gemv_ring_kernel(const __grid_constant__ Source source,
                     const __grid_constant__ ProductParams params) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto& storage = *reinterpret_cast<Storage<WarpSums>*>(shared);
  storage.init(source.stages);
  const Panels panels(source.rows, source.batches);
  if (threadIdx.x >= kConsumers) {
    produce(source, storage, panels);
  } else {
    consume(source, params, storage, panels);
  }
}

}  // namespace

void gemv_ring(const ProductParams& p, const int64_t* t, cudaStream_t stream) {
  if (p.m == 0 || p.batches == 0) return;
  require(aligned_to(16, p.b.codes, p.b.batch_stride) &&
              aligned_to(2, p.b.scales, p.b.scale_batch_stride),
          "the TMA ring needs the vector's codes aligned to 16 bytes and its scales to 2");
  const Tuning tuning{int(t[0]), int(t[1]), int(t[2]), int(t[3]), int(t[4]), int(t[5])};
  Source source = make_source(p.a, p.m, p.k, p.batches, tuning.stages);
  source.tuning = tuning;
  const unsigned ctas = std::min<int64_t>(tuning.ctas * current_device().sm_count, ceil_div(p.m, 8) * p.batches);
  launch_dependent<gemv_ring_kernel>({ctas, kThreads, Storage<WarpSums>::bytes(source.stages)},
                                     stream, source, p);
}

}  // namespace nvfp4
