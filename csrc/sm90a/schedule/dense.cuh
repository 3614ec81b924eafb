// The work tiles of one batched product.
#pragma once

#include <cmath>

#include "sm90a/schedule/tile_walk.cuh"

namespace nvfp4::sm90a {

struct DenseSchedule {
  static constexpr Terms kTerms = Terms::kOfLayers;
  static constexpr bool kAligned = false;
  struct Shared {};

  Problem problem;
  TileOrder order;

  __device__ void prepare(Shared&) const {}
  __device__ int size(const Shared&) const { return order.work_tiles(); }
  __device__ WorkTile work_tile(const Shared&, int index) const { return order(problem, index); }
  __device__ bool static_weight() const { return problem.params.static_weight; }
};

struct StreamKSchedule : DenseSchedule {
  StreamK stream_k;

  StreamKSchedule(const Problem& whole, uint8_t* workspace)
      : DenseSchedule{whole, TileOrder(whole)} {
    const TileRun run{order.work_tiles(), int(ceil_div(whole.params.k, kStageK)),
                      whole.tile_tokens};
    const Pattern pattern = pattern_for(whole, run, most_stream_k_ctas());
    stream_k = make_stream_k(remembered(std::tuple(run, pattern.tiles, pattern.ctas),
                                        [&] { return repeated_starts(run, pattern); }),
                             run.tile_tokens, workspace);
  }

  // CTAs that move in step share their tokens through L2, which is worth a few idle SMs. Tokens
  // that L2 cannot keep come from memory once for each CTA of the pattern, in each tile of tokens.
  static Pattern pattern_for(const Problem& whole, const TileRun& run, int sms) {
    const int tiles = run.work_tiles, alike = sms - sms % tiles;
    const LinearParams& p = whole.params;
    if (2 * p.batches * p.tokens * p.k < kCachedTokenBytes)
      return {tiles, alike >= sms - sms / 32 ? alike : sms};
    const int64_t token_tiles = p.batches * ceil_div(p.tokens, whole.loaded_tokens);
    const auto square = [](float x) { return x * x; };
    Pattern best{};
    float least = INFINITY;
    for (int ctas = 1; ctas <= sms; ++ctas) {
      const Pattern pattern{int(ceil_div(int64_t(tiles) * ctas, sms)), ctas};
      const float bytes =
          std::min<int64_t>(ctas * token_tiles, sms) * kStageSteps * step_bytes(whole.tile_tokens) +
          sms * sizeof(WeightStage);
      // The fourth power of a smooth maximum, as in nvfp4_gemv/backends/cost.py.
      const float time = square(square(float(pattern.tiles) / ctas)) *
                         (square(square(run.stage_time())) + square(square(bytes / kMemoryRate)));
      if (time < least) least = time, best = pattern;
    }
    return best;
  }

  static constexpr int64_t kCachedTokenBytes = 20'000'000;  // each half of L2 keeps its own copy
  static constexpr float kMemoryRate = 3e6;                 // bytes a microsecond
};

}  // namespace nvfp4::sm90a
