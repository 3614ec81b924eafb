// The TMA ring: streams an NVFP4 matrix through shared memory, once, as it is stored.
#pragma once

#include <algorithm>
#include <climits>

#include "common/addressing.cuh"
#include "common/block_dot.cuh"
#include "common/device.h"
#include "common/math.h"
#include "common/pipe.cuh"

namespace nvfp4::ring {

constexpr int kConsumerWarps = 8;
constexpr int kConsumers = 32 * kConsumerWarps;
constexpr int kThreads = kConsumers + 64;
constexpr int kPanelOctets = 8;
constexpr int kPanelRows = 8 * kPanelOctets;

// A lane takes kChunks chunks of 32 values from each of its rows in a stage.
template <int kChunks>
struct alignas(128) Stage {
  static constexpr int kSlabK = kConsumerWarps * 4 * 32 * kChunks;
  static constexpr int kOctets = 4 / kChunks;

  uint8_t codes[8 * kOctets][kSlabK / 2];
  uint8_t scales[8 * kOctets][kSlabK / kBlockSize + 16];  // padded against bank conflicts

  // Where this consumer lane's chunk starts in a slab.
  __device__ static int lane_k(int chunk) {
    return ((chunk * kConsumerWarps + threadIdx.x / 32) * 4 + threadIdx.x % 4) * 32;
  }
};

struct Tuning {
  int stages, ctas, lead, chunks, trigger, flags;
};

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

template <int kChunks>
Source make_source(const Fp4Matrix& matrix, int64_t rows, int64_t k, int64_t batches, int stages) {
  require(k > 0 && k % 64 == 0 && k <= 1 << 30 && ceil_div(rows, 8) * batches <= INT_MAX / 8,
          "the TMA ring needs K to be a multiple of 64, and sizes that fit 32 bits");
  require(aligned_to(16, matrix.codes, matrix.row_stride, matrix.batch_stride) &&
              aligned_to(4, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride),
          "the TMA ring needs codes aligned to 16 bytes and scales to 4");
  const WordRows codes{matrix.codes, k / 2, rows, batches, matrix.row_stride, matrix.batch_stride};
  const bool wide_scales =
      matrix.scale_layout == ScaleLayout::kLinear &&
      aligned_to(16, matrix.scales, matrix.scale_row_stride, matrix.scale_batch_stride, k / 16);
  return {make_tensor_map(codes, Stage<kChunks>::kSlabK / 2, 8), matrix, int(rows), int(k), int(batches), stages,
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

  __device__ Panel next() {
    const Panel panel{batch_, 8 * octet_, min(min(left_, batch_octets_ - octet_), kPanelOctets)};
    left_ -= panel.octets;
    octet_ += panel.octets;
    if (octet_ == batch_octets_) {
      octet_ = 0;
      ++batch_;
    }
    return panel;
  }

 private:
  int batch_octets_;
  int left_;
  int batch_;
  int octet_;
};

// Called by the consumers, which have nothing else to do until earlier kernels finish.
__device__ inline void prefetch_start(const Source& source, const Panel& panel) {
  const Fp4Matrix& matrix = source.matrix;
  const int rows = min(8 * panel.octets, source.rows - panel.row);
  const int k = min(source.k, source.tuning.lead * 2048 / rows / 1024 * 1024);
  if (k == 0) return;
  const int row = threadIdx.x / 4;
  if (row >= rows) return;
  const uint8_t* codes = code_row(matrix, panel.batch, panel.row + row);
  if (source.tuning.flags & 4) {
    if (threadIdx.x % 4 == 0) prefetch_range(codes, k / 2);
  } else {
    for (int byte = threadIdx.x % 4 * 128; byte < k / 2; byte += 512) prefetch_to_l2(codes + byte);
  }
  const uint8_t* scales = scale_row(matrix, panel.batch, panel.row + row);
  const int step = matrix.scale_layout == ScaleLayout::kLinear ? 64 : 4;
  if (matrix.scale_layout == ScaleLayout::kLinear || row % 8 == 0)
  for (int block = threadIdx.x % 4 * step; block < k / kBlockSize; block += 4 * step) {
    prefetch_to_l2(scales + scale_column(matrix, block));
  }
}

// Lane 4g + t copies every fourth piece of kPiece scales, from row g of each octet.
template <int kChunks, int kPiece, int kQuadStride>
__device__ void produce_with(const Source& source, Pipe<Stage<kChunks>> pipe, Panels panels) {
  using Shape = Stage<kChunks>;
  const int lane_row = threadIdx.x % 32 / 4, lane_block = threadIdx.x % 4 * kPiece;
  const L2Policy policy = source.tuning.flags & 1 ? L2Policy::kEvictFirst : L2Policy::kNormal;
  while (!panels.done()) {
    const Panel panel = panels.next();
    const uint8_t* scales[kPanelOctets];
#pragma unroll
    for (int octet = 0; octet < kPanelOctets; ++octet) {
      const int row = min(panel.row + 8 * octet + lane_row, source.rows - 1);
      scales[octet] = scale_row(source.matrix, panel.batch, row) + lane_block / 4 * kQuadStride;
    }
    for (int k = 0; k < source.k; k += Shape::kSlabK) {
      const int blocks_left = (source.k - k) / kBlockSize - lane_block;
      if (source.tuning.trigger > 0 && panels.done() && (source.k - k) * panel.octets <= source.tuning.trigger * 4096) let_next_kernel_start();
#pragma unroll
      for (int first = 0; first < kPanelOctets; first += Shape::kOctets) {
        if (first >= panel.octets) break;
        Shape& stage = pipe.wait_until_free();
        if (elect_one()) {
          const int octets = min(panel.octets - first, Shape::kOctets);
          pipe.full_barrier().arrive_and_expect(octets * 8 * sizeof(stage.codes[0]));
#pragma unroll
          for (int i = 0; i < Shape::kOctets; ++i) {
            if (i >= octets) break;
            const BoxCorner corner{k / 2 / kWordBytes, panel.row + 8 * (first + i), panel.batch};
            load_box(stage.codes[8 * i], source.codes, corner, pipe.full_barrier(), policy);
          }
        }
#pragma unroll
        for (int i = 0; i < Shape::kOctets; ++i) {
          if (first + i >= panel.octets) break;
#pragma unroll
          for (int block = 0; block < Shape::kSlabK / kBlockSize; block += 4 * kPiece) {
            copy_async<kPiece>(&stage.scales[8 * i + lane_row][block + lane_block],
                               scales[first + i] + block / 4 * kQuadStride, block < blocks_left);
          }
          scales[first + i] += Shape::kSlabK / 64 * kQuadStride;
        }
        pipe.full_barrier().arrive_after_copies();
        pipe.advance();
      }
    }
  }
  let_next_kernel_start();
  wait_for_own_copies();
}

constexpr int kProducerArrivals = 32 + 1;  // each lane's scales, and the codes

template <int kChunks>
__device__ void produce(const Source& source, const Pipe<Stage<kChunks>>& pipe, const Panels& panels) {
  if (source.wide_scales) {
    produce_with<kChunks, 16, 4>(source, pipe, panels);
  } else if (source.matrix.scale_layout == ScaleLayout::kLinear) {
    produce_with<kChunks, 4, 4>(source, pipe, panels);
  } else {
    produce_with<kChunks, 4, 512>(source, pipe, panels);
  }
}

__device__ inline PackedChunk<2> read_chunk(const uint8_t* codes, const uint8_t* scales, int k) {
  const uint4 words = *reinterpret_cast<const uint4*>(codes + k / 2);
  return {{words.x, words.y, words.z, words.w},
          *reinterpret_cast<const uint16_t*>(scales + k / kBlockSize)};
}

// Moves this lane's part of the next stage into registers, and frees the stage. Octets that the
// stage lacks come back as noise.
template <int kChunks>
__device__ void take(Pipe<Stage<kChunks>>& pipe,
                     PackedChunk<2> (&rows)[Stage<kChunks>::kOctets][kChunks]) {
  const Stage<kChunks>& stage = pipe.wait_until_full();
#pragma unroll
  for (int octet = 0; octet < Stage<kChunks>::kOctets; ++octet) {
    const int row = 8 * octet + threadIdx.x % 32 / 4;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      rows[octet][chunk] = read_chunk(stage.codes[row], stage.scales[row], stage.lane_k(chunk));
    }
  }
  fence_async_proxy();
  pipe.release();
  pipe.advance();
}

}  // namespace nvfp4::ring
