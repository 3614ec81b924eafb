// The gradient of a dense layer's input: tokens times the weight itself, and not its transpose.
//
// The work is divided as in wide/kernel.cuh, with the same schedules. A tile is 128 columns of the
// weight, and its sums run down the rows. One warp loads the tokens, one the codes, and two
// dequantise the scales (transposed_reader.cuh).
#include "sm90a/gradient/transposed.h"

#include "sm90a/gradient/transposed_reader.cuh"
#include "sm90a/mainloop/roles.cuh"
#include "sm90a/schedule/other_weights.cuh"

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

template <class Form, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    transposed_wgmma_kernel(const __grid_constant__ Schedule schedule, const Slots slots) {
  let_next_kernel_start();
  Queues queues = open_queues<Schedule>(slots, kScaleCopiers, 1);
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
    return consume<Form::kTokens>(schedule, queues, TransposedReader<Form::kType>(), 0,
                                  shared.largest());
  }
  asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
  WaitOnce wait;
  if (producer >= 2) {
    wait();
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_transposed_scales<Form::kType>(tile, schedule.row_scales, queues.weights,
                                          [&] { return 1 / shared.largest(); });
    });
  } else if (producer == 1) {
    if (elect_one())
      for_each_tile(schedule,
                    [&](const Tile& tile) { copy_transposed_codes(tile, queues.weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, [&](const Tile& tile) {
      copy_tokens<2>(tile, Form::kTokens, queues.tokens, queues.barriers.tokens.full, wait);
    });
  }
}

void launch(const TransposedParams& p, const Call& call) {
  require(
      p.batches == 1 && CopyForms(p.weight, p.n).is_aligned(),
      "a transposed weight needs K a multiple of 64, codes aligned to 16 bytes and scales to 4");
  const CUtensorMap codes =
      map_codes(p.weight, p.k, p.n, 1, kTileRows / 2, kStageK, CU_TENSOR_MAP_SWIZZLE_64B);
  with_dense_schedule(p, codes, call, [&](auto dense) {
    dense.problem.params.row_scales = {};
    using Schedule = Transposed<decltype(dense)>;
    const Schedule schedule{dense, p.row_scales};
    launch_with_stages<TransposedStage>(
        schedule, kStages, call, [&](auto form, auto shape, auto slots) {
          launch_dependent<transposed_wgmma_kernel<decltype(form), Schedule>>(shape, call.stream,
                                                                              schedule, slots);
        });
  });
}

const Registered<TransposedParams> kRegistered("wgmma", launch);

}  // namespace
}  // namespace nvfp4::sm90a
