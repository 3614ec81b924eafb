// The wgmma kernels' producer warpgroup: a warp for x, one for codes, and two for scales.
#pragma once

#include "sm90a/tiles.cuh"

namespace nvfp4::sm90a {

constexpr int kScaleCopiers = 64;

__device__ inline void copy_tokens(const Tile& tile, int tile_tokens, Pipe& pipe, WaitOnce& wait) {
  prefetch_map(tile.problem->x);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; pipe.advance()) {
    uint8_t* slot = pipe.wait_until_free();
    pipe.full_barrier().arrive_and_expect(steps_per_slot(tile_tokens) *
                                          step_bytes(tile.problem->loaded_tokens));
    wait();
#pragma unroll
    for (int step = 0; step < steps_per_slot(tile_tokens); ++step, k += kStepK) {
      load_box(slot + step * step_bytes(tile_tokens), tile.problem->x,
               {k / (kWordBytes / 2), tile.token, tile.batch}, pipe.full_barrier());
    }
  }
}

__device__ inline void copy_codes(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  prefetch_map(tile.problem->codes);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    uint8_t* stage = pipe.wait_until_free();
    pipe.full_barrier().arrive_and_expect(sizeof(WeightStage::codes));
    wait();
    load_box(stage, tile.problem->codes, {k / 2 / kWordBytes, tile.row, tile.batch},
             pipe.full_barrier());
  }
}

// A thread copies two rows. Scales past K become zeros, so that no stale NaN meets TMA's zeros.
__device__ inline void copy_scales(const Tile& tile, Pipe& pipe, WaitOnce& wait) {
  const LinearParams& p = tile.problem->params;
  const int first_row = threadIdx.x % kScaleCopiers, k_extent = p.k;
  const int quad_stride = scale_quad_stride(p.weight);
  const bool wide = tile.problem->wide_scales;
  const uint8_t* from[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = min(tile.row + first_row + i * kScaleCopiers, int(p.n) - 1);
    from[i] =
        scale_row(p.weight, tile.batch, row) + scale_column(p.weight, tile.k_begin / kBlockSize);
  }
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, pipe.advance()) {
    auto& stage = *reinterpret_cast<WeightStage*>(pipe.wait_until_free());
    wait();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t* to = stage.scales[first_row + i * kScaleCopiers];
      if (wide) {
        copy_async<16>(to, from[i], true);
      } else {
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step) {
          copy_async<4>(to + step, from[i] + step * quad_stride, k + step * kStepK < k_extent);
        }
      }
      from[i] += kStageSteps * quad_stride;
    }
    pipe.full_barrier().arrive_after_copies();
  }
}

}  // namespace nvfp4::sm90a
