// The TMA ring: streams an NVFP4 matrix through shared memory, once, as it is stored.
//
// Rows are dealt out to persistent CTAs in octets. A CTA cuts its share into panels of up to 64
// rows of one batch, and walks each panel along K in slabs of 1,024. A slab of a panel is one or
// two stages of 32 rows. One producer warp fills the stages: codes by TMA, and scales by cp.async,
// which takes both layouts and any row stride. Each of eight consumer warps owns 128 k of every
// stage; its lane 4g + t reads 32 of them from row g of each octet.
#pragma once

#include <algorithm>
#include <climits>

#include "common/addressing.cuh"
#include "common/block_dot.cuh"
#include "common/device.h"
#include "common/math.h"
#include "common/tma.cuh"

namespace nvfp4::ring {

constexpr int kConsumerWarps = 8;
constexpr int kConsumers = 32 * kConsumerWarps;
constexpr int kThreads = kConsumers + 32;
constexpr int kWarpK = 128;
constexpr int kSlabK = kConsumerWarps * kWarpK;
constexpr int kStageOctets = 4;
constexpr int kPanelStages = 2;
constexpr int kPanelOctets = kPanelStages * kStageOctets;
constexpr int kPanelRows = 8 * kPanelOctets;
constexpr int kMaxStages = 12;

struct alignas(128) Stage {
  uint8_t codes[8 * kStageOctets][kSlabK / 2];
  uint8_t scales[8 * kStageOctets][kSlabK / kBlockSize + 16];  // padded against bank conflicts
};

struct Tuning {
  int stages, ctas, lead, ahead, trigger, flags;
};

// The matrix, and how the grid shares it.
struct Source {
  CUtensorMap codes;
  Fp4Matrix matrix;
  int rows;
  int k;
  int batches;
  int stages;
  bool wide_scales;  // 16 scales of a row can be copied at once
  Tuning tuning;
};

inline Source make_source(const Fp4Matrix& matrix, int64_t rows, int64_t k, int64_t batches,
                          int stages) {
  require(k % 64 == 0 && k <= INT_MAX / 2 && ceil_div(rows, 8) * batches <= INT_MAX / 8,
          "the TMA ring needs K to be a multiple of 64, and sizes that fit 32 bits");
  require(aligned_to(16, matrix.codes, matrix.row_stride, matrix.batch_stride) &&
              aligned_to(4, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride),
          "the TMA ring needs codes aligned to 16 bytes and scales to 4");
  const WordRows codes{matrix.codes,      k / 2, rows, batches,
                       matrix.row_stride, matrix.batch_stride};
  const bool wide_scales =
      matrix.scale_layout == ScaleLayout::kLinear &&
      aligned_to(16, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride, k / 16);
  return {make_tensor_map(codes, kSlabK / 2, 8), matrix, int(rows), int(k), int(batches), stages,
          wide_scales};
}

// Up to 64 rows of one batch.
struct Panel {
  int batch;
  int row;
  int octets;
};

// Walks this CTA's panels.
class Panels {
 public:
  __device__ Panels(int rows, int batches) : batch_octets_(ceil_div(rows, 8)) {
    const unsigned total = batch_octets_ * batches;
    const unsigned share = total / gridDim.x, extra = total % gridDim.x;
    const unsigned first = blockIdx.x * share + min(blockIdx.x, extra);
    left_ = share + (blockIdx.x < extra);
    batch_ = first / batch_octets_;
    octet_ = first % batch_octets_;
  }

  __device__ bool done() const { return left_ == 0; }
  __device__ int left() const { return left_; }

  __device__ Panel current() const {
    return {batch_, 8 * octet_, min(min(left_, batch_octets_ - octet_), kPanelOctets)};
  }

  __device__ void advance() {
    const int octets = current().octets;
    left_ -= octets;
    octet_ += octets;
    if (octet_ == batch_octets_) {
      octet_ = 0;
      ++batch_;
    }
  }

 private:
  int batch_octets_;
  int left_;
  int batch_;
  int octet_;
};

// Walks this CTA's stages, in the order in which the consumers take them.
struct StageCursor {
  Panels panels;
  int k = 0;
  int first_octet = 0;

  __device__ int row() const { return panels.current().row + 8 * first_octet; }
  __device__ int octets() const { return min(panels.current().octets - first_octet, kStageOctets); }

  __device__ void advance(int k_extent) {
    first_octet += kStageOctets;
    if (first_octet < panels.current().octets) return;
    first_octet = 0;
    k += kSlabK;
    if (k < k_extent) return;
    k = 0;
    panels.advance();
  }
};

struct alignas(128) Barriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
};

// The ring's shared memory: the barriers, the kernel's own `Scratch`, and then the stages.
template <class Scratch>
struct Storage {
  Barriers barriers;
  alignas(128) Scratch scratch;

  __device__ Stage* stages() { return reinterpret_cast<Stage*>(this + 1); }
  static int bytes(int stages) { return sizeof(Storage) + stages * sizeof(Stage); }

  __device__ void init(int stages) {
    if (threadIdx.x < stages) {
      barriers.full[threadIdx.x].init(32 + 1);  // each lane's scales, and the codes
      barriers.empty[threadIdx.x].init(kConsumerWarps);
      fence_async_proxy();
    }
    __syncthreads();
  }
};

// Calls visit(row in the stage, byte in its slab, address, whether it exists) for each piece of
// kBytes scales that this lane is responsible for.
template <int kBytes, class Visit>
__device__ void visit_scales(const Source& source, const StageCursor& at, Visit visit) {
  const int lane = threadIdx.x % 32;
  const int first_block = at.k / kBlockSize + lane % 4 * kBytes;
  const int step = kBytes * scale_quad_stride(source.matrix);
  const int64_t column = scale_column(source.matrix, first_block);
  const int octets = at.octets();
#pragma unroll
  for (int octet = 0; octet < kStageOctets; ++octet) {
    if (octet >= octets) break;
    const int row = 8 * octet + lane / 4;
    const uint8_t* start =
        scale_row(source.matrix, at.panels.current().batch, min(at.row() + row, source.rows - 1));
#pragma unroll
    for (int i = 0; i < kSlabK / kBlockSize / (4 * kBytes); ++i) {
      const bool valid = first_block + 4 * kBytes * i < source.k / kBlockSize;
      visit(row, (4 * i + lane % 4) * kBytes, valid ? start + column + i * step : start, valid);
    }
  }
}

__device__ inline BoxCorner corner_of(const StageCursor& at, int octet) {
  return {at.k / 8, at.row() + 8 * octet, at.panels.current().batch};
}

__device__ inline void prefetch_stage(const Source& source, const StageCursor& at) {
  if (elect_one()) {
    for (int octet = 0; octet < at.octets(); ++octet) {
      prefetch_box(source.codes, corner_of(at, octet));
    }
  }
  const auto prefetch = [](int, int, const uint8_t* address, bool) { prefetch_to_l2(address); };
  if (source.tuning.flags & 8) return;
  if (source.matrix.scale_layout == ScaleLayout::kLinear) {
    visit_scales<16>(source, at, prefetch);
  } else {
    visit_scales<4>(source, at, prefetch);
  }
}

template <int kBytes>
__device__ void load_scales(const Source& source, const StageCursor& at, Stage& stage) {
  visit_scales<kBytes>(source, at, [&](int row, int byte, const uint8_t* address, bool valid) {
    copy_async<kBytes>(&stage.scales[row][byte], address, valid);
  });
}

__device__ inline void load_stage(const Source& source, const StageCursor& at, Stage& stage,
                                  Barrier& full) {
  if (elect_one()) {
    full.arrive_and_expect(at.octets() * 8 * sizeof(stage.codes[0]));
    for (int octet = 0; octet < at.octets(); ++octet) {
      load_box(stage.codes[8 * octet], source.codes, corner_of(at, octet), full,
               source.tuning.flags & 1 ? L2Policy::kEvictFirst : L2Policy::kNormal);
    }
  }
  if (source.wide_scales) {
    load_scales<16>(source, at, stage);
  } else {
    load_scales<4>(source, at, stage);
  }
  full.arrive_after_copies();
}

// The producer warp's whole life.
template <class Scratch>
__device__ void produce(const Source& source, Storage<Scratch>& storage, const Panels& panels) {
  const Tuning& tuning = source.tuning;
  StageCursor loads{panels}, prefetches{panels};
  int distance = 0;
  if (tuning.trigger < 0) let_next_kernel_start();
  for (; distance < tuning.lead && !prefetches.panels.done(); ++distance) {
    prefetch_stage(source, prefetches);
    prefetches.advance(source.k);
  }
  wait_for_earlier_kernels();

  for (RingPosition position; !loads.panels.done(); position.advance(source.stages)) {
    if (tuning.trigger > 0 && loads.panels.left() <= kPanelOctets &&
        (source.k - loads.k) / 256 * loads.panels.left() <= 16 * tuning.trigger) {
      let_next_kernel_start();
    }
    storage.barriers.empty[position.slot].wait(position.parity ^ 1);
    load_stage(source, loads, storage.stages()[position.slot],
               storage.barriers.full[position.slot]);
    loads.advance(source.k);
    if (tuning.ahead && --distance < tuning.ahead && !prefetches.panels.done()) {
      prefetch_stage(source, prefetches);
      prefetches.advance(source.k);
      ++distance;
    }
  }
  let_next_kernel_start();
  // Copies must not outlive the threads that issued them.
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A consumer lane's end of the ring.
template <class Scratch>
class Reader {
 public:
  __device__ Reader(Storage<Scratch>& storage, int stages) : storage_(storage), stages_(stages) {}

  // Where this lane's 32 values start in a slab.
  __device__ static int lane_k() { return threadIdx.x / 32 * kWarpK + threadIdx.x % 4 * 32; }

  // Moves this lane's part of the next stage into registers, and frees the stage. Octets that the
  // stage lacks come back as noise.
  __device__ void take(PackedChunk<2> (&rows)[kStageOctets]) {
    storage_.barriers.full[position_.slot].wait(position_.parity);
    const Stage& stage = storage_.stages()[position_.slot];
#pragma unroll
    for (int octet = 0; octet < kStageOctets; ++octet) {
      const int row = 8 * octet + threadIdx.x % 32 / 4;
      const uint4 codes = *reinterpret_cast<const uint4*>(&stage.codes[row][lane_k() / 2]);
      rows[octet] = {{codes.x, codes.y, codes.z, codes.w},
                     *reinterpret_cast<const uint16_t*>(&stage.scales[row][lane_k() / kBlockSize])};
    }
    // Without the fence, TMA may refill the stage before these reads have happened.
    fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0) storage_.barriers.empty[position_.slot].arrive();
    position_.advance(stages_);
  }

 private:
  Storage<Scratch>& storage_;
  int stages_;
  RingPosition position_;
};

}  // namespace nvfp4::ring
