// One product of experts, its shared memory, and the way in which its CTAs share the work.
#pragma once

#include "sm90a/experts/pieces.h"
#include "sm90a/mainloop/tiles.cuh"

namespace nvfp4::sm90a {

constexpr int kOctetStepBytes = step_bytes(8);
constexpr int kBoxTokens = 32;      // of one load or store by TMA
constexpr int kStagedTokens = 128;  // at a time, or twice as many if gated

// How a piece's tiles of rows are grouped into units of work.
struct Runs {
  int tiles;  // of each
  Divisor count;
};

constexpr int kRunLengths = 4;

struct ExpertJob {
  Problem problem;
  CUtensorMap out;  // output.cuh
  PieceList list;
  const int32_t* tokens;  // each row's in x; or null, if that is the row itself
  int64_t x_pitch;        // in bytes
  int x_pieces;           // of 16 bytes, in a row
  int out_columns;
  bool maps_tokens;  // `problem` has a map of x
  bool maps_output;
  bool shuffles_output;  // into the order of common/format/shuffled_tokens.cuh
  // The kernel ahead was another of these, so only x may still be on its way.
  bool follows_experts;
  bool has_row_terms;      // and not only a scale for each expert
  Runs runs[kRunLengths];  // each half as long as the one before
  Divisor ctas;
  int few_units;  // with fewer, a shorter run may be taken
  int stage_bytes;
  int most_stages;
  int shared_bytes;
};

struct alignas(1024) ExpertBarriers {
  PipeBarriers weights;
  PipeBarriers tokens;
};

// The kernel's two forms. A warp takes longer over a stage than memory does, even with few tokens.
// So the light form has small pieces, and twice the warps: two CTAs an SM.
template <class WeightReader, bool kLight>
struct ExpertForm {
  using Reader = WeightReader;
  static constexpr bool kIsLight = kLight, kIsFp8 = Reader::kType == FloatType::kFloat8;
  static constexpr int kCtasPerSm = kIsLight ? 2 : 1;
  static constexpr int kLargestTile = kIsLight ? kLargestLightPiece : kLargestPiece;
  static constexpr int kStageSteps = kIsFp8 ? 2 : 4;  // of 128 bytes of x

  // The most tokens with which a slot holds so many steps.
  static constexpr int tokens_with(int steps) {
    return steps > kStageSteps ? 0
           : !kIsLight         ? kLargestPiece / steps
           : steps == 4        ? 16
                               : kLargestTile;
  }

  static constexpr int slot_steps(int tile) {
    return tile <= tokens_with(4) ? 4 : kIsLight || tile <= tokens_with(2) ? 2 : 1;
  }

  static constexpr int slots_of_stage(int tile) { return kStageSteps >> slot_steps(tile) / 2; }
};

// The smaller the launch's largest piece, the more room is left for deep queues.
template <class Form>
struct ExpertMemory {
  int staging_bytes = 0;  // for each consumer warpgroup
  int slot_bytes;
  int token_slots;
  int weight_slots;

  __device__ ExpertMemory(const ExpertJob& job, int tile) {
    if (!Form::kIsLight)
      staging_bytes = min(ceil_div(tile, kBoxTokens) * kBoxTokens, kStagedTokens) * 128;
    slot_bytes = step_bytes(
        max(max(4 * min(tile, Form::tokens_with(4)), 2 * min(tile, Form::tokens_with(2))), tile));
    const int room = job.shared_bytes - sizeof(ExpertBarriers) - 2 * staging_bytes;
    weight_slots = job.most_stages;
    while (weight_slots > 2 && weight_slots * job.stage_bytes + 4 * slot_bytes > room)
      --weight_slots;
    token_slots = min(kMaxSlots, unsigned(room - weight_slots * job.stage_bytes) / slot_bytes);
  }

  // Where the queue holds all of a piece's K, its tokens stay for a whole run.
  __device__ int slots_to_keep(int tile, int stages) const {
    const int slots = stages * Form::slots_of_stage(tile);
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

// Tokens that crowd onto few experts make fewer pieces than the host expected. Shorter runs then
// reach more SMs.
__device__ inline int best_runs(const ExpertJob& job, int pieces) {
  const auto units = [&](int i) { return pieces * job.runs[i].count.value(); };
  const auto tiles_of_a_cta = [&](int i) {
    return job.ctas.divide(units(i) + job.ctas.value() - 1) * job.runs[i].tiles;
  };
  int best = 0;
#pragma unroll
  for (int i = 1; i < kRunLengths; ++i) {
    if (units(i - 1) >= job.few_units) break;
    if (tiles_of_a_cta(i) < tiles_of_a_cta(best)) best = i;
  }
  return best;
}

// What a launch has to do.
struct Work {
  int pieces;
  int runs;  // an index of the job's
};

// Called by whole warps. CTAs take the units in turns, forwards and then backwards, which evens out
// the fall in their sizes. The lanes load the pieces of 32 turns at once.
template <class Body>
__device__ __forceinline__ void for_each_unit(const ExpertJob& job, Work work, Body body) {
  const Runs& runs = job.runs[work.runs];
  const unsigned units = work.pieces * runs.count.value();
  const auto unit_of = [](unsigned turn) {
    return turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  };
  uint32_t words[2] = {};
#pragma unroll 1
  for (unsigned turn = 0; unit_of(turn) < units; ++turn) {
    if (turn % 32 == 0) {
      const unsigned own = min(unit_of(turn + threadIdx.x % 32), units - 1);
      const auto* from =
          reinterpret_cast<const uint32_t*>(job.list.pieces + runs.count.divide(own));
      words[0] = load_afresh<4>(from);
      words[1] = load_afresh<4>(from + 1);
    }
    const auto piece = bit_cast<Piece>(
        uint2{__shfl_sync(kWholeWarp, words[0], turn), __shfl_sync(kWholeWarp, words[1], turn)});
    unsigned run = unit_of(turn);
    runs.count.take_from(run);
    const int row = run * runs.tiles * kTileRows;
    body(Unit{piece.expert, piece.token, piece.tokens, row,
              min(row + runs.tiles * kTileRows, int(job.problem.params.n))});
  }
}

}  // namespace nvfp4::sm90a
