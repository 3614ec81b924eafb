// The epilogue of the experts' kernel. Each consumer warpgroup lays its outputs out in shared
// memory, and TMA stores them while the next tile is multiplied.
#pragma once

#include "sm90a/experts/job.cuh"
#include "sm90a/mainloop/mainloop.cuh"

namespace nvfp4::sm90a {

// A store has to stop at its piece's end, and TMA stops only at a map's. So the map has a window of
// rows for each place at which a piece may end. Nothing ahead of the output is touched.
inline CUtensorMap map_output(const LinearParams& p, int columns) {
  const int64_t pitch = 2 * p.out.row_stride;
  const auto* start = static_cast<const uint8_t*>(p.out.data) - kLargestPiece * pitch;
  return make_tensor_map({start, 2 * int64_t{columns}, kLargestPiece, p.tokens + 1, pitch, pitch},
                         128 >> p.gated, kBoxTokens,
                         p.gated ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

// A warpgroup's outputs have to be contiguous. In the shuffled order, a gated one has a word of
// each block, and a plain lane has a pair.
__device__ inline LaneRows rows_for_output(const ExpertJob& job) {
  const int group = threadIdx.x / 128, warp = threadIdx.x / 32 % 4, quad = threadIdx.x / 4 % 8;
  if (!job.shuffles_output) return {};
  if (job.problem.params.gated) return {32 * warp + 16 * group + 2 * quad, 1};
  return {64 * group + 16 * warp + quad / 4 * 8 + quad % 4, 4};
}

// Where the lane's first output lies in its warpgroup's part of a row, in bytes.
__device__ inline int output_byte(const ExpertJob& job) {
  const int warp = threadIdx.x / 32 % 4, quad = threadIdx.x / 4 % 8;
  const bool gated = job.problem.params.gated;
  if (!job.shuffles_output) return (32 * warp + 4 * quad) >> gated;
  return gated ? quad % 4 * 16 + 4 * warp + quad / 4 * 2 : 16 * quad + 4 * warp;
}

// For light pieces, whose few outputs are not worth the barriers.
class DirectOutput {
 public:
  __device__ DirectOutput(const ExpertJob& job, uint8_t*)
      : job_(job),
        place_(kept(threadIdx.x / 128 * 64 + (output_byte(job) / 2 << job.problem.params.gated))) {}

  template <int kCount, class GetScales>
  __device__ void store(const Unit& unit, int row, FloatType, float (&sums)[kCount], RowTerms first,
                        RowTerms second, GetScales) const {
    const LinearParams& p = job_.problem.params;
    const int own = threadIdx.x % 4 * 2;
    const Corner corner{0, unit.token + own, row + place_,
                        (job_.out_columns << p.gated) - row - place_, unit.tokens - own};
    Fragment<MmaLayout, kCount, Terms::kOfExperts, false>(p, corner, sums)
        .store(first, second, job_.problem.pairs);
    __syncwarp();
  }

 private:
  const ExpertJob& job_;
  const int place_;  // as a row of the tile, were the output in the natural order
};

class StagedOutput {
 public:
  using Scales = TokenScales<MmaLayout, kLargestPiece / 4>;

  __device__ StagedOutput(const ExpertJob& job, uint8_t* staging) : job_(job), staging_(staging) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      places_[i] =
          kept(shared_address(staging) + offset_of(threadIdx.x % 4 * 2 + i, output_byte(job)));
    }
  }

  __device__ static Scales scales_of(const RowValues& scales, const Unit& unit) {
    const int own = threadIdx.x % 4 * 2;
    return {scales, 0, unit.token + own, unit.tokens - own};
  }

  // `scales()` gives the tokens', if they have any.
  template <int kCount, class GetScales>
  __device__ void store(const Unit& unit, int row, FloatType type, float (&sums)[kCount],
                        RowTerms first, RowTerms second, GetScales scales) const {
    const Epilogue& e = job_.problem.params;
    const auto for_each = [&](auto body) { for_each_token<0, kLargestPiece>(unit, sums, body); };
    if (e.token_scales.data) {
      const Scales own = scales();
      for_each([&](int i, float& a, float& b) { a *= own[i], b *= own[i]; });
    }
    if (e.has_late_terms()) {
      for_each([&](int, float& a, float& b) { a = first.apply(a), b = second.apply(b); });
      first = second = {1, 0};
      apply_late_activation<true>(
          e, [&](auto body) { for_each([&](int, float& a, float& b) { body(a, b); }); });
    }
    wait_until_free();
    if (e.gated) {
      const Gate gate(e);
      for_each([&](int i, float a, float b) {
        store_shared<2>(places_[i % 2] + i / 2 * 8 * 64,
                        round_pair(type, gate(first.apply(a), second.apply(b)), 0));
      });
      return send(unit, row, 0, unit.tokens);
    }
    const auto put = [&](int i, float a, float b) {
      store_shared<4>(places_[i % 2] + i / 2 * 8 % kStagedTokens * 128,
                      round_pair(type, first.apply(a), second.apply(b)));
    };
    for_each_token<0, kStagedTokens>(unit, sums, put);
    send(unit, row, 0, min(unit.tokens, kStagedTokens));
    if (2 * kCount <= kStagedTokens || unit.tokens <= kStagedTokens) return;
    wait_until_free();
    for_each_token<kStagedTokens, kLargestPiece>(unit, sums, put);
    send(unit, row, kStagedTokens, unit.tokens);
  }

  __device__ void wait_until_free() const {
    if (warp_ % 4 == 0) wait_until_stores_have_read();
    sync_threads(1 + warp_ / 4, 128);
  }

 private:
  // Calls body(i, sum of the first row, of the second) for the lane's tokens, by whole boxes.
  template <int kBegin, int kEnd, int kCount, class Body>
  __device__ __forceinline__ static void for_each_token(const Unit& unit, float (&sums)[kCount],
                                                        Body body) {
#pragma unroll
    for (int i = kBegin / 4; i < kEnd / 4 && i < kCount / 2; ++i) {
      if (4 * i % kBoxTokens == 0 && 4 * i > kBegin && 4 * i >= unit.tokens) break;
      body(i, sums[MmaLayout::index(i, 0)], sums[MmaLayout::index(i, 1)]);
    }
  }

  // As TMA swizzles rows of 64 or 128 bytes.
  __device__ int offset_of(int token, int byte) const {
    const int plain = (token << (7 - job_.problem.params.gated)) + byte;
    return plain ^ (plain >> 3 & (job_.problem.params.gated ? 0x30 : 0x70));
  }

  __device__ void send(const Unit& unit, int row, int begin, int end) const {
    const LinearParams& p = job_.problem.params;
    const int column = (row + warp_ / 4 * 64) >> p.gated, width = 64 >> p.gated;
    fence_async_proxy();
    sync_threads(1 + warp_ / 4, 128);
    if (!job_.maps_output) {
#pragma unroll 1
      for (int i = threadIdx.x % 128; i < (end - begin) * width; i += 128) {
        const int token = i >> (6 - p.gated), own = i & (width - 1);
        if (column + own < job_.out_columns)
          *address_of(p.out, 0, unit.token + begin + token, column + own) =
              *reinterpret_cast<const uint16_t*>(staging_ + offset_of(token, 2 * own));
      }
    } else if (warp_ % 4 == 0 && elect_one()) {
#pragma unroll 1
      for (int token = begin; token < end; token += kBoxTokens) {
        store_box(staging_ + (token - begin) * 2 * width, job_.out,
                  {column / 4, kLargestPiece - unit.tokens + token, unit.token + unit.tokens});
      }
      commit_stores();
    }
    __syncwarp();
  }

  const ExpertJob& job_;
  uint8_t* const staging_;
  const int warp_ = warp_index();
  uint32_t places_[2];  // of the lane's first two tokens
};

}  // namespace nvfp4::sm90a
