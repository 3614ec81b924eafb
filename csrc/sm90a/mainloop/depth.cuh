// How far the wgmma kernels' producers run ahead, as measured on an H100.
//
// Memory answers in any order, so all that is asked for at the start delays the first stage. The
// fewer stages a CTA has, the more an early start is worth, and the less a deep queue.
#pragma once

#include "sm90a/mainloop/tiles.cuh"

namespace nvfp4::sm90a {

struct Depth {
  int weights = 4;         // slots, if shared memory has room
  int lead = kMaxSlots;    // of the weight's Pipe
  int prefetched = 1;      // stages, while earlier kernels finish
  int tokens = kMaxSlots;  // slots, at most; a narrow tile has one for each of the weight's
};

// On average, for the whole launch.
inline int64_t stages_of_a_cta(const Problem& problem, int64_t work_tiles, dim3 grid) {
  return ceil_div(work_tiles * ceil_div(problem.params.k, kStageK), grid.x * grid.y);
}

// For one product with 16-bit tokens.
inline Depth depth_for(const Problem& problem, int64_t stages) {
  if (problem.tile_tokens > 128) return {};  // the tensor cores hide it all
  if (stages <= 8 && problem.params.tokens > 32 && problem.forms.is_aligned()) return {2, 1, 1, 4};
  return {stages <= 40 ? 3 : 4, 2, 1, 4};
}

// Whether memory outruns shallow queues and gathered tokens, as an H200's does and an H100's not.
inline bool has_fast_memory() {
  constexpr float kRateOfAnSm = 27e3;  // bytes a microsecond
  const DeviceInfo& device = current_device();
  return device.memory_rate > kRateOfAnSm * device.sm_count;
}

// Narrow stages pass sooner, and two CTAs on an SM cover for each other. Small experts then gain 3%
// from only two slots each.
inline Depth narrow_depth_for(const Problem& problem, int64_t stages, const WgmmaConfig& config,
                              bool has_experts) {
  // A fifth slot would cost most of these 2%.
  if (config.stream_k) return stages <= 6 ? Depth{3, 2} : Depth{4, 3, 2};
  if (config.ctas_per_sm == 1) return stages <= 12 ? Depth{3, 2} : Depth{5, 3, 2};
  const bool is_streaming = problem.eviction == Eviction::kFirst && problem.params.k > kStageK;
  const bool is_shallow =
      has_experts && is_streaming && problem.tile_tokens == 8 && !has_fast_memory();
  return {is_shallow ? 2 : 3, kMaxSlots, stages <= 12 ? 1 : 2};
}

}  // namespace nvfp4::sm90a
