// A thread dequantises 16 bytes of output from each of four neighbouring rows, so that a warp's
// stores are contiguous and its small loads overlap.
//
// A short launch is mostly latency, so it may guess: it dequantises its input while earlier kernels
// still run, stores that once they finish, and stores again if a second read finds other bytes.
#pragma once

#include "common/epilogue/values.cuh"
#include "common/format/addressing.cuh"
#include "common/format/convert.cuh"
#include "common/format/dequantizers.cuh"
#include "common/format/shuffled_tokens.cuh"
#include "common/math.h"
#include "sm80/convert/convert.h"

namespace nvfp4::sm80 {

constexpr int kDequantizeThreads = 256;

// If kShuffled, K is whole runs of common/format/shuffled_tokens.cuh, and the output is in that
// order.
template <FloatType kType, bool kShuffled = false>
struct Dequantizer {
  static constexpr int kRows = 4;
  static constexpr int kValues = kType == FloatType::kFloat32 ? 4 : 8;

  __host__ __device__ static int64_t threads(const DequantizeParams& p) {
    return p.batches * ceil_div(p.rows, kRows) * (p.k / kValues);
  }

  // A guess is in bfloat16, with no global scales.
  template <bool kGuess>
  __device__ static void run(const DequantizeParams& p, int64_t thread) {
    // Whole warps shuffle, so the last one's spare lanes repeat a run, and store nothing.
    const bool is_spare = thread >= threads(p);
    if (kShuffled ? thread / 32 * 32 >= threads(p) : is_spare) return;
    if (kShuffled && is_spare) thread %= 8;
    const int64_t pieces = p.k / kValues, groups = ceil_div(p.rows, kRows), group = thread / pieces;
    const int piece = thread - group * pieces;
    const int k = kShuffled ? k_to_shuffle(piece) : piece * kValues;
    const int64_t batch = p.batches == 1 ? 0 : group / groups;
    const int64_t first_row = (group - batch * groups) * kRows;
    const auto load = [&](uint32_t (&codes)[kRows], uint32_t (&scales)[kRows]) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int64_t row = min(first_row + r, p.rows - 1);
        const uint8_t* code = code_row(p.matrix, batch, row) + k / 2;
        const uint8_t* scale =
            scale_row(p.matrix, batch, row) + scale_column(p.matrix, k / kBlockSize);
        codes[r] = kGuess ? load_afresh<kValues / 2>(code) : load_bytes<kValues / 2>(code);
        scales[r] = kGuess ? load_afresh<1>(scale) : load_bytes<1>(scale);
      }
    };
    uint4* out = static_cast<uint4*>(p.out) + (batch * p.rows + first_row) * pieces + piece;
    const auto is_wanted = [&](int r) { return !is_spare && first_row + r < p.rows; };
    const auto arranged = [](uint4 values) { return kShuffled ? shuffle_in_quad(values) : values; };
    uint32_t old_codes[kRows], old_scales[kRows], codes[kRows], scales[kRows];
    uint4 guesses[kRows];
    if constexpr (kGuess) {
      load(old_codes, old_scales);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        guesses[r] = arranged(dequantize_unscaled(old_codes[r], old_scales[r]));
      finish_first(guesses);
    }
    // A CTA's first thread always gets here, so no kernel ends before those ahead of it.
    wait_for_earlier_kernels();
    load(codes, scales);
    float global_scales[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      global_scales[r] =
          kGuess ? 1 : read_scale(p.global_scales, batch, min(first_row + r, p.rows - 1));
      if (kGuess && is_wanted(r)) out[r * pieces] = guesses[r];
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const bool stored = kGuess && codes[r] == old_codes[r] && scales[r] == old_scales[r];
      if (kShuffled ? __all_sync(kWholeWarp, stored) : stored || !is_wanted(r)) continue;
      const uint4 values = arranged(dequantize(codes[r], scales[r], global_scales[r]));
      if (is_wanted(r)) out[r * pieces] = values;
    }
  }

  // The assembler would move this work after the wait, unless a branch needs it.
  __device__ static void finish_first(const uint4 (&values)[kRows]) {
    uint32_t all = ~0u;
#pragma unroll
    for (const uint4& four : values) all &= four.x & four.y & four.z & four.w;
    if (all == ~0u) __nanosleep(0);
  }

  __device__ static uint4 dequantize_unscaled(uint32_t codes, uint32_t scale_byte) {
    using Dequantizer = OrderedDequantizer<FloatType::kBFloat16>;
    const Dequantizer::Scales scales =
        Dequantizer::with_offsets(Dequantizer::convert_scales(scale_byte));
    uint4 values;
    Dequantizer::dequantize(codes, scales, 0, values.x, values.y);
    Dequantizer::dequantize(codes >> 16, scales, 0, values.z, values.w);
    return values;
  }

  __device__ static uint4 dequantize(uint32_t codes, uint32_t scale_byte, float global_scale) {
    // Under the exponent of 2^15, a byte in bits 8 to 15 counts in ones.
    constexpr float kOffset = 0x1p15f + kCodeBias;
    const float half_scale = 0.5f * __low2float(scale_pair(scale_byte));
    float v[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const uint32_t bits =
          prmt(biased_bytes(codes >> i / 4 * 16), 0x47000000u, 0x7404 + i % 4 * 0x10);
      v[i] =
          __fmul_rn(fmaf(__uint_as_float(bits), half_scale, -kOffset * half_scale), global_scale);
    }
    if constexpr (kType == FloatType::kFloat32) {
      return bit_cast<uint4>(float4{v[0], v[1], v[2], v[3]});
    } else {
      return {round_pair(kType, v[0], v[1]), round_pair(kType, v[2], v[3]),
              round_pair(kType, v[4], v[5]), round_pair(kType, v[6], v[7])};
    }
  }
};

}  // namespace nvfp4::sm80
