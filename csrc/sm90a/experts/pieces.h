// The list of work that the experts' kernel (kernel.cuh) takes, and the launches that write it.
//
// A piece is at most 256 tokens of one expert. The largest come first, so that CTAs which take the
// list in turns get even shares, and end on small pieces.
#pragma once

#include "common/math.h"
#include "sm80/moe/routing.h"

namespace nvfp4::sm90a {

constexpr int kLargestPiece = 256;
constexpr int kLargestLightPiece = 48;  // where two CTAs share an SM
constexpr int kPieceLimitStep = 32;     // a launch's pieces are held to some multiple of this

// The tokens of the smallest wgmma that the kernel has for so many.
__host__ __device__ constexpr int tile_of_piece(int tokens) {
  const int step = tokens <= 48 ? 8 : 16;
  return (tokens + step - 1) & -step;
}

struct alignas(8) Piece {
  int token;
  uint16_t tokens;
  uint16_t expert;
};

struct alignas(8) PieceCounts {
  int pieces;
  int largest_tile;
};

struct PieceList {
  PieceCounts* counts;
  Piece* pieces;
  bool is_light;

  static int64_t bytes(const LinearParams& p) {
    return sizeof(PieceCounts) + sizeof(Piece) * (p.batches + p.tokens / kPieceLimitStep);
  }

  explicit PieceList(uint8_t* memory, bool is_light = false)
      : counts(reinterpret_cast<PieceCounts*>(memory)),
        pieces(reinterpret_cast<Piece*>(counts + 1)),
        is_light(is_light) {}
};

// For tokens that are sorted already. It may also zero the output's rows past the last offset.
void cut_into_pieces(const ExpertParams& params, const PieceList& list, cudaStream_t stream,
                     bool zeroes_rest = true);

struct RoutedRows {
  int32_t* tokens;  // for each row
  SortedScales scales;
  uint4* shuffled;  // optional: a copy of x in the order of common/format/shuffled_tokens.cuh
};

// For an MoE layer, whose first product is `p`. It writes the routing's places. An expert's rows
// have no fixed order, on which no result depends.
void route_into_pieces(const LinearParams& p, const Routing& routing, const PieceList& list,
                       const RoutedRows& rows, cudaStream_t stream);

}  // namespace nvfp4::sm90a
