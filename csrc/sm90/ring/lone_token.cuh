// One token on the TMA ring. vector_ring.cuh divides the work.
//
// The token would fill only one of mma.sync's eight columns. Here each of a warp's eight blocks has
// a column, which is zero elsewhere. So the tensor cores keep the blocks' sums apart, and a scale
// multiplies one sum instead of 16 codes. Lane 4g + t reads blocks 2t and 2t + 1 of its rows, and
// gets just their sums. The two go through separate products with the same B operand, and half of
// each result is dropped.
#pragma once

#include "common/format/dequantizers.cuh"
#include "sm90/ring/token_layout.cuh"
#include "sm90/ring/vector_ring.cuh"

namespace nvfp4::ring {

template <FloatType kType>
class LoneToken {
  using Dequantizer = AnyOrderDequantizer<kType>;
  static constexpr bool kIsHalf = kType == FloatType::kFloat16;

 public:
  static constexpr float kRescale = kIsHalf ? 1 / Dequantizer::kCodeUnit : Dequantizer::kRescale;

  __device__ LoneToken(Pipe& pipe, int k_left) {
    const int column_k = threadIdx.x / 4 * kBlockSize;
    const auto* block = reinterpret_cast<const uint4*>(pipe.wait_until_full() + 2 * column_k);
    uint4 values[2] = {};
    // Past K the slot is stale, and a NaN there would survive the weights' zeros.
    if (threadIdx.x % 4 == threadIdx.x % 32 / 8 && column_k < k_left)
      values[0] = block[0], values[1] = block[1];
    pipe.empty_barrier_after(values[0].x | values[1].x).arrive();
    pipe.advance();
    if constexpr (!kIsHalf) enlarge(values);
    words_[0] = Dequantizer::shuffle(values[0]);
    words_[1] = Dequantizer::shuffle(values[1]);
  }

  template <bool kWhole>
  __device__ void accumulate(float2& sums, const PackedChunk<2> (&rows)[2]) const {
    float blocks[2][4] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t upper[4], lower[4] = {};
      Dequantizer::dequantize_unscaled(rows[0].codes[word], upper);
      if (kWhole) Dequantizer::dequantize_unscaled(rows[1].codes[word], lower);
      const uint4& b = words_[word % 2];
      mma<kType>(blocks[word / 2], {upper[0], lower[0], upper[1], lower[1]}, b.x, b.y);
      mma<kType>(blocks[word / 2], {upper[2], lower[2], upper[3], lower[3]}, b.z, b.w);
    }
    sums.x = add_blocks(sums.x, blocks[0][0], blocks[1][1], rows[0].scales);
    if (kWhole) sums.y = add_blocks(sums.y, blocks[0][2], blocks[1][3], rows[1].scales);
  }

 private:
  // Unscaled codes are worth 2^-126 in bfloat16, so their products would underflow. The values
  // make up for all of that, or for as much as the warp's largest allows, and `factor_` for the
  // rest.
  __device__ void enlarge(uint4 (&values)[2]) {
    __nv_bfloat162 pairs[8], largest = __float2bfloat162_rn(1);
    memcpy(pairs, values, sizeof(pairs));
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = __hmax2(largest, __habs2(pairs[i]));
    largest = __hmax2(largest, __lowhigh2highlow(largest));
    const uint32_t bits = __reduce_max_sync(kWholeWarp, bit_cast<uint32_t>(largest));
    const uint32_t powers = min(bits & 0x7F807F80u, 0x7F007F00u);  // finite, even for an infinity
    const auto growth = bit_cast<__nv_bfloat162>((2 * 127 + 126) * 0x00800080u - powers);
#pragma unroll
    for (int i = 0; i < 8; ++i) pairs[i] = __hmul2(pairs[i], growth);
    memcpy(values, pairs, sizeof(pairs));
    factor_ = __uint_as_float(powers << 16) / kRescale;
  }

  __device__ float add_blocks(float sum, float first, float second, uint32_t scales) const {
    const float2 pair = __half22float2(scale_pair(scales));
    return kIsHalf ? fmaf(first, pair.x, fmaf(second, pair.y, sum))
                   : fmaf(fmaf(first, pair.x, second * pair.y), factor_, sum);
  }

  uint4 words_[2];
  float factor_;
};

// Called by the adder.
template <bool kCluster, class Jobs>
__device__ void store_lone_token(const Source& source, const LinearParams& p, Inbox& inbox,
                                 float2* received, Pipe sums, Jobs panels, float rescale) {
  wait_for_earlier_kernels();
  while (!panels.done()) {
    const Job job = panels.next();
    const AdderRows rows(source, job);
    const RawRowPair raw = RawRowPair::load(p, job.batch, rows.first);
    float totals[2];
    const TokenScales<OneTokenLayout, 1> scale(p.token_scales, job.batch, job.token, 1);
    Fragment<OneTokenLayout, 2> fragment(p, {job.batch, job.token, rows.first, rows.stored, 1},
                                         totals, &scale);
    const RowTerms first = raw.finish(p, 0, rescale), second = raw.finish(p, 1, rescale);
    const float2 total = add_sums<kCluster>(source, sums, inbox, received);
    totals[0] = total.x;
    totals[1] = total.y;
    fragment.store(first, second);
  }
}

}  // namespace nvfp4::ring
