// The epilogue of SM100's tiles with the weight as A (layer_tiles.cuh).
//
// A thread has one row of the weight, which is one lane of tensor memory, and takes 64 tokens at a
// time. So a warp stores 32 neighbouring outputs at once, and a gate's value is in the next lane.
#pragma once

#include "cutlass/epilogue.cuh"
#include "sm100/fused/split_sums.cuh"

namespace nvfp4::sm100 {

struct LaneLayout {
  static constexpr int kRows = 1, kRowStep = 1, kGateLanes = 1, kSharers = 32;
  static constexpr int token(int i) { return i; }
  static constexpr int index(int i, int) { return i; }
};

template <class Products>
class LaneEpilogue : public block_scaled::EpilogueBase<Products> {
  using Base = block_scaled::EpilogueBase<Products>;
  using Sums = float[kPassTokens];

 public:
  // Two accumulators of 256 tokens overlap by one of these, which leaves room for the scales.
  using EpilogueTile = cute::Shape<cute::_128, cute::Int<kPassTokens>>;
  using CopyOpT2R = cute::SM100_TMEM_LOAD_32dp32b32x;
  static constexpr int ThreadCount = 128;
  static constexpr uint32_t TmaTransactionBytes = 0;

  __device__ LaneEpilogue(const Products& products, typename Base::SharedStorage&)
      : Base{products} {}

  template <bool kOverlaps, class Pipeline, class State, class Shape, class Tile, class Place,
            class Accumulators>
  __device__ auto operator()(Pipeline pipeline, State state, Shape, Tile, Place place,
                             const Accumulators& accumulators, typename Base::SharedStorage&) {
    constexpr int kPasses = cute::size<1>(Tile{}) / kPassTokens;
    const int l = cute::get<3>(place), batch = this->products.batch_of(l);
    const int row = cute::get<0>(place) * ThreadCount + threadIdx.x % ThreadCount;
    const PackedParams& p = this->products.params_of(l);
    const RowTerms terms = block_scaled::terms_of(p, batch, row);
    const uint32_t lanes = accumulators.data().get() + ((threadIdx.x % ThreadCount & ~31) << 16);
    // The next tile may start once the overlap is read. The first accumulator has it at its end.
    const bool backwards = kOverlaps && state.phase() == 0;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int column = (backwards ? kPasses - 1 - pass : pass) * kPassTokens;
      const int token = cute::get<1>(place) * kPasses * kPassTokens + column;
      Sums sums;
      load(lanes + column, sums, cute::make_index_sequence<32>{});
      cutlass::arch::fence_view_async_tmem_load();
      if (pass == (kOverlaps ? 0 : kPasses - 1)) pipeline.consumer_release(state);
      if (token >= p.tokens || (row & ~31) >= p.n) continue;
      if constexpr (kPasses == 1 && std::is_same_v<Products, block_scaled::Dense>) {
        const int splits = this->products.splits;
        if (splits > 1 && !SplitSums(p, splits, this->products.workspace).add(l, token, row, sums))
          continue;
      }
      store(p, terms, batch, token, row, sums);
    }
    ++state;
    return cute::make_tuple(state);
  }

 private:
  template <size_t... kIndex>
  __device__ static void load(uint32_t address, Sums& sums, cute::index_sequence<kIndex...>) {
    uint32_t bits[kPassTokens];
#pragma unroll
    for (int first = 0; first < kPassTokens; first += sizeof...(kIndex))
      CopyOpT2R::copy(address + first, bits[first + kIndex]...);
    memcpy(sums, bits, sizeof(sums));
  }

  __device__ static void store(const PackedParams& p, const RowTerms& terms, int batch, int token,
                               int row, Sums& sums) {
    if (p.k % 64 != 0) {
#pragma unroll
      for (int i = 0; i < kPassTokens; ++i)
        sums[i] = block_scaled::mended(p, batch, token + i, row, sums[i]);
      __syncwarp();
    }
    // A copy, which the stores cannot change.
    const Epilogue epilogue = p;
    const Corner corner{batch, token, row, int(p.n) - row, int(p.tokens) - token};
    Fragment<LaneLayout, kPassTokens>(epilogue, corner, sums).store(terms);
    __syncwarp();
  }
};

}  // namespace nvfp4::sm100
