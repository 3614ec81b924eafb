// How the matrix gets into the ring (ring.cuh). One warp brings codes by TMA, and one brings scales
// by cp.async, which takes both layouts and any row stride.
#pragma once

#include "sm90/ring/ring.cuh"

namespace nvfp4::ring {

// Called by the consumers, which have nothing else to do until earlier kernels finish. Memory
// delivers two or three stages in that time; the first loads would queue behind any more.
template <class Rows = AlignedRows>
__device__ void prefetch_start(const Source& source, const Panel& panel, int stages) {
  const Fp4Matrix& matrix = source.matrix;
  const int rows = min(min(8 * panel.octets, source.rows - panel.row), stages * kStageRows);
  const int slabs = rows <= kStageRows ? stages : 1, k_begin = source.k_begin();
  const int k = min(source.k_end(), k_begin + slabs * source.slab_k()) - k_begin;
  const bool linear = matrix.scale_layout == ScaleLayout::kLinear;
  const int step = linear ? 64 : 4, end = panel.row + rows;
  for (int place = panel.row + threadIdx.x / 4; place < end; place += 8 * source.warps) {
    const int row = Rows::row_at(source, place);
    const uint8_t* codes = code_row(matrix, panel.batch, row) + k_begin / 2;
    const int skew = Rows::kSkewed ? uintptr_t(codes) % 16 : 0;
    const int bytes = Rows::kSkewed ? (k / 2 + 8) & ~15 : k / 2;
    if (threadIdx.x % 4 == 0) prefetch_range(codes - skew, bytes);
    if (!linear && row % 8 != 0) continue;  // eight rows' blocked scales share their lines
    const uint8_t* scales = scale_row(matrix, panel.batch, row);
    for (int block = threadIdx.x % 4 * step; block < k / kBlockSize; block += 4 * step) {
      prefetch_to_l2(scales + scale_column(matrix, k_begin / kBlockSize + block));
    }
  }
}

// A stage's part of the matrix.
struct Tile {
  int batch;
  int row;
  int rows;  // 8 or 16
  int k;
};

// Calls fill(stage, tile) for this CTA's stages, in the order in which the consumers take them.
// Nothing is unrolled: code that runs for the first time runs slowly, and this starts the loads.
// TMA works in order. So that consumers can start sooner, the second stage waits until the other
// operand's producer arrives at `other_requested`, if there is one.
template <class Walk, class Fill>
__device__ void fill_stages(const Source& source, Pipe& pipe, Walk panels, Barrier* other_requested,
                            Fill fill) {
  WaitOnce wait(!source.early_loads);
  bool gives_way = other_requested && !source.early_loads;
  while (!panels.done()) {
    const Panel panel = panels.next();
#pragma unroll 1
    for (int k = source.k_begin(); k < source.k_end(); k += source.slab_k()) {
#pragma unroll 1
      for (int row = 0; row < 8 * panel.octets; row += kStageRows) {
        uint8_t* stage = pipe.wait_until_free();
        wait();
        pipe.keep_lead();
        fill(stage, Tile{panel.batch, panel.row + row, min(8 * panel.octets - row, kStageRows), k});
        if (gives_way) other_requested->wait(0);
        gives_way = false;
        pipe.advance();
      }
    }
  }
}

template <class Rows = AlignedRows, class Walk>
__device__ void copy_codes(const Source& source, Pipe pipe, const Walk& panels,
                           Barrier* other_requested = nullptr) {
  if (!elect_one()) return;
  prefetch_map(source.codes);
  fill_stages(source, pipe, panels, other_requested, [&](uint8_t* stage, const Tile& tile) {
    pipe.full_barrier().arrive_and_expect(tile.rows * source.code_pitch);
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += 8) {
      load_box(stage + kScaleBytes + row * source.code_pitch, source.codes,
               {tile.k / 2 / kWordBytes, Rows::row_at(source, tile.row + row), tile.batch},
               pipe.full_barrier(), source.eviction);
    }
  });
}

// Lane 4g + t copies every fourth piece of kPiece scales from rows g and g + 8. Scales past the
// matrix become zeros, so that no stale NaN meets the zeros that TMA puts there.
template <int kPiece, class Walk>
__device__ void copy_whole_pieces(const Source& source, Pipe pipe, const Walk& panels) {
  Fp4Matrix matrix = source.matrix;
  matrix.scale_layout = ScaleLayout::kLinear;  // a constant, so that the addressing folds
  const int lane_block = threadIdx.x % 4 * kPiece;
  fill_stages(source, pipe, panels, nullptr, [&](uint8_t* stage, const Tile& tile) {
    const int rows = min(tile.rows, source.rows - tile.row);
    const int blocks = min(source.k - tile.k, source.slab_k()) / kBlockSize;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const int row = 8 * octet + threadIdx.x % 32 / 4;
      const uint8_t* from = scale_row(matrix, tile.batch, tile.row + row) +
                            scale_column(matrix, tile.k / kBlockSize + lane_block);
      const int blocks_left = row < rows ? blocks - lane_block : 0;
#pragma unroll
      for (int block = 0; block < kMaxSlabK / kBlockSize; block += 4 * kPiece) {
        copy_async<kPiece>(stage + row * kScalePitch + lane_block + block, from + block,
                           block < blocks_left);
      }
    }
    pipe.full_barrier().arrive_after_copies();
  });
  wait_for_own_copies();
}

// The same for blocked scales, in pieces of four. Rows past the matrix get the layout's padding,
// which reaches only their own sums.
template <class Rows, class Walk>
__device__ void copy_blocked_scales(const Source& source, Pipe pipe, const Walk& panels) {
  Fp4Matrix matrix = source.matrix;
  matrix.scale_layout = ScaleLayout::kBlocked;
  const unsigned g = threadIdx.x % 32 / 4, lane_block = threadIdx.x % 4 * 4;
  fill_stages(source, pipe, panels, nullptr, [&](uint8_t* stage, const Tile& tile) {
    const int blocks_left =
        unsigned(min(source.k - tile.k, source.slab_k())) / kBlockSize - lane_block;
    const uint64_t offset =
        kBlockedRowStride * g +
        uint64_t(kBlockedQuadStride / 4) * (unsigned(tile.k) / kBlockSize + lane_block);
    const uint32_t to = shared_address(stage) + g * kScalePitch + lane_block;
#pragma unroll
    for (int row = 0; row < kStageRows; row += 8) {
      if (row > 0 && row >= tile.rows) break;
      const unsigned first = Rows::row_at(source, tile.row + row);
      const uint8_t* from = kept(scale_row(matrix, tile.batch, first) + offset);
#pragma unroll
      for (int block = 0; block < kMaxSlabK / kBlockSize; block += 16) {
        if (block == kMaxSlabK / kBlockSize / 2 && source.warps <= kMaxWarps / 2) break;
        copy_async<4>(to + row * kScalePitch + block, from + scale_column(matrix, block),
                      block < blocks_left);
      }
    }
    pipe.full_barrier().arrive_after_copies();
  });
  wait_for_own_copies();
}

// The same for rows that start or end within a piece. Each keeps its skew in shared memory.
template <int kPiece, ScaleLayout kLayout, class Walk>
__device__ void copy_loose_scales(const Source& source, Pipe pipe, const Walk& panels) {
  Fp4Matrix matrix = source.matrix;
  matrix.scale_layout = kLayout;
  const int lane_block = threadIdx.x % 4 * kPiece;
  const int skew = scale_skew<kPiece>(matrix, 0, threadIdx.x % 32 / 4);
  fill_stages(source, pipe, panels, nullptr, [&](uint8_t* stage, const Tile& tile) {
    const int rows = min(tile.rows, source.rows - tile.row);
    const int bytes = skew + min(source.k - tile.k, source.slab_k()) / kBlockSize - lane_block;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const int row = 8 * octet + threadIdx.x % 32 / 4, left = row < rows ? bytes : 0;
      const uint8_t* from = scale_row(matrix, tile.batch, tile.row + row) - skew +
                            scale_column(matrix, tile.k / kBlockSize + lane_block);
      const uint32_t to = shared_address(stage) + row * kScalePitch + lane_block;
#pragma unroll
      for (int block = 0; block < kScalePitch; block += 4 * kPiece) {
        if (block + lane_block >= kScalePitch) break;
        copy_part<kPiece>(to + block, from + scale_column(matrix, block),
                          max(min(left - block, kPiece), 0));
      }
    }
    pipe.full_barrier().arrive_after_copies();
  });
  wait_for_own_copies();
}

template <class Walk>
__device__ void copy_linear_scales(const Source& source, const Pipe& pipe, const Walk& panels) {
  if (source.wide_scales) {
    copy_whole_pieces<16>(source, pipe, panels);
  } else if (!source.loose_scales) {
    copy_whole_pieces<4>(source, pipe, panels);
  } else {
    copy_loose_scales<16, ScaleLayout::kLinear>(source, pipe, panels);
  }
}

template <class Walk>
__device__ void copy_scales(const Source& source, const Pipe& pipe, const Walk& panels) {
  if (source.matrix.scale_layout == ScaleLayout::kLinear) {
    copy_linear_scales(source, pipe, panels);
  } else if (!source.loose_scales) {
    copy_blocked_scales<AlignedRows>(source, pipe, panels);
  } else {
    copy_loose_scales<4, ScaleLayout::kBlocked>(source, pipe, panels);
  }
}

}  // namespace nvfp4::ring
