// SM120's tile: CUTLASS's block-scaled mainloop on mma.sync, with this project's epilogue.
//
// A CTA takes 128 tokens, as A, by 128 rows of the weight, and walks K in steps of 128. One warp
// loads by TMA, and eight multiply. A thread ends with pairs of neighbouring rows for four tokens,
// and stores them from its registers, which leaves all of shared memory to the stages.
#pragma once

#include "cutlass/grouped.cuh"

namespace nvfp4::sm120 {

using TileShape = cute::Shape<cute::_128, cute::_128, cute::_128>;

// A pair of rows, for the four tokens that a thread has.
struct PairLayout : MmaLayout {
  static constexpr int kSharers = 1;
  static constexpr int token(int i) { return i / 2 * 64 + i % 2 * 8; }
  static constexpr int index(int i, int r) { return 2 * i + r; }
};

template <class Products>
class PairEpilogue : public block_scaled::EpilogueBase<Products> {
 public:
  __device__ explicit PairEpilogue(const Products& products)
      : block_scaled::EpilogueBase<Products>{products} {}

  // `sums` is [4, tokens / 2, rows / 2]: two rows of one token, and then those of another.
  template <class Shape, class Place, class Sums, class Mma, class Residue>
  __device__ void operator()(Shape, TileShape, Place place, Sums& sums, Mma mma, Residue,
                             int thread, char*) const {
    constexpr int kPairs = decltype(cute::size<2>(sums))::value;
    const int l = cute::get<3>(place), batch = this->products.batch_of(l);
    const PackedParams& p = this->products.params_of(l);
    const auto where = mma.get_slice(thread).partition_C(
        cute::make_identity_tensor(cute::take<0, 2>(TileShape{})));
    using TokenStep = decltype(cute::basis_value(cute::stride<1>(where.layout())));
    static_assert(decltype(cute::size<1>(sums))::value == 2 &&
                  std::decay_t<TokenStep>::value == PairLayout::token(2));
    const int token = cute::get<0>(place) * 128 + int(cute::get<0>(where(0, 0, 0)));
    const auto row_of = [&](int pair) {
      return cute::get<1>(place) * 128 + int(cute::get<1>(where(0, 0, pair)));
    };

    const TokenScales<PairLayout, 4> scales(p.token_scales, batch, token, int(p.tokens) - token);
    RowTerms terms[kPairs][2];
    float own[kPairs][8];
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i)
      terms[i / 2][i % 2] = block_scaled::terms_of(p, batch, row_of(i / 2) + i % 2);
#pragma unroll
    for (int i = 0; i < 8 * kPairs; ++i) own[i / 8][i % 8] = sums(i % 4, i / 4 % 2, i / 8);
    if (p.k % 64 != 0) {
#pragma unroll
      for (int i = 0; i < 8 * kPairs; ++i) {
        own[i / 8][i % 8] = block_scaled::mended(p, batch, token + PairLayout::token(i % 8 / 2),
                                                 row_of(i / 8) + i % 2, own[i / 8][i % 8]);
      }
    }
    // Copies, which the stores cannot change.
    const Epilogue epilogue = p;
    const int tokens = p.tokens, n = p.n;
    const Pairs pairs = pairs_of(p);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const Corner corner{batch, token, row_of(pair), n - row_of(pair), tokens - token};
      Fragment<PairLayout, 8>(epilogue, corner, own[pair], &scales)
          .store(terms[pair][0], terms[pair][1], pairs);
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
