// The epilogue of every kernel that takes an Epilogue (params.h): from the sums in a thread's
// registers, its fragment, to the output.
//
// A row's scale and bias are one multiply-add on the way to the store. Each other term is a pass
// over the registers, which a launch that lacks the term skips.
#pragma once

#include "common/epilogue/activation.cuh"
#include "common/epilogue/terms.cuh"
#include "common/error.h"

namespace nvfp4 {

// A Layout says how a fragment lies. It has kRows rows, kRowStep apart. Its token i is token(i)
// after its first, and the sum of that token and row r is at index(i, r). Where a gate and its
// value are in two lanes, those are kGateLanes apart. kSharers lanes, spaced evenly over the
// warp, have the same tokens.
//
// This one is the accumulators of mma.sync and wgmma, with a lane's rows chosen to be neighbours.
struct MmaLayout {
  static constexpr int kRows = 2, kRowStep = 1, kGateLanes = 0, kSharers = 8;
  static constexpr int token(int i) { return i / 2 * 8 + i % 2; }
  static constexpr int index(int i, int r) { return i / 2 * 4 + i % 2 + 2 * r; }
};

struct OneTokenLayout : MmaLayout {
  static constexpr int kSharers = 1;
  static constexpr int index(int, int r) { return r; }
};

// Which two neighbouring outputs make an aligned word. Experts, whose outputs have no batch stride,
// may start at an odd token.
enum class Pairs { kNone, kOfRows, kOfTokens };

__host__ __device__ inline Pairs pairs_of(const LinearParams& p) {
  const OutputMatrix& out = p.out;
  if (!aligned_to(4, out.data, 2 * out.batch_stride)) return Pairs::kNone;
  if (out.column_stride == 1 && aligned_to(2, out.row_stride, p.n)) return Pairs::kOfRows;
  if (out.row_stride == 1 && out.batch_stride != 0 && aligned_to(2, out.column_stride, p.tokens))
    return Pairs::kOfTokens;
  return Pairs::kNone;
}

// A kernel that holds every size of tile would be far longer with terms that it is never given.
enum class Terms { kAll, kOfLayers, kOfExperts, kOfGroups };

inline void check_terms(const Epilogue& e, Terms terms) {
  require(terms != Terms::kOfLayers || !e.has_limits, "only experts have limits and an offset");
  require(terms != Terms::kOfExperts || e.beta == 0, "experts have no beta");
  require(terms != Terms::kOfGroups || !e.has_more_terms(),
          "groups have only row scales and a bias");
}

// Where a fragment starts, and which part of it is stored.
struct Corner {
  int batch;
  int token;
  int row;
  int rows;       // from `row` on
  int token_end;  // counted from `token`
  int token_begin = 0;
};

// Whole warps store together, unless each lane has its own tokens and gates. kPairsOddN speeds up
// an odd N, for a few registers.
template <class Layout, int kCount, Terms kTerms = Terms::kAll, bool kPairsOddN = (kCount > 8)>
class Fragment {
  static constexpr int kRows = Layout::kRows, kTokens = kCount / kRows;
  static constexpr bool kHasMore = kTerms != Terms::kOfGroups;

 public:
  using Scales = TokenScales<Layout, kTokens>;

  // Nothing reads `sums` before `store`, so this may go ahead of a wait for them. A kernel that
  // has the registers loads `scales` early; otherwise `store` loads them.
  __device__ Fragment(const Epilogue& epilogue, const Corner& at, float (&sums)[kCount],
                      const Scales* scales = nullptr)
      : e_(epilogue),
        at_(at),
        sums_(sums),
        scales_(scales),
        first_(address_of(e_.out, at.batch, at.token, at.row >> (kHasMore && e_.gated))) {}

  __device__ void store(RowTerms first, RowTerms second = {}, Pairs pairs = Pairs::kNone) {
    rows_[0] = first;
    rows_[1] = second;
    if (Layout::kGateLanes == 0 && pairs == Pairs::kOfRows && !(kHasMore && e_.has_more_terms()))
      return store_pairs_of_rows();  // first, since a jump over a pass misses the instruction cache
    if (kHasMore && e_.token_scales.data) scale_tokens();
    if (kHasMore && e_.has_late_terms()) apply_late_terms();
    if (kHasMore && e_.gated) return store_gated();
    if constexpr (Layout::kGateLanes == 0) {
      if (kHasMore && pairs == Pairs::kOfRows) return store_pairs_of_rows();
      if constexpr (kTokens > 1 && Layout::token(1) == 1 && kTerms != Terms::kOfExperts) {
        if (pairs == Pairs::kOfTokens) return store_pairs_of_tokens();
      }
    }
    store_singly();
  }

 private:
  __device__ void apply_late_terms() {
    for_each([&](int i, int r) { sum(i, r) = value(i, r); });
    rows_[0] = rows_[1] = {1, 0};
    if (kTerms != Terms::kOfExperts && e_.beta != 0) add_old_outputs();
    apply_late_activation<kTerms != Terms::kOfLayers>(e_, [&](auto body) {
      if constexpr (Layout::kGateLanes == 0) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) body(sum(i, 0), sum(i, 1));
      } else {
        for_each([&](int i, int r) {
          if (i % 2 == 1) return;
          trade(i, r);
          body(sum(i, r), sum(i + 1, r));
          trade(i, r);
        });
      }
    });
  }

  // Between the lanes of a gate and its value, so that each has both for one of two tokens, and
  // neither works out a sigmoid in vain. Doing it again undoes it.
  __device__ void trade(int i, int r) const {
    const bool odd = has_values();
    float &first = sum(i, r), &second = sum(i + 1, r);
    const float other = __shfl_xor_sync(kWholeWarp, odd ? first : second, Layout::kGateLanes);
    first = odd ? other : first;
    second = odd ? second : other;
  }

  __device__ void scale_tokens() {
    const Scales scales =
        scales_ ? *scales_ : Scales(e_.token_scales, at_.batch, at_.token, at_.token_end);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float scale = scales[i];
#pragma unroll
      for (int r = 0; r < kRows; ++r) sum(i, r) *= scale;
    }
  }

  // Many loads come before any use, so that they overlap.
  __device__ void add_old_outputs() {
    constexpr int kAtOnce = kCount % 32 == 0 ? 32 : kCount % 16 == 0 ? 16 : kCount;
    const uint16_t* token = first_;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      uint32_t old[kAtOnce];
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        const int i = (first + at) / kRows, r = at % kRows;
        old[at] = load_if<2>(token + row_offset(r), is_stored(i, r));
        if (r == kRows - 1) token = next_token(token, i);
      }
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        float& own = sum((first + at) / kRows, at % kRows);
        own = fmaf(e_.beta, float_of(old[at], e_.out.type), own);
      }
    }
  }

  __device__ void store_gated() const {
    // Copies, which the stores cannot change.
    const OutputMatrix out = e_.out;
    const Gate activate(e_);
    const auto store = [&](int token, int r, float gate, float value) {
      const uint16_t bits = round_pair(out.type, activate(gate, value), 0);
      if (has_token(token) && has_row(r))
        first_[token * out.row_stride + r * Layout::kRowStep / 2 * out.column_stride] = bits;
    };
    if constexpr (Layout::kGateLanes == 0) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) store(Layout::token(i), 0, value(i, 0), value(i, 1));
    } else {
      for_each([&](int i, int r) {
        if (i % 2 == 1) return;
        sum(i, r) = value(i, r);
        sum(i + 1, r) = value(i + 1, r);
        trade(i, r);
        store(Layout::token(i) + has_values(), r, sum(i, r), sum(i + 1, r));
      });
    }
  }

  // The usual case: a whole sector for each token and warp.
  __device__ void store_pairs_of_rows() const {
    if (!has_row(0)) return;
    const FloatType type = e_.out.type;
    const int64_t stride = e_.out.row_stride;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const uint32_t pair = round_pair(type, value(i, 0), value(i, kRows - 1));
      if (has_token(Layout::token(i)))
        *reinterpret_cast<uint32_t*>(first_ + Layout::token(i) * stride) = pair;
    }
  }

  // For a GEMM whose larger operand is the left one.
  __device__ void store_pairs_of_tokens() const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!has_row(r)) return;
      uint16_t* first = first_ + row_offset(r);
#pragma unroll
      for (int i = 0; i < kTokens; i += 2) {
        const uint32_t pair = round_pair(e_.out.type, value(i, r), value(i + 1, r));
        if (has_token(Layout::token(i)))
          *reinterpret_cast<uint32_t*>(first + Layout::token(i)) = pair;
      }
    }
  }

  // With an odd N, every other token still has aligned pairs.
  __device__ void store_singly() const {
    const OutputMatrix out = e_.out;
    const bool may_pair =
        kRows == 2 && Layout::kRowStep == 1 && out.column_stride == 1 && has_row(1);
    uint16_t* token = first_;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const uint32_t pair = round_pair(out.type, value(i, 0), value(i, kRows - 1));
      const bool pairs = kPairsOddN && may_pair && aligned_to(4, token);
      if (pairs && is_stored(i, 0)) *reinterpret_cast<uint32_t*>(token) = pair;
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        if (!pairs && is_stored(i, r))
          token[r * Layout::kRowStep * out.column_stride] = pair >> 16 * r;
      token += (Layout::token(i + 1) - Layout::token(i)) * out.row_stride;
    }
  }

  template <class Body>
  __device__ __forceinline__ static void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i / kRows, i % kRows);
  }

  // This hides how the address was made, or every token's offset would be kept in registers.
  __device__ const uint16_t* next_token(const uint16_t* token, int i) const {
    token += (Layout::token(i + 1) - Layout::token(i)) * e_.out.row_stride;
    asm("" : "+l"(token));
    return token;
  }

  __device__ float& sum(int i, int r) const { return sums_[Layout::index(i, r)]; }
  __device__ float value(int i, int r) const { return rows_[r].apply(sum(i, r)); }

  __device__ bool has_token(int token) const {
    return token >= at_.token_begin && token < at_.token_end;
  }
  __device__ bool has_row(int r) const { return r * Layout::kRowStep < at_.rows; }
  __device__ bool is_stored(int i, int r) const {
    return has_token(Layout::token(i)) && has_row(r);
  }

  // And not gates, where those are in two lanes.
  __device__ bool has_values() const { return at_.row % 2 != 0; }

  __device__ int64_t row_offset(int r) const { return r * Layout::kRowStep * e_.out.column_stride; }

  const Epilogue& e_;
  const Corner at_;
  float (&sums_)[kCount];
  const Scales* const scales_;
  uint16_t* const first_;
  RowTerms rows_[2];
};

__device__ inline void add_to(float* sums, float4 part) {
  sums[0] += part.x;
  sums[1] += part.y;
  sums[2] += part.z;
  sums[3] += part.w;
}

}  // namespace nvfp4
