// How the ring reads a matrix whose K is an odd multiple of 16.
//
// Its rows of codes may start 8 bytes past what TMA needs, and their scales at any byte. Each row
// is copied from the aligned address before it, and keeps that skew in shared memory. Rows that are
// eight apart are skewed alike, so a lane's skews never change. There is only one batch.
#pragma once

#include "sm90/ring/copies.cuh"

namespace nvfp4::ring {

struct SkewedRows : AlignedRows {
  static constexpr bool kSkewed = true;
  static constexpr int kScalePiece = 8;

  __device__ static int skew_of_codes(const Source& source, int row) {
    return uintptr_t(code_row(source.matrix, 0, row)) % 16;
  }

  __device__ static int skew_of_scales(const Source& source, int row) {
    return scale_skew<kScalePiece>(source.matrix, 0, row);
  }

  __device__ static PackedChunk<2> read(const uint8_t* codes, const uint8_t* scales) {
    const auto* blocks = reinterpret_cast<const uint2*>(codes);
    const uint2 first = blocks[0], second = blocks[1];
    return {{first.x, first.y, second.x, second.y}, prmt(scales[0], scales[1], 0x1140)};
  }
};

// Past the matrix the codes are stale, but every code is finite, and their scales are zeros.
template <class Walk>
__device__ void copy_skewed_codes(const Source& source, Pipe pipe, const Walk& panels,
                                  Barrier& other_requested) {
  if (!elect_one()) return;
  const int skews[2] = {SkewedRows::skew_of_codes(source, 0), SkewedRows::skew_of_codes(source, 1)};
  fill_stages(source, pipe, panels, &other_requested, [&](uint8_t* stage, const Tile& tile) {
    const int pairs = min(tile.rows, source.rows - tile.row) / 2;
    const int bytes = min(source.k - tile.k, source.slab_k()) / 2;
    const int sizes[2] = {(skews[0] + bytes + 15) & ~15, (skews[1] + bytes + 15) & ~15};
    pipe.full_barrier().arrive_and_expect(pairs * (sizes[0] + sizes[1]));
    const uint8_t* from = code_row(source.matrix, 0, tile.row) + tile.k / 2;
    uint8_t* to = stage + kScaleBytes;
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair) {
#pragma unroll
      for (int i = 0; i < 2; ++i, from += source.matrix.row_stride, to += source.code_pitch)
        load_range(to, from - skews[i], sizes[i], pipe.full_barrier());
    }
  });
}

template <class Walk>
__device__ void copy_skewed_scales(const Source& source, Pipe pipe, const Walk& panels) {
  if (source.matrix.scale_layout == ScaleLayout::kLinear) {
    copy_loose_scales<SkewedRows::kScalePiece, ScaleLayout::kLinear>(source, pipe, panels);
  } else {
    copy_loose_scales<4, ScaleLayout::kBlocked>(source, pipe, panels);
  }
}

}  // namespace nvfp4::ring
