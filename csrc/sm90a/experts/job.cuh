// One product of experts, its shared memory, and the way in which its CTAs share the work.
#pragma once

#include "sm90a/experts/pieces.h"
#include "sm90a/mainloop/tiles.cuh"

namespace nvfp4::sm90a {

// In 128-byte steps of x. Pieces of any size then fit a slot of 32 KB.
template <FloatType kType>
__host__ __device__ constexpr int piece_steps(int tile) {
  return tile > 128 ? 1 : tile > 64 || kType == FloatType::kFloat8 ? 2 : 4;
}

constexpr int kOctetStepBytes = step_bytes(8);
constexpr int kBoxTokens = 32;      // of one store
constexpr int kStagedTokens = 128;  // at a time, or twice as many if gated

struct ExpertJob {
  Problem problem;
  CUtensorMap out;  // output.cuh
  PieceList list;
  const int32_t* tokens;  // each row's in x; or null, if that is the row itself
  unsigned x_pitch;       // in bytes
  int x_bytes;            // of a row
  int out_columns;
  bool maps_output;
  bool shuffles_output;  // into the order of common/format/shuffled_tokens.cuh
  // The kernel ahead was another of these, so only x may still be on its way.
  bool follows_experts;
  bool has_row_terms;  // and not only a scale for each expert
  int run;       // tiles of rows in a unit of work
  Divisor runs;  // of a piece
  int stage_bytes;
  int shared_bytes;
  int knobs[4];
};

struct alignas(1024) ExpertBarriers {
  PipeBarriers weights;
  PipeBarriers tokens;
};

// The smaller the launch's largest piece, the more room is left for deep queues.
template <FloatType kType>
struct ExpertMemory {
  int staging_bytes;  // for each consumer warpgroup
  int slot_bytes;
  int token_slots;
  int weight_slots;

  __device__ ExpertMemory(const ExpertJob& job, int largest_tile) {
    staging_bytes = min(ceil_div(largest_tile, kBoxTokens) * kBoxTokens, kStagedTokens) * 128;
    slot_bytes = min(piece_steps<kType>(8) * step_bytes(largest_tile), step_bytes(kLargestPiece));
    token_slots = largest_tile > 128 ? 4 : min(kMaxSlots, job.knobs[0] * 1024 / slot_bytes);
    const int rest =
        job.shared_bytes - sizeof(ExpertBarriers) - 2 * staging_bytes - token_slots * slot_bytes;
    weight_slots = min(job.knobs[1], unsigned(rest) / job.stage_bytes);
  }

  // Whether the queue holds all of a piece's K. Its tokens then stay for a whole run.
  __device__ int slots_to_keep(int tile, int stages) const {
    const int slots = stages * (piece_steps<kType>(8) >> (piece_steps<kType>(tile) >> 1));
    return slots <= token_slots ? slots : 0;
  }
};

// A run of rows of one piece.
struct Unit {
  int expert;
  int token;
  int tokens;
  int row;
  int row_end;
};

// Called by whole warps. CTAs take the units in turns, forwards and then backwards, which evens out
// the fall in their sizes. The lanes load the pieces of 32 turns at once.
template <class Body>
__device__ __forceinline__ void for_each_unit(const ExpertJob& job, int pieces, Body body) {
  const unsigned units = pieces * job.runs.value();
  const auto unit_of = [](unsigned turn) {
    return turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  };
  uint32_t words[2] = {};
#pragma unroll 1
  for (unsigned turn = 0; unit_of(turn) < units; ++turn) {
    if (turn % 32 == 0) {
      const unsigned own = min(unit_of(turn + threadIdx.x % 32), units - 1);
      load_and_keep(words, job.list.pieces + job.runs.divide(own));
    }
    const auto piece = bit_cast<Piece>(
        uint2{__shfl_sync(kWholeWarp, words[0], turn), __shfl_sync(kWholeWarp, words[1], turn)});
    unsigned run = unit_of(turn);
    job.runs.take_from(run);
    const int row = run * job.run * kTileRows;
    body(Unit{piece.expert, piece.token, piece.tokens, row,
              min(row + job.run * kTileRows, int(job.problem.params.n))});
  }
}

}  // namespace nvfp4::sm90a
