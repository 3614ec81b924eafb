// Experts on the wide kernel (kernel.cuh). A work tile is a tile of rows of one piece of an
// expert's tokens (common/work/experts.cuh). Its tile of x may run into the next expert's, and is
// not stored there. Only the device knows how the tokens are routed, so each CTA picks the size of
// tile itself, and all pick alike.
#pragma once

#include "common/work/experts.cuh"
#include "sm90a/wide/kernel.cuh"

namespace nvfp4::sm90a {

constexpr int kMaxSizes = 7;

struct ExpertSchedule {
  static constexpr Terms kTerms = Terms::kOfExperts;
  static constexpr bool kAligned = false;

  struct Shared {
    ExpertTable table;
    float times[kMaxSizes];
    int chosen;
  };

  Problem problems[kMaxSizes];  // one for each size of tile that may be picked
  float tile_times[kMaxSizes];
  int sizes;
  const int32_t* offsets;
  int row_tiles;

  __device__ void prepare(Shared& shared) const {
    shared.table.build(problems[0].params, offsets, problems[0].tile_tokens);
    if (const int size = warp_index(); size < sizes) {
      const int work_tiles = shared.table.pieces_of(problems[size].tile_tokens) * row_tiles;
      if (threadIdx.x % 32 == 0)
        shared.times[size] = ceil_div(work_tiles, gridDim.x) * tile_times[size];
    }
    __syncthreads();
    if (warp_index() > 0) return;
    int best = 0;
    for (int size = 1; size < sizes; ++size)
      best = shared.times[size] < shared.times[best] ? size : best;
    if (best > 0) shared.table.cut_again(problems[best].tile_tokens);
    if (threadIdx.x == 0) shared.chosen = best;
  }

  __device__ int size(const Shared& shared) const { return shared.table.pieces() * row_tiles; }
  __device__ bool static_weight() const { return false; }

  __device__ WorkTile work_tile(const Shared& shared, int index) const {
    const ExpertPiece piece = shared.table[index / row_tiles];
    return {problems + shared.chosen, piece.expert, index % row_tiles * kTileRows, piece.token,
            piece.token_end};
  }
};

// `problem_for(size)` makes the Problem for a size of tile. A configuration with a tile of 0 leaves
// the choice to the device.
template <class Reader, class ProblemFor>
void launch_experts(const ExpertParams& params, const Call& call, ProblemFor problem_for) {
  const int tile_tokens = WgmmaConfig::of(call).tile_tokens;
  const LinearParams& p = params.linear;
  // An FP8 stage takes about half as long.
  const int stages = ceil_div(p.k, Reader::kType == FloatType::kFloat8 ? 2 * kStageK : kStageK);
  ExpertSchedule schedule{};
  schedule.offsets = params.offsets;
  schedule.row_tiles = ceil_div(p.n, kTileRows);
  int token_bytes = 0;
  const auto offer = [&](int size) {
    schedule.problems[schedule.sizes] = problem_for(size);
    schedule.tile_times[schedule.sizes++] = TileRun{1, stages, size}.whole_time();
    token_bytes = std::max(token_bytes, slot_bytes(size));
  };
  // From the smallest, up to the first that holds all the tokens.
  int size = tile_tokens > 0 ? tile_tokens : tile_that_holds(1);
  do offer(size);
  while (tile_tokens == 0 && size < p.tokens && (size = tile_that_holds(size + 1)));

  const int smallest = schedule.problems[0].tile_tokens;
  launch_tiles<Reader, kOwnTile>(schedule, most_pieces(p, smallest) * schedule.row_tiles,
                                 {smallest}, token_bytes, call.stream);
}

}  // namespace nvfp4::sm90a
