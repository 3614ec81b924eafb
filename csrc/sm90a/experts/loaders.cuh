// The producer warpgroup of the experts' kernel: one warp for the weight, and three for the tokens.
#pragma once

#include "sm90a/experts/job.cuh"
#include "sm90a/mainloop/producers.cuh"

namespace nvfp4::sm90a {

constexpr int kGatherWarps = 3;

// A lane copies the scales of four rows, 32 apart.
__device__ inline void load_weights(const ExpertJob& job, Work work, Pipe pipe) {
  const Problem& problem = job.problem;
  const LinearParams& p = problem.params;
  const int lane = threadIdx.x % 32, quad_stride = scale_quad_stride(p.weight), k_end = p.k;
  const int64_t to_32_rows = scale_row(p.weight, 0, 32) - p.weight.scales,
                to_next_tile = scale_row(p.weight, 0, kTileRows) - p.weight.scales;
  WaitOnce no_wait(false);
  for_each_unit(job, work, [&](const Unit& unit) {
    const uint8_t* scales = scale_row(p.weight, unit.expert, unit.row + lane);
    if (lane == 0) RowTerms::prefetch(p, unit.expert, unit.row);
#pragma unroll 1
    for (int row = unit.row; row < unit.row_end; row += kTileRows, scales += to_next_tile) {
      const Tile tile{{&problem, unit.expert, row}};
      if (job.has_row_terms) {
        RowTerms::prefetch(p, unit.expert, row + 4 * lane);
        if (problem.fp8_row_factors && row + 4 * lane < p.n)
          prefetch_to_l2(problem.fp8_row_factors + unit.expert * p.n + row + 4 * lane);
      }
      const uint8_t* from = scales;
#pragma unroll 1
      for (int k = 0; k < k_end; k += kStageK, from += kStageSteps * quad_stride, pipe.advance()) {
        auto& stage = *reinterpret_cast<WeightStage*>(pipe.wait_until_free());
        if (elect_one()) load_codes<false, true>(tile, k, pipe, no_wait);
        const int count = unsigned(k_end - k) / kBlockSize, rows = unit.row_end - row - lane;
        copy_scale_rows<false, 32>(problem.forms, stage, quad_stride, [&](int i) {
          return ScaleRow{from + i * to_32_rows, 32 * i < rows ? count : 0};
        });
        if (!problem.forms.maps_codes()) copy_narrow_codes<32>(tile, k, stage);
        pipe.full_barrier().arrive_after_copies();
        __syncwarp();
      }
    }
  });
  wait_for_own_copies();
}

// A slot has octet after octet, each with all its steps. The warps take the octets in turn, and
// eight lanes copy a step of one token. Rows past a piece's end stay stale, and are not stored.
// The barrier completes once the bytes have landed, and wgmma then reads them with no proxy fence.
template <class Form, int kSteps>
__device__ void gather_piece(const ExpertJob& job, const Unit& unit, int warp, int passes,
                             int slots, Pipe& pipe) {
  constexpr int kOctets = ceil_div(Form::tokens_with(kSteps) / 8, kGatherWarps);
  const int piece = threadIdx.x % 8, first = 8 * warp + threadIdx.x % 32 / 8;
  int tokens[kOctets][2];
#pragma unroll
  for (int i = 0; i < 2 * kOctets; ++i) {
    const int row = first + i / 2 * 8 * kGatherWarps + i % 2 * 4;
    tokens[i / 2][i % 2] = job.tokens ? load_if<4>(job.tokens + unit.token + row, row < unit.tokens)
                                      : unit.token + row;
  }
  const int own = warp * kSteps * kOctetStepBytes + first % 8 * 128 + (piece ^ first % 8) * 16;
#pragma unroll 1
  for (; passes > 0; --passes) {
    const uint8_t* from = static_cast<const uint8_t*>(job.problem.params.x.data) + 16 * piece;
    int left = job.x_pieces - piece;
#pragma unroll 1
    for (int slot = slots; slot > 0; --slot, from += 128 * kSteps, left -= 8 * kSteps) {
      const uint32_t to = shared_address(pipe.wait_until_free()) + own;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (8 * (warp + octet * kGatherWarps) >= unit.tokens) break;
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          const int half = i / kSteps, step = i % kSteps;
          const int offset = (octet * kGatherWarps * kSteps + step) * kOctetStepBytes + half * 512;
          copy_async_if((to ^ half * 64) + offset,
                        from + uint64_t{unsigned(tokens[octet][half])} * job.x_pitch + 128 * step,
                        first + 8 * kGatherWarps * octet + 4 * half < unit.tokens, 8 * step < left);
        }
      }
      pipe.full_barrier().arrive_after_copies();
      pipe.advance();
    }
  }
}

// For sorted tokens, in slots of one step. With so many, cp.async would not keep up with the tensor
// cores. The warps take boxes in turn, and the last box may run into the next piece.
__device__ inline void load_piece(const ExpertJob& job, const Unit& unit, int warp, int passes,
                                  int slots, Pipe& pipe) {
  constexpr int kStep = kGatherWarps * kBoxTokens;
  const int first = warp * kBoxTokens;
  const int bytes = ceil_div(unit.tokens - first, kStep) * step_bytes(kBoxTokens);
#pragma unroll 1
  for (; passes > 0; --passes) {
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot, pipe.advance()) {
      uint8_t* to = pipe.wait_until_free();
      if (elect_one()) {
        pipe.full_barrier().arrive_and_expect(bytes);
#pragma unroll 1
        for (int row = first; row < unit.tokens; row += kStep) {
          load_box(to + step_bytes(row), job.problem.x,
                   {slot * step_bytes(1) / kWordBytes, unit.token + row, 0}, pipe.full_barrier());
        }
      } else {
        pipe.full_barrier().arrive();
      }
      __syncwarp();
    }
  }
}

template <class Form>
__device__ void gather_tokens(const ExpertJob& job, const ExpertMemory<Form>& memory, Work work,
                              int warp, Pipe pipe) {
  const int stages = ceil_div(int(job.problem.params.k), kStageK);
  wait_for_earlier_kernels();
  for_each_unit(job, work, [&](const Unit& unit) {
    const int tile = tile_of_piece(unit.tokens), steps = Form::slot_steps(tile);
    const int passes =
        memory.slots_to_keep(tile, stages) ? 1 : ceil_div(unit.row_end - unit.row, kTileRows);
    const int slots = stages * Form::slots_of_stage(tile);
    if constexpr (!Form::kIsFp8) {
      if (steps == 4) return gather_piece<Form, 4>(job, unit, warp, passes, slots, pipe);
    }
    if constexpr (!Form::kIsLight) {
      if (steps == 1 && job.maps_tokens) return load_piece(job, unit, warp, passes, slots, pipe);
      if (steps == 1) return gather_piece<Form, 1>(job, unit, warp, passes, slots, pipe);
    }
    gather_piece<Form, 2>(job, unit, warp, passes, slots, pipe);
  });
  wait_for_own_copies();
}

}  // namespace nvfp4::sm90a
