// The wgmma kernels' producer warpgroup: a warp for x, one for codes, and two for scales.
// Those two also copy codes that TMA cannot, whose rows are aligned only to 8 bytes.
#pragma once

#include "sm90a/mainloop/tiles.cuh"

namespace nvfp4::sm90a {

constexpr int kScaleCopiers = 64;

// Called by one thread, and moves `k` past the slot, whose copies complete on its barrier of
// `copied`.
template <int kValueBytes>
__device__ void load_tokens(const Tile& tile, int& k, int tile_tokens, Pipe& pipe, Barrier* copied,
                            WaitOnce& wait) {
  uint8_t* slot = pipe.wait_until_free();
  copied[pipe.index()].arrive_and_expect(steps_per_slot(tile_tokens) *
                                         step_bytes(tile.problem->loaded_tokens));
  wait();
#pragma unroll
  for (int step = 0; step < steps_per_slot(tile_tokens); ++step, k += kStepK * 2 / kValueBytes) {
    load_box(slot + step * step_bytes(tile_tokens), tile.problem->x,
             {k / (kWordBytes / kValueBytes), tile.token, tile.batch}, copied[pipe.index()]);
  }
}

template <int kValueBytes>
__device__ void copy_tokens(const Tile& tile, int tile_tokens, Pipe& pipe, Barrier* copied,
                            WaitOnce& wait) {
  prefetch_map(tile.problem->x);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; pipe.advance())
    load_tokens<kValueBytes>(tile, k, tile_tokens, pipe, copied, wait);
}

// Called by one thread, once the pipe's slot is free.
template <bool kAligned, bool kMayPair>
__device__ void load_codes(const Tile& tile, int k, Pipe& pipe, WaitOnce& wait) {
  const Problem& problem = *tile.problem;
  const bool is_mapped = kAligned || problem.forms.maps_codes();
  const int bytes = kMayPair ? problem.code_bytes() : sizeof(WeightStage::codes);
  pipe.full_barrier().arrive_and_expect(is_mapped ? bytes : 0);
  const BoxCorner corner = problem.codes_at<kMayPair>(tile.batch, tile.row, k);
  wait();
  pipe.keep_lead();
  if (is_mapped)
    load_box(pipe.slot() + offsetof(WeightStage, codes), problem.codes, corner, pipe.full_barrier(),
             problem.eviction);
}

template <bool kAligned>
__device__ void copy_codes(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  if (kAligned || tile.problem->forms.wide_codes) prefetch_map(tile.problem->codes);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    pipe.wait_until_free();
    load_codes<kAligned, false>(tile, k, pipe, wait);
  }
}

// Sixteen threads copy a row, a block each, to where TMA's swizzle would put it.
template <int kCopiers>
__device__ void copy_narrow_codes(const Tile& tile, int k, WeightStage& stage) {
  constexpr int kRows = kCopiers / 16;
  const LinearParams& p = tile.problem->params;
  const int block = threadIdx.x % 16, first_row = threadIdx.x % kCopiers / 16;
  const int rows_left = k + block * kBlockSize < p.k ? int(p.n) - tile.row - first_row : 0;
  const uint8_t* from = code_row(p.weight, tile.batch, tile.row + first_row) + k / 2 + 8 * block;
  const uint32_t to =
      shared_address(&stage.codes[first_row][block / 2 ^ first_row]) + block % 2 * 8;
#pragma unroll 8
  for (int row = 0; row < kTileRows; row += kRows, from += kRows * p.weight.row_stride)
    copy_async<8>((to ^ row % 8 * 16) + row * sizeof(stage.codes[0]), from, row < rows_left);
}

struct ScaleRow {
  const uint8_t* from;
  int count;  // that are left in it
};

// A thread copies whole rows, kCopiers apart, and `row_of(i)` gives its i-th. Scales past K become
// zeros, so that no stale NaN meets TMA's zeros.
template <bool kAligned, int kCopiers, class RowOf>
__device__ void copy_scale_rows(CopyForms forms, WeightStage& stage, int quad_stride,
                                RowOf row_of) {
  const auto for_each_row = [&](int pitch, auto copy) {
    const uint32_t first = shared_address(stage.scales) + threadIdx.x % kCopiers * pitch;
#pragma unroll
    for (int i = 0; i < kTileRows / kCopiers; ++i) copy(first + i * kCopiers * pitch, row_of(i));
  };
  if (forms.wide_scales) {
    for_each_row(kScaleBytes,
                 [](uint32_t to, ScaleRow row) { copy_async<16>(to, row.from, row.count > 0); });
  } else if (kAligned || !forms.loose_scales) {
    for_each_row(kScaleBytes, [&](uint32_t to, ScaleRow row) {
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step)
        copy_async<4>(to + 4 * step, row.from + step * quad_stride, 4 * step < row.count);
    });
  } else if (forms.skewed_scales) {
    for_each_row(kSkewedScaleBytes, [](uint32_t to, ScaleRow row) {
      const int skew = uintptr_t(row.from) % 8;
      const int bytes = row.count > 0 ? skew + min(row.count, kScaleBytes) : 0;
#pragma unroll
      for (int at = 0; at < kSkewedScaleBytes; at += 8)
        copy_part<8>(to + at, row.from - skew + at, max(min(bytes - at, 8), 0));
    });
  } else {
    for_each_row(kScaleBytes, [&](uint32_t to, ScaleRow row) {
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        copy_part<4>(to + 4 * step, row.from + step * quad_stride,
                     max(min(row.count - 4 * step, 4), 0));
      }
    });
  }
}

template <bool kAligned, int kCopiers>
__device__ void copy_scales(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  const LinearParams& p = tile.problem->params;
  const int first_row = tile.row + threadIdx.x % kCopiers, rows = int(p.n) - first_row;
  const int quad_stride = scale_quad_stride(p.weight), k_extent = p.k;
  const CopyForms forms = tile.problem->forms;
  const uint8_t* from = scale_row(p.weight, tile.batch, first_row) +
                        scale_column(p.weight, tile.k_begin / kBlockSize);
  const int64_t to_next_row = scale_row(p.weight, 0, kCopiers) - p.weight.scales;
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    auto& stage = *reinterpret_cast<WeightStage*>(pipe.wait_until_free());
    wait();
    pipe.keep_lead();
    const int count = unsigned(k_extent - k) / kBlockSize;
    copy_scale_rows<kAligned, kCopiers>(forms, stage, quad_stride, [&](int i) {
      return ScaleRow{from + i * to_next_row, i * kCopiers < rows ? count : 0};
    });
    from += kStageSteps * quad_stride;
    if (!kAligned && !forms.maps_codes()) copy_narrow_codes<kCopiers>(tile, k, stage);
    pipe.full_barrier().arrive_after_copies();
  }
}

}  // namespace nvfp4::sm90a
