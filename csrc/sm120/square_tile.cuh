// SM120's tile: CUTLASS's block-scaled mainloop on mma.sync, with this project's epilogue.
//
// A CTA takes 128 tokens, as A, by 128 rows of the weight, and walks K in steps of 128. One warp
// loads by TMA, and eight multiply. A thread ends with pairs of neighbouring rows for four tokens,
// and stores them from its registers, which leaves all of shared memory to the stages.
#pragma once

#include "block_scaled/grouped.cuh"

namespace nvfp4::sm120 {

using TileShape = cute::Shape<cute::_128, cute::_128, cute::_128>;

template <class Products>
class PairEpilogue : public block_scaled::EpilogueBase<Products> {
 public:
  __device__ explicit PairEpilogue(const Products& products)
      : block_scaled::EpilogueBase<Products>{products} {}

  // `sums` is [4, tokens / 2, rows / 2]: two rows of one token, and then those of another.
  template <class Shape, class Place, class Sums, class Mma, class Residue>
  __device__ void operator()(Shape, TileShape, Place place, Sums& sums, Mma mma, Residue,
                             int thread, char*) const {
    constexpr int kTokens = 2 * decltype(cute::size<1>(sums))::value;
    constexpr int kPairs = decltype(cute::size<2>(sums))::value;
    const int l = cute::get<3>(place), batch = this->products.batch_of(l);
    const PackedParams& p = this->products.params_of(l);
    const auto where = mma.get_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(TileShape{})));
    const int first_token = cute::get<0>(place) * 128, first_row = cute::get<1>(place) * 128;
    const auto row_of = [&](int pair) { return first_row + int(cute::get<1>(where(0, 0, pair))); };
    const auto for_each_pair = [&](auto body) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          const int token = first_token + int(cute::get<0>(where(i % 2 * 2, i / 2, 0)));
          body(pair, token, row_of(pair), sums(i % 2 * 2, i / 2, pair),
               sums(i % 2 * 2 + 1, i / 2, pair));
        }
      }
    };

    RowEpilogue factors[kPairs][2];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      factors[i / 2][i % 2] = block_scaled::factors_of(p, batch, row_of(i / 2) + i % 2);
    if (p.k % 64 != 0) {
      for_each_pair([&](int, int token, int row, float& first, float& second) {
        first = block_scaled::mended(p, batch, token, row, first);
        second = block_scaled::mended(p, batch, token, row + 1, second);
      });
    }
    // Copies, which the stores cannot change.
    const Epilogue epilogue = p;
    const int tokens = p.tokens, n = p.n;
    if (epilogue.gated) {
      for_each_pair([&](int pair, int token, int row, float gate, float value) {
        Outputs(epilogue, batch, token, row)
            .store_gated(0, 0, factors[pair][0].apply(gate), factors[pair][1].apply(value),
                         token < tokens && row < n);
      });
    } else if (has_pairs_of_rows(p)) {
      const OutputMatrix& out = epilogue.out;
      for_each_pair([&](int pair, int token, int row, float first, float second) {
        const uint32_t bits =
            round_pair(out.type, factors[pair][0].apply(first), factors[pair][1].apply(second));
        if (token < tokens && row < n)
          static_cast<uint32_t*>(out.data)[output_index(out, batch, token, row) / 2] = bits;
      });
    } else {
      for_each_pair([&](int pair, int token, int row, float first, float second) {
        block_scaled::store_singly(p, factors[pair][0], batch, token, row, first);
        block_scaled::store_singly(p, factors[pair][1], batch, token, row + 1, second);
      });
    }
    __syncwarp();
  }
};

template <class Products>
struct SquareTile {
  static constexpr bool kWeightIsA = false;
  static constexpr int kSharedBytes = 101376;
  using Form = block_scaled::Form<Products>;
  using Kernel = typename Form::template Kernel<
      cutlass::arch::Sm120, TileShape, 1, 5,
      std::conditional_t<Form::kGrouped, cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative,
                         cutlass::gemm::KernelTmaWarpSpecializedNvf4Sm120>,
      cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<PairEpilogue<Products>>>;

  static int64_t split_bytes(const PackedParams&, int) { return 0; }
};

}  // namespace nvfp4::sm120
