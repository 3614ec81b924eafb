// How the portable kernel's CTAs share out tiles.
//
// They take whole tiles in turn. With stream-K, the last round or two are shared instead: those
// tiles lie end to end, and each CTA takes an equal run of their stages. The CTA that has a tile's
// first stage owns it, and meets it last; the others meet it first, and send their sums.
#pragma once

#include <climits>

#include "common/epilogue/fragment.cuh"
#include "common/format/addressing.cuh"

namespace nvfp4::sm80 {

struct Problem {
  LinearParams params;
  Pairs pairs;
  int stages;  // of a tile
  CopyForms forms;
  bool overlaps;  // with the kernel ahead
};

struct Tile {
  const Problem* problem;
  int batch;
  int row;
  int token;
  int tokens;
};

// The stages of a tile that one CTA takes.
struct Segment : Tile {
  int begin;
  int end;
};

struct Shares {
  int whole_tiles;
  int stages;  // of each shared tile
  int run;     // stages for each CTA
  int longer_runs;

  __host__ __device__ static Shares of(int tiles, int stages, int ctas, bool stream_k) {
    if (!stream_k || tiles % ctas == 0 || stages > 1 << 20) return {tiles, 1, 0, 0};
    // With more than a tile each, no tile is shared by more than two.
    const int whole = max(tiles / ctas - 1, 0) * ctas, all = (tiles - whole) * stages;
    return {whole, stages, all / ctas, all % ctas};
  }

  __device__ int start(int place) const { return place * run + min(place, longer_runs); }
};

// Counted from the grid's end, so that a CTA waits only for those that started before it.
__device__ inline int own_place() { return gridDim.x - 1 - blockIdx.x; }

// Walks this CTA's segments. `Tiles` gives a Tile for each number.
template <class Tiles>
class Walk {
 public:
  __device__ Walk(const Tiles& tiles, const Shares& shares)
      : tiles_(tiles), shares_(shares), position_(shares.start(own_place())) {}

  __device__ bool done() const {
    return whole_ >= shares_.whole_tiles && position_ >= shares_.start(own_place() + 1);
  }

  __device__ Segment next() {
    int number = whole_, begin = 0, count = INT_MAX;
    if (whole_ < shares_.whole_tiles) {
      whole_ += gridDim.x;
    } else {
      const int tile = unsigned(position_) / unsigned(shares_.stages);
      number = shares_.whole_tiles + tile;
      begin = position_ - tile * shares_.stages;
      count = min(shares_.stages - begin, shares_.start(own_place() + 1) - position_);
      position_ += count;
    }
    const Tile tile = tiles_(number);
    return {tile, begin, begin + min(count, tile.problem->stages)};
  }

 private:
  const Tiles tiles_;
  const Shares& shares_;
  int whole_ = blockIdx.x;
  int position_;
};

// Numbers the tiles of one product. Tokens run fastest, so that neighbours share rows through L2.
template <class Shape>
class TileOrder {
 public:
  TileOrder() = default;

  explicit TileOrder(const LinearParams& p) {
    const int64_t token_tiles = ceil_div(p.tokens, Shape::kTokens),
                  row_tiles = ceil_div(p.n, Shape::kRows);
    require(token_tiles * row_tiles <= (1 << 30) / p.batches,
            "too many tiles for the portable kernel");
    count_ = p.batches * row_tiles * token_tiles;
    batch_tiles_ = Divisor(row_tiles * token_tiles);
    token_tiles_ = Divisor(token_tiles);
  }

  int count() const { return count_; }

  __device__ Tile operator()(const Problem& problem, unsigned number) const {
    const int batch = batch_tiles_.take_from(number), row_tile = token_tiles_.take_from(number);
    const int token = number * Shape::kTokens;
    return {&problem, batch, row_tile * Shape::kRows, token,
            min(int(problem.params.tokens) - token, Shape::kTokens)};
  }

 private:
  int count_;
  Divisor batch_tiles_;
  Divisor token_tiles_;
};

}  // namespace nvfp4::sm80
