// A thread decodes 16 bytes of output from each of four neighbouring rows, so that a warp's stores
// are contiguous and its small loads overlap.
#pragma once

#include "common/addressing.cuh"
#include "common/decode.cuh"
#include "common/epilogue.cuh"
#include "common/math.h"
#include "sm80/convert.h"

namespace nvfp4::sm80 {

constexpr int kDequantizeThreads = 256;

template <FloatType kType>
struct Dequantizer {
  static constexpr int kRows = 4;
  static constexpr int kEarlyCtas = 1024;  // about as many as start before the wait ends
  static constexpr int kValues = kType == FloatType::kFloat32 ? 4 : 8;

  __host__ __device__ static int64_t threads(const DequantizeParams& p) {
    return p.batches * ceil_div(p.rows, kRows) * (p.k / kValues);
  }

  __device__ static void run(const DequantizeParams& p, int64_t thread) {
    if (thread >= threads(p)) return;
    const int64_t pieces = p.k / kValues, groups = ceil_div(p.rows, kRows), group = thread / pieces;
    const int k = (thread - group * pieces) * kValues;
    const int64_t batch = p.batches == 1 ? 0 : group / groups;
    const int64_t first_row = (group - batch * groups) * kRows;
    // A short launch is mostly the wait, and then one trip to memory. This takes the trip first.
    if (const int r = threadIdx.x % 8;
        r < kRows && first_row + r < p.rows && blockIdx.x < kEarlyCtas) {
      prefetch_to_l2(code_row(p.matrix, batch, first_row + r) + k / 2);
      prefetch_to_l2(scale_row(p.matrix, batch, first_row + r) +
                     scale_column(p.matrix, k / kBlockSize));
    }
    // A CTA's first thread always gets here, so no kernel ends before those ahead of it.
    wait_for_earlier_kernels();
    uint32_t codes[kRows], scales[kRows];
    float global_scales[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = min(first_row + r, p.rows - 1);
      codes[r] = load_bytes<kValues / 2>(code_row(p.matrix, batch, row) + k / 2);
      scales[r] =
          load_bytes<1>(scale_row(p.matrix, batch, row) + scale_column(p.matrix, k / kBlockSize));
      global_scales[r] = read_scale(p.global_scales, batch, row);
    }
    uint4* out = static_cast<uint4*>(p.out) + (batch * p.rows + first_row) * pieces + k / kValues;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (first_row + r < p.rows) out[r * pieces] = decode(codes[r], scales[r], global_scales[r]);
    }
  }

  __device__ static uint4 decode(uint32_t codes, uint32_t scale_byte, float global_scale) {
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
