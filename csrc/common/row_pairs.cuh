// The epilogue of the tiled kernels. A thread holds four sums for every eight tokens: two
// neighbouring rows, by two neighbouring tokens.
#pragma once

#include "common/epilogue.cuh"
#include "common/math.h"

namespace nvfp4 {

// Which two neighbouring outputs make an aligned word that needs no loads. Experts, whose outputs
// have no batch stride, may start at an odd token.
enum class Pairs { kNone, kOfRows, kOfTokens };

inline Pairs pairs_of(const LinearParams& p) {
  const OutputMatrix& out = p.out;
  if (!p.is_by_row() || !aligned_to(4, out.data, 2 * out.batch_stride)) return Pairs::kNone;
  if (has_pairs_of_rows(p)) return Pairs::kOfRows;
  if (out.row_stride == 1 && out.batch_stride != 0 && aligned_to(2, out.column_stride, p.tokens))
    return Pairs::kOfTokens;
  return Pairs::kNone;
}

__device__ inline void add_to(float* sums, float4 part) {
  sums[0] += part.x;
  sums[1] += part.y;
  sums[2] += part.z;
  sums[3] += part.w;
}

class RowPair {
 public:
  // Its factors, as loaded.
  struct Raw {
    RowEpilogue::Raw rows[2];
  };

  __device__ static Raw load(const LinearParams& p, int batch, int row) {
    return {{RowEpilogue::load(p, batch, row), RowEpilogue::load(p, batch, row + 1)}};
  }

  // It stores the tokens from `begin` to `end`, counted from this thread's first, `token`.
  __device__ RowPair(const LinearParams& p, int batch, int token, int row, int begin, int end,
                     const Raw& raw, float rescale)
      : p_(p),
        batch_(batch),
        token_(token),
        row_(row),
        begin_(begin),
        end_(end),
        rows_{RowEpilogue::finish(p, raw.rows[0], rescale),
              RowEpilogue::finish(p, raw.rows[1], rescale)} {}

  template <bool kMayGate, int kCount>
  __device__ void store(Pairs pairs, float (&sums)[kCount]) const {
    if (row_ >= p_.n) return;
    if (kMayGate && p_.gated) {
      store_gated(sums);
    } else if (pairs == Pairs::kNone) {
      store_singly(sums);
    } else if (pairs == Pairs::kOfTokens) {
      store_transposed(sums);
    } else if (p_.out.type == FloatType::kFloat16) {
      store_pairs<FloatType::kFloat16>(sums);
    } else {
      store_pairs<FloatType::kBFloat16>(sums);
    }
  }

 private:
  __device__ bool is_wanted(int offset) const { return offset >= begin_ && offset < end_; }

  __device__ uint16_t* first_of(int row) const {
    return static_cast<uint16_t*>(p_.out.data) + output_index(p_.out, batch_, token_, row);
  }

  // The usual case: a whole sector for each token and warp.
  template <FloatType kOutput, int kCount>
  __device__ void store_pairs(const float (&sums)[kCount]) const {
    const int64_t stride = p_.out.row_stride;
    uint16_t* out = first_of(row_);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      const uint32_t pair =
          round_pair(kOutput, rows_[0].apply(sums[at]), rows_[1].apply(sums[at + 2]));
      if (is_wanted(offset)) *reinterpret_cast<uint32_t*>(out + offset * stride) = pair;
    }
  }

  template <int kCount>
  __device__ void store_gated(const float (&sums)[kCount]) const {
    const Outputs out(p_, batch_, token_, row_);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      out.store_gated(offset, 0, rows_[0].apply(sums[at]), rows_[1].apply(sums[at + 2]),
                      is_wanted(offset));
    }
  }

  // For a GEMM whose larger operand is the left one.
  template <int kCount>
  __device__ void store_transposed(const float (&sums)[kCount]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (row_ + r >= p_.n) return;
      uint16_t* out = first_of(row_ + r);
#pragma unroll
      for (int offset = 0; offset < 2 * kCount; offset += 8) {
        const float* two = sums + offset / 2 + 2 * r;
        const uint32_t pair =
            round_pair(p_.out.type, rows_[r].apply(two[0]), rows_[r].apply(two[1]));
        if (is_wanted(offset)) *reinterpret_cast<uint32_t*>(out + offset) = pair;
      }
    }
  }

  // Shifting the sums down keeps this rare path a loop, and the sums in registers.
  template <int kCount>
  __device__ void store_singly(float (&sums)[kCount]) const {
#pragma unroll 1
    for (int first = 0; first < end_; first += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (is_wanted(first + i % 2) && row_ + i / 2 < p_.n)
          rows_[i / 2].store(p_, batch_, token_ + first + i % 2, row_ + i / 2, sums[i]);
      }
#pragma unroll
      for (int i = 4; i < kCount; ++i) sums[i - 4] = sums[i];
    }
  }

  const LinearParams& p_;
  const int batch_, token_, row_, begin_, end_;
  const RowEpilogue rows_[2];
};

}  // namespace nvfp4
