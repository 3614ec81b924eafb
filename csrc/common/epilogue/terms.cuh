// The terms of the epilogue that come from memory. A kernel loads them early, where it can.
#pragma once

#include "common/epilogue/values.cuh"
#include "common/math.h"

namespace nvfp4 {

// The terms that one row of the weight has.
struct RowTerms {
  float scale;
  float bias;

  // As loaded. Nothing waits for the loads until `finish`.
  struct Raw {
    float scale;
    uint32_t bias;
  };

  __device__ static void prefetch(const LinearParams& p, int64_t batch, int64_t row) {
    if (row >= p.n) return;
    if (p.row_scales.data) prefetch_to_l2(row_value_at(p.row_scales, batch, row));
    if (p.bias.data) prefetch_to_l2(row_value_at(p.bias, batch, row));
  }

  // Rows past the end read nothing.
  __device__ static Raw load(const LinearParams& p, int64_t batch, int64_t row) {
    Raw raw{};
    if (row < p.n) {
      raw.scale = read_scale(p.row_scales, batch, row);
      if (p.bias.data) raw.bias = load_bits(row_value_at(p.bias, batch, row), p.bias.type);
    }
    return raw;
  }

  // `rescale` undoes the dequantiser's power of two.
  __device__ static RowTerms finish(const Epilogue& p, const Raw& raw, float rescale) {
    return {rescale * p.alpha * raw.scale, float_of(raw.bias, p.bias.type)};
  }

  __device__ float apply(float sum) const { return fmaf(sum, scale, bias); }
};

// The same for two neighbouring rows.
struct RawRowPair {
  RowTerms::Raw rows[2];

  __device__ static RawRowPair load(const LinearParams& p, int batch, int row) {
    return {{RowTerms::load(p, batch, row), RowTerms::load(p, batch, row + 1)}};
  }

  __device__ RowTerms finish(const Epilogue& p, int r, float rescale) const {
    return RowTerms::finish(p, rows[r], rescale);
  }
};

// The scales of a fragment's tokens (fragment.cuh). Lanes that have the same tokens each load a
// part, so they cost few registers and can be loaded long before their use.
template <class Layout, int kTokens>
class TokenScales {
  static constexpr int kSharers = Layout::kSharers, kStep = 32 / kSharers;

 public:
  // `count` tokens exist, from `token` on.
  __device__ TokenScales(const RowValues& scales, int batch, int token, int count) {
    if (!scales.data) return;
#pragma unroll
    for (int i = 0; i < kTokens; i += kSharers) {
      const int own = Layout::token(i + int(threadIdx.x % 32) / kStep);
      parts_[i / kSharers] = load_if<4>(row_value_at(scales, batch, token + own), own < count);
    }
  }

  __device__ float operator[](int i) const {
    const float part = __uint_as_float(parts_[i / kSharers]);
    if (kSharers == 1) return part;
    return __shfl_sync(kWholeWarp, part, i % kSharers * kStep + threadIdx.x % kStep);
  }

 private:
  uint32_t parts_[ceil_div(kTokens, kSharers)] = {};
};

}  // namespace nvfp4
