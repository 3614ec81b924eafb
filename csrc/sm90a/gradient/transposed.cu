// The gradient of a dense layer's input: tokens times the weight itself, and not its transpose.
//
// The work is divided as in wide/kernel.cuh, with the same schedules. A tile is 128 columns of the
// weight, and its sums run down the rows. One warp loads the tokens, one the codes, and two
// dequantise the scales (transposed_reader.cuh).
#include "sm90a/gradient/transposed.h"

#include "sm90a/gradient/transposed_reader.cuh"
#include "sm90a/mainloop/roles.cuh"
#include "sm90a/schedule/dense.cuh"

namespace nvfp4::sm90a {
namespace {

constexpr int kStages = 3;

template <class Base>
struct Transposed : Base {
  static constexpr Terms kTerms = Terms::kOfGroups;

  // The consumers find the largest row scale while the first stage is on its way.
  struct Shared {
    uint32_t largest_of_warps[kConsumerWarps];
    Barrier found;

    __device__ float largest() {
      found.wait(0);
      uint32_t bits = 0;
#pragma unroll
      for (const uint32_t own : largest_of_warps) bits = max(bits, own);
      return __uint_as_float(bits);
    }
  };

  RowValues row_scales;  // of the weight; the problem's would be of the output's columns

  __device__ int size(const Shared&) const { return Base::size({}); }
  __device__ WorkTile work_tile(const Shared&, int index) const {
    return Base::work_tile({}, index);
  }
};

template <FloatType kType, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    transposed_wgmma_kernel(const __grid_constant__ Schedule schedule, const int token_slots) {
  let_next_kernel_start();
  Queues queues = open_queues<Schedule>(
      {kStages, token_slots, kMaxSlots, slot_bytes(kTokens), sizeof(TransposedStage)},
      kScaleCopiers, 1);
  auto& shared = shared_of(schedule);
  if (threadIdx.x == 0) shared.found.init(kConsumers);
  __syncthreads();

  const int producer = warp_index() - kConsumerWarps;
  if (producer < 0) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    wait_for_earlier_kernels();
    const uint32_t own =
        largest_own_row_scale<kConsumers>(schedule.row_scales, 0, schedule.problem.params.k);
    const uint32_t bits = __reduce_max_sync(kWholeWarp, own);
    if (threadIdx.x % 32 == 0) shared.largest_of_warps[threadIdx.x / 32] = bits;
    __syncwarp();
    shared.found.arrive();
    return consume<kTokens>(schedule, queues, TransposedReader<kType>(), 0, shared.largest());
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  WaitOnce wait;
  if (producer >= 2) {
    wait();
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_transposed_scales<kType>(tile, schedule.row_scales, queues.weights,
                                    [&] { return 1 / shared.largest(); });
    });
  } else if (producer == 1) {
    if (elect_one())
      for_each_tile(schedule,
                    [&](const Tile& tile) { copy_transposed_codes(tile, queues.weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens<2>(tile, kTokens, queues.tokens, queues.barriers.tokens.full, wait);
    });
  }
}

template <class Schedule>
void launch_schedule(const Schedule& schedule, const WgmmaConfig& config, cudaStream_t stream) {
  const int bytes = current_device().shared_bytes_per_cta;
  const int room =
      bytes - kHeaderBytes<Schedule> - inbox_bytes(config) - kStages * sizeof(TransposedStage);
  const int token_slots = std::min(kMaxSlots, room / slot_bytes(config.tile_tokens));
  require(token_slots >= 2, "this tile leaves no room for so many splits");
  const dim3 grid = grid_of(schedule, schedule.order.work_tiles(), config);
  const LaunchShape shape{grid, kThreads, bytes, {1, grid.y}};
  for_each_tile_size([&](auto size) {
    constexpr int kSize = decltype(size)::kValue;
    if constexpr (kSize % 64 == 0) {
      if (kSize != config.tile_tokens) return;
      if (schedule.problem.params.x.type == FloatType::kFloat16) {
        launch_dependent<transposed_wgmma_kernel<FloatType::kFloat16, kSize, Schedule>>(
            shape, stream, schedule, token_slots);
      } else {
        launch_dependent<transposed_wgmma_kernel<FloatType::kBFloat16, kSize, Schedule>>(
            shape, stream, schedule, token_slots);
      }
    }
  });
}

void launch(const TransposedParams& p, const Call& call) {
  const WgmmaConfig config = WgmmaConfig::of(call);
  require(config.tile_tokens % 64 == 0 &&
              config.tile_tokens == tile_that_holds(config.tile_tokens) &&
              config.order == TokenOrder::kNatural && config.ctas_per_sm == 1,
          "invalid configuration for the wgmma kernel");
  require(
      p.batches == 1 && CopyForms(p.weight, p.n).is_aligned(),
      "a transposed weight needs K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  check_sizes(p, config);
  const int loaded_tokens = tokens_to_load(p, config);
  Problem problem{
      map_codes(p.weight, p.k, p.n, 1, kTileRows / 2, kStageK, CU_TENSOR_MAP_SWIZZLE_64B),
      map_tokens(p, loaded_tokens),
      p,
      {},
      pairs_of(p),
      config.tile_tokens,
      loaded_tokens,
      Divisor(config.splits)};
  problem.params.row_scales = {};
  if (!config.stream_k) {
    return launch_schedule(Transposed<DenseSchedule>{{problem, TileOrder(problem)}, p.row_scales},
                           config, call.stream);
  }
  uint8_t* workspace = call.workspace(stream_k_bytes(config.tile_tokens));
  launch_schedule(Transposed<StreamKSchedule>{{problem, workspace}, p.row_scales}, config,
                  call.stream);
}

const Registered<TransposedParams> kRegistered("wgmma", launch);

}  // namespace
}  // namespace nvfp4::sm90a
