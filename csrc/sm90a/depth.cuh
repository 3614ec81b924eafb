// How far the wgmma kernels' producers run ahead, as measured on an H100.
//
// Memory answers in any order, so all that is asked for at the start delays the first stage. The
// fewer stages a CTA has, the more an early start is worth, and the less a deep queue.
#pragma once

#include "sm90a/tiles.cuh"

namespace nvfp4::sm90a {

struct Depth {
  int weights = 4;         // slots, if shared memory has room
  int tokens = kMaxSlots;  // likewise; a narrow tile has one for each of the weight's
  int lead = kMaxSlots;    // of the weight's Pipe
  int prefetched = 1;      // stages, while earlier kernels finish
};

// On average, for the whole launch.
inline int64_t stages_of_a_cta(const Problem& problem, int64_t works, dim3 grid) {
  return ceil_div(works * ceil_div(problem.params.k, kStageK), grid.x * grid.y);
}

// For one product with 16-bit tokens.
inline Depth depth_for(const Problem& problem, int64_t stages) {
  if (problem.tile_tokens > 128) return {};  // the tensor cores hide it all
  if (stages <= 8 && problem.params.tokens > 32 && problem.forms.is_aligned()) return {2, 4, 1};
  return {stages <= 40 ? 3 : 4, 4, 2};
}

// Narrow stages pass sooner. Two CTAs on an SM cover for each other, and with only two slots each
// they would gain 3% on an H100, but lose more on an H200.
inline Depth narrow_depth_for(int64_t stages, int ctas_per_sm) {
  if (ctas_per_sm == 1) return stages <= 12 ? Depth{3, 3, 2} : Depth{5, 5, 3, 2};
  return {3, 3, kMaxSlots, stages <= 12 ? 1 : 2};
}

}  // namespace nvfp4::sm90a
