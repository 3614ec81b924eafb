// The wgmma kernel (kernel.cuh) for tiles of 8 or 16 tokens, which is bound by memory.
//
// A warp owns 16 rows for all of K, so no sums meet within a CTA. Its few sums leave registers for
// two CTAs an SM. Tokens are so few that the producers shuffle them (common/shuffled_tokens.cuh):
// one warp copies a stage's from wherever they lie, and starts TMA on its codes; one shuffles them
// in place; and two copy scales. A Schedule also has row_of_x(Shared, token), and
// kConsumersPrefetch unless its `prepare` does that.
#pragma once

#include "common/shuffled_tokens.cuh"
#include "sm90a/kernel.cuh"

namespace nvfp4::sm90a {

struct NarrowConfig {
  int tile_tokens;
  int splits;
  int ctas_per_sm;
};

constexpr int kNarrowStages = 3;  // more were no faster

// Where wgmma's swizzle puts the 16 bytes `piece` of a token's 256 k.
template <int kTokens>
__device__ int piece_offset(int token, int piece) {
  return piece / 8 * step_bytes(kTokens) + token * 2 * kStepK + (piece % 8 ^ token % 8) * 16;
}

// Eight lanes copy a step of one token, so the warp takes four tokens at a time.
template <int kTokens, class Schedule>
__device__ void copy_codes_and_tokens(const Schedule& schedule, Barriers& barriers, Pipe weights,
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
      if (elect_one()) load_codes<Schedule::kAligned>(tile, k, weights, wait);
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

// Eight lanes take the same half of a run, from eight tokens.
template <int kTokens, class Schedule>
__device__ void shuffle_tokens(const Schedule& schedule, Barriers& barriers, Pipe tokens) {
  const int lane = threadIdx.x % 32, half = lane / 8;
  for_each_tile(schedule, [&](const Tile& tile) {
    const int count = min(tile.token_end - tile.token, kTokens);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, tokens.advance()) {
      barriers.tokens_copied[tokens.index()].wait(tokens.parity());
#pragma unroll 1
      for (int pass = 0; pass < ceil_div(count, 8) * 2; ++pass) {
        uint8_t* part = tokens.slot() + piece_offset<kTokens>(pass / 2 * 8, pass % 2 * 16);
        const auto piece = [&](int index) -> uint4& {
          return *reinterpret_cast<uint4*>(part + piece_offset<kTokens>(lane % 8, index));
        };
        uint4 words[4];
#pragma unroll
        for (int block = 0; block < 4; ++block) words[block] = piece(k_of_half(half, block) / 8);
        shuffle_half(words);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) piece(4 * half + i) = words[i];
      }
      fence_async_proxy();
      tokens.full_barrier().arrive();
    }
  });
}

template <FloatType kType, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, 2)
    narrow_wgmma_kernel(const __grid_constant__ Schedule schedule) {
  let_next_kernel_start();
  uint8_t* memory = kept_shared(tile_memory);
  auto& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* weight_memory = memory + kHeaderBytes<Schedule>;
  uint8_t* token_memory = weight_memory + kNarrowStages * sizeof(WeightStage);
  barriers.weights.init(kNarrowStages, kScaleCopiers + 1, kConsumers);
  barriers.tokens.init(kNarrowStages, 32, kConsumerWarps);
  constexpr int kWarps = kThreads / 32;
  const int warp = warp_index();
  if (warp >= kWarps - kNarrowStages && elect_one())
    barriers.tokens_copied[kWarps - 1 - warp].init(32);
  barriers.inbox.open();
  Pipe weights(barriers.weights, weight_memory, sizeof(WeightStage), kNarrowStages);
  const Pipe tokens(barriers.tokens, token_memory, slot_bytes(kTokens), kNarrowStages);
  if (threadIdx.x == 0 && schedule.problem.forms.wide_codes) prefetch_map(schedule.problem.codes);
  schedule.prepare(shared_of(schedule));
  __syncthreads();

  if (warp < kConsumerWarps) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 96;");
    consume<ShuffledReader<kType, Schedule::kAligned>, kTokens>(
        schedule, weights, tokens, barriers.inbox,
        reinterpret_cast<float4*>(token_memory + kNarrowStages * slot_bytes(kTokens)),
        Schedule::kConsumersPrefetch);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    if (warp_index() == kConsumerWarps) {
      copy_codes_and_tokens<kTokens>(schedule, barriers, weights, tokens);
    } else if (warp_index() == kConsumerWarps + 1) {
      shuffle_tokens<kTokens>(schedule, barriers, tokens);
    } else {
      produce_scales(schedule, weights);
    }
  }
}

template <int kTokens, class Schedule>
void launch_narrow(const Schedule& schedule, int64_t works, const NarrowConfig& config,
                   cudaStream_t stream) {
  require(config.tile_tokens == kTokens && config.splits <= kMaxSplits && works <= 1 << 30 &&
              (config.ctas_per_sm == 1 || config.ctas_per_sm == 2),
          "invalid configuration for the narrow wgmma kernel");
  const DeviceInfo& device = current_device();
  // The system keeps 1 KB for each CTA.
  const int bytes = (device.shared_bytes_per_cta + 1024) / config.ctas_per_sm - 1024;
  constexpr int kQueueBytes = kNarrowStages * (sizeof(WeightStage) + slot_bytes(kTokens));
  require(kHeaderBytes<Schedule> + kQueueBytes + inbox_bytes({kTokens, config.splits}) <= bytes,
          "this tile leaves no room for so many splits");
  const int64_t most_ctas = config.splits > 1 ? works : config.ctas_per_sm * device.sm_count;
  const dim3 grid(std::min(works, most_ctas), config.splits);
  const auto launch =
      schedule.problem.params.x.type == FloatType::kFloat16
          ? launch_dependent<narrow_wgmma_kernel<FloatType::kFloat16, kTokens, Schedule>, Schedule>
          : launch_dependent<narrow_wgmma_kernel<FloatType::kBFloat16, kTokens, Schedule>,
                             Schedule>;
  launch({grid, kThreads, bytes, {1, grid.y}}, stream, schedule);
}

}  // namespace nvfp4::sm90a
