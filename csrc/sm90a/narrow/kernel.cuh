// The narrow wgmma kernel, for tiles of 8 or 16 tokens by 128 rows of the weight. It is bound by
// memory, and has the schedules of the wide one (wide/kernel.cuh).
//
// A warp owns 16 rows for all of K, so no sums meet within a CTA. Its few sums leave registers for
// two CTAs an SM. One producer warp brings a stage's codes and tokens; a warp for each eight tokens
// shuffles them (shufflers.cuh); and the rest copy scales. A Schedule also has kHasExperts, in
// which case its `prepare` prefetches; and kMapsTokens, if they come by TMA, or else
// row_of_x(Shared, token).
#pragma once

#include "sm90a/mainloop/roles.cuh"

namespace nvfp4::sm90a {

template <int kTokens, class Schedule>
__device__ void load_codes_and_tokens(const Schedule& schedule, Barriers& barriers, Pipe weights,
                                      Pipe tokens) {
  if (!elect_one()) return;
  prefetch_map(schedule.problem.x);
  WaitOnce wait;
  for_each_tile(schedule, [&](const Tile& tile) {
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; weights.advance(), tokens.advance()) {
      __builtin_assume(k >= 0);  // so that its divisions are shifts
      weights.wait_until_free();
      load_codes<Schedule::kAligned, true>(tile, k, weights, wait);
      load_tokens<2>(tile, k, kTokens, tokens, barriers.tokens_copied, wait);
    }
  });
}

// Eight lanes copy a step of one token, so the warp takes four tokens at a time.
template <int kTokens, class Schedule>
__device__ void load_codes_and_gather(const Schedule& schedule, Barriers& barriers, Pipe weights,
                                      Pipe tokens) {
  const int piece = threadIdx.x % 8, first_token = threadIdx.x % 32 / 8;
  WaitOnce wait;
  for_each_tile(schedule, [&](const Tile& tile) {
    const LinearParams& p = tile.problem->params;
    const int count = tile.token_end - tile.token;
    const uint16_t* rows[kTokens / 4];
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = tile.token + min(4 * i + first_token, count - 1);
      rows[i] = static_cast<const uint16_t*>(p.x.data) + tile.batch * p.x.batch_stride +
                schedule.row_of_x(shared_of(schedule), token) * p.x.row_stride + 8 * piece;
    }
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, weights.advance(), tokens.advance()) {
      weights.wait_until_free();
      if (elect_one()) load_codes<Schedule::kAligned, true>(tile, k, weights, wait);
      wait();
      const uint32_t slot = shared_address(tokens.wait_until_free());
      const int left = int(p.k) - k - 8 * piece;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        if (4 * i + first_token >= count) break;
        const uint32_t to = slot + piece_offset<kTokens>(4 * i + first_token, piece);
#pragma unroll
        for (int step = 0; step < kStageSteps; ++step) {
          copy_async<16>(to + step * step_bytes(kTokens), rows[i] + k + step * kStepK,
                         step * kStepK < left);
        }
      }
      barriers.tokens_copied[tokens.index()].arrive_after_copies();
      __syncwarp();
    }
  });
  wait_for_own_copies();
}

// Stream-K has one CTA an SM, and so registers to spare.
template <FloatType kType, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, kHasStreamK<Schedule> ? 1 : 2)
    narrow_wgmma_kernel(const __grid_constant__ Schedule schedule, const Depth depth,
                        const int stage_bytes) {
  constexpr int kShufflers = kTokens / 8, kCopiers = 32 * (3 - kShufflers);
  constexpr int kFirstShuffler = kThreads / 32 - kShufflers;
  let_next_kernel_start();
  const Queues queues = open_queues<Schedule>(
      {depth.weights, depth.weights, depth.lead, slot_bytes(kTokens), stage_bytes}, kCopiers,
      32 * kShufflers);
  open_copied(queues.barriers, depth.weights, Schedule::kMapsTokens ? 1 : 32);
  if (threadIdx.x == 0 && schedule.problem.forms.maps_codes()) prefetch_map(schedule.problem.codes);
  schedule.prepare(shared_of(schedule));
  __syncthreads();

  if (warp_index() < kConsumerWarps) {
    if (!kHasStreamK<Schedule>) asm volatile("setmaxnreg.inc.sync.aligned.u32 96;");
    const ShuffledReader<kType, Schedule::kAligned> reader({}, schedule.problem.forms.paired_codes);
    consume<kTokens>(schedule, queues, reader, Schedule::kHasExperts ? 0 : depth.prefetched);
  } else {
    if (!kHasStreamK<Schedule>) asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    if (warp_index() == kConsumerWarps) {
      if constexpr (Schedule::kMapsTokens)
        load_codes_and_tokens<kTokens>(schedule, queues.barriers, queues.weights, queues.tokens);
      else
        load_codes_and_gather<kTokens>(schedule, queues.barriers, queues.weights, queues.tokens);
    } else if (warp_index() >= kFirstShuffler) {
      shuffle_tokens<kTokens>(schedule, queues.barriers, queues.tokens,
                              warp_index() - kFirstShuffler);
    } else {
      produce_scales<kCopiers>(schedule, queues.weights);
    }
  }
}

template <int kTokens, class Schedule>
void launch_narrow(const Schedule& schedule, int64_t work_tiles, const WgmmaConfig& config,
                   cudaStream_t stream) {
  require(config.tile_tokens == kTokens && (config.ctas_per_sm == 1 || config.ctas_per_sm == 2),
          "invalid configuration for the narrow wgmma kernel");
  const int bytes = current_device().shared_bytes_of_one_in(config.ctas_per_sm);
  const int room = bytes - kHeaderBytes<Schedule> - inbox_bytes(config);
  const int stage_bytes = sizeof(WeightStage::scales) + schedule.problem.code_bytes();
  const dim3 grid = grid_of(schedule, work_tiles, config);
  Depth depth =
      narrow_depth_for(schedule.problem, stages_of_a_cta(schedule.problem, work_tiles, grid),
                       config, Schedule::kHasExperts);
  depth.weights = std::min(depth.weights, room / (stage_bytes + slot_bytes(kTokens)));
  const auto launch =
      schedule.problem.params.x.type == FloatType::kFloat16
          ? launch_dependent<narrow_wgmma_kernel<FloatType::kFloat16, kTokens, Schedule>, Schedule,
                             Depth, int>
          : launch_dependent<narrow_wgmma_kernel<FloatType::kBFloat16, kTokens, Schedule>, Schedule,
                             Depth, int>;
  launch({grid, kThreads, bytes, {1, grid.y}}, stream, schedule, depth, stage_bytes);
}

}  // namespace nvfp4::sm90a
