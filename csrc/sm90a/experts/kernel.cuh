// Experts on wgmma, for any number of tokens each.
//
// Persistent CTAs take units of work in turn: a run of tiles of 128 rows, for one piece of an
// expert's tokens (pieces.h, job.cuh). Each piece is multiplied by the smallest wgmma that holds
// it, so an expert of up to 256 tokens is read once. One warpgroup loads the weight and gathers the
// tokens (loaders.cuh); two multiply (mainloop/mainloop.cuh), and store in the background
// (output.cuh). The light form has small pieces, and two CTAs an SM.
#pragma once

#include "common/format/shuffled_tokens.cuh"
#include "common/host/launch.cuh"
#include "common/work/experts.cuh"
#include "sm90a/experts/loaders.cuh"
#include "sm90a/experts/output.cuh"
#include "sm90a/mainloop/depth.cuh"

namespace nvfp4::sm90a {

// Calls body(TileSize) for a tile of kLeast to kMost tokens.
template <int kLeast, int kMost, class Body>
__device__ __forceinline__ void with_tile(int tile, Body body) {
  if constexpr (kLeast == kMost) {
    body(TileSize<kLeast>{});
  } else {
    constexpr int kUpper = tile_of_piece((kLeast + kMost) / 2 + 1);
    constexpr int kLower = kUpper - (tile_of_piece(kUpper - 8) == kUpper ? 16 : 8);
    if (tile < kUpper)
      with_tile<kLeast, kLower>(tile, body);
    else
      with_tile<kUpper, kMost>(tile, body);
  }
}

template <class Form>
__device__ __forceinline__ void multiply_pieces(const ExpertJob& job,
                                                const ExpertMemory<Form>& memory, Work work,
                                                Mainloop mainloop, uint8_t* staging) {
  using Reader = typename Form::Reader;
  constexpr bool kIsFp8 = Form::kIsFp8;
  const LinearParams& p = job.problem.params;
  const LaneRows rows = rows_for_output(job);
  const std::conditional_t<Form::kIsLight, DirectOutput, StagedOutput> output(job, staging);
  const int stages = ceil_div(int(p.k), kStageK);
  Reader reader(rows, job.problem.forms.paired_codes);
  for_each_unit(job, work, [&](const Unit& unit) __attribute__((always_inline)) {
    const int size = tile_of_piece(unit.tokens), kept_slots = memory.slots_to_keep(size, stages);
    // Only FP8 tokens always have scales, and leave registers for them.
    const auto scales = StagedOutput::scales_of(kIsFp8 ? p.token_scales : RowValues{}, unit);
    // Each size has its own mainloop, and those of a band share an epilogue.
    const auto take_run = [&](auto least, auto most) __attribute__((always_inline)) {
      constexpr int kMost = decltype(most)::kValue;
      Tile tile{{&job.problem, unit.expert, unit.row}, 0, stages * kStageK};
      if (!kIsFp8) reader.start(tile);
      const float scale = read_scale(p.row_scales, unit.expert, 0);
      RawRowPair terms{{{scale}, {scale}}};
#pragma unroll 1
      for (; tile.row < unit.row_end; tile.row += kTileRows) {
        if (kIsFp8) reader.start(tile);
        if (job.has_row_terms) {
          terms = {{RowTerms::load(p, unit.expert, tile.row + rows[0]),
                    RowTerms::load(p, unit.expert, tile.row + rows[1])}};
        }
        const int again = tile.row + kTileRows < unit.row_end ? kept_slots : 0;
        float sums[kMost / 2];
        with_tile<decltype(least)::kValue, kMost>(
            size, [&](auto own) __attribute__((always_inline)) {
              constexpr int kSize = decltype(own)::kValue, kSteps = Form::slot_steps(kSize);
              using Slot = TokenSlot<kSteps, kOctetStepBytes, kSteps * kOctetStepBytes>;
              float own_sums[kSize / 2];
              mainloop.multiply<kSize, Slot, true>(tile, reader, own_sums, again);
#pragma unroll
              for (int i = 0; i < kMost / 2; ++i) sums[i] = i < kSize / 2 ? own_sums[i] : 0;
            });
        output.store(
            unit, tile.row, kIsFp8 ? p.out.type : Reader::kType, sums,
            terms.finish(p, 0, Reader::kRescale), terms.finish(p, 1, Reader::kRescale),
            [&] { return kIsFp8 ? scales : StagedOutput::scales_of(p.token_scales, unit); });
      }
    };
    if constexpr (Form::kIsLight) {
      if (size <= 16) return take_run(TileSize<8>{}, TileSize<16>{});
      take_run(TileSize<24>{}, TileSize<kLargestLightPiece>{});
    } else {
      if (size <= 32) return take_run(TileSize<8>{}, TileSize<32>{});
      if (size <= 96) return take_run(TileSize<40>{}, TileSize<96>{});
      take_run(TileSize<112>{}, TileSize<kLargestPiece>{});
    }
  });
  wait_until_stores_have_read();
}

template <class Form>
__global__ void __launch_bounds__(kThreads, Form::kCtasPerSm)
    experts_wgmma_kernel(const __grid_constant__ ExpertJob job) {
  extern __shared__ __align__(1024) uint8_t expert_memory[];
  uint8_t* shared = kept_shared(expert_memory);
  auto& barriers = *reinterpret_cast<ExpertBarriers*>(shared);
  barriers.weights.init(kMaxSlots, 32 + 1, kConsumers);
  barriers.tokens.init(kMaxSlots, 32 * kGatherWarps, kConsumerWarps);
  if (threadIdx.x == 0 && job.problem.forms.maps_codes()) prefetch_map(job.problem.codes);
  if (threadIdx.x == 32 && job.maps_output) prefetch_map(job.out);
  __syncthreads();
  // In this order, so that the next product may read all but this one's output as it starts.
  if (!job.follows_experts) wait_for_earlier_kernels();
  let_next_kernel_start();
  const int counts[2] = {int(load_afresh<4>(&job.list.counts->pieces)),
                         int(load_afresh<4>(&job.list.counts->largest_tile))};
  const Work work{__shfl_sync(kWholeWarp, counts[0], 0),
                  __shfl_sync(kWholeWarp, best_runs(job, counts[0]), 0)};
  const ExpertMemory<Form> memory(job, __shfl_sync(kWholeWarp, counts[1], 0));
  uint8_t* staging = shared + sizeof(ExpertBarriers);
  uint8_t* slots = staging + 2 * memory.staging_bytes;
  const Pipe tokens(barriers.tokens, slots, memory.slot_bytes, memory.token_slots);
  const Pipe weights(barriers.weights, slots + memory.token_slots * memory.slot_bytes,
                     job.stage_bytes, memory.weight_slots);

  const int producer = warp_index() - kConsumerWarps;
  if (producer >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Form::kIsLight ? 48 : 56));
    if (producer == 0)
      load_weights(job, work, weights);
    else
      gather_tokens(job, memory, work, producer - 1, tokens);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Form::kIsLight ? 96 : 224));
    multiply_pieces<Form>(job, memory, work, {weights, tokens},
                          staging + warp_index() / 4 * memory.staging_bytes);
  }
}

constexpr int kFewTurns = 3;  // of units, for each CTA

// How a product stands among the launches around it.
struct ExpertPlace {
  const int32_t* tokens = nullptr;  // as ExpertJob's
  bool shuffles_output = false;     // whose rows are padded to match
  bool follows_experts = false;
  const float* fp8_row_factors = nullptr;
};

template <class Reader, bool kIsLight = false>
void launch_pieces(const LinearParams& p, const PieceList& list, const ExpertPlace& place, int run,
                   cudaStream_t stream) {
  using Form = ExpertForm<Reader, kIsLight>;
  check_experts({p});
  const int64_t pitch = p.x.row_stride << !Form::kIsFp8;
  require(run >= 1 && run <= 64 && list.is_light == kIsLight,
          "invalid configuration for the wgmma kernel");
  const int64_t pieces = most_pieces(p, kPieceLimitStep);
  require(pieces * ceil_div(p.n, kTileRows) <= 1 << 30, "too many tiles for the wgmma kernel");
  const auto halved = [&](int times) {
    const int tiles = ceil_div(run, 1 << times);
    return Runs{tiles, Divisor(ceil_div(p.n, tiles * kTileRows))};
  };
  // A whole MoE layer's routing is taken as random.
  const bool may_be_crowded = !place.tokens && !place.follows_experts;
  require(Form::kIsFp8 || p.out.type == Reader::kType,
          "experts' outputs have the type of their tokens");
  Problem problem = weight_problem(p, {kLargestPiece}, kLargestPiece, true);
  if (Reader::kTakesPairedRows) problem = with_paired_rows(problem);
  if (place.shuffles_output) problem.pairs = Pairs::kOfRows;
  problem.fp8_row_factors = place.fp8_row_factors;
  const int64_t x_bytes = Reader::kPermutes ? pitch : 2 * p.k;
  const bool maps_tokens = !kIsLight && !place.tokens && p.tokens > Form::tokens_with(2);
  if (maps_tokens) {
    problem.x = make_tensor_map({p.x.data, x_bytes, p.tokens, 1, pitch, 0}, step_bytes(1),
                                kBoxTokens, CU_TENSOR_MAP_SWIZZLE_128B);
  }
  const int columns = place.shuffles_output ? p.out.row_stride : p.n >> p.gated;
  const bool maps_output = p.out.column_stride == 1 && p.out.row_stride >= columns &&
                           aligned_to(16, p.out.data, 2 * p.out.row_stride, 2 * columns);
  const DeviceInfo& device = current_device();
  const int64_t units = pieces * halved(may_be_crowded ? kRunLengths - 1 : 0).count.value();
  const unsigned ctas = std::min<int64_t>(units, Form::kCtasPerSm * device.sm_count);
  const ExpertJob job{problem,
                      maps_output ? map_output(p, columns) : CUtensorMap{},
                      list,
                      place.tokens,
                      pitch,
                      int(x_bytes / 16),
                      columns,
                      maps_tokens,
                      maps_output,
                      place.shuffles_output,
                      place.follows_experts,
                      p.bias.data || p.row_scales.row_stride != 0,
                      {halved(0), halved(1), halved(2), halved(3)},
                      Divisor(ctas),
                      may_be_crowded ? kFewTurns * int(ctas) : 0,
                      int(sizeof(WeightStage::scales)) + problem.code_bytes(),
                      kIsLight ? 2 + has_fast_memory() : 4,
                      device.shared_bytes_of_one_in(Form::kCtasPerSm)};
  const int claimed =
      std::max(job.shared_bytes, device.shared_bytes_to_keep_to(ceil_div(ctas, device.sm_count)));
  launch_dependent<experts_wgmma_kernel<Form>>({ctas, kThreads, claimed}, stream, job);
}

}  // namespace nvfp4::sm90a
