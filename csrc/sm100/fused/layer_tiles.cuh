// SM100's tiles for layers: CUTLASS's block-scaled mainloop, with lane_epilogue.cuh.
//
// The weight is A, so that few tokens waste little of a tile. One SM takes 128 of its rows, or a
// pair takes 256, by 64 to 256 tokens, and walks K in steps of 256. Where tiles are fewer than SMs,
// the narrowest splits K (split_sums.cuh).
#pragma once

#include "cutlass/grouped.cuh"
#include "sm100/fused/lane_epilogue.cuh"

namespace nvfp4::sm100 {

template <int kRows, int kTokens, int kStages, class Products>
struct LayerTile {
  static constexpr bool kWeightIsA = true;
  static constexpr int kSharedBytes = 232448;
  static constexpr int kSms = kRows / 128;
  using Form = block_scaled::Form<Products>;
  using Schedule = std::conditional_t<
      Form::kGrouped,
      std::conditional_t<kSms == 1, cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100>,
      std::conditional_t<kSms == 1, cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
                         cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100>>;
  using Kernel = typename Form::template Kernel<
      cutlass::arch::Sm100, cute::Shape<cute::Int<kRows>, cute::Int<kTokens>, cute::_256>, kSms,
      kStages, Schedule,
      cutlass::epilogue::collective::detail::Sm100TmaWarpSpecializedAdapter<
          LaneEpilogue<Products>>>;

  // 0 if this tile cannot split.
  static int64_t split_bytes(const PackedParams& p, int splits) {
    return kTokens == kPassTokens && splits <= 255 ? SplitSums(p, splits, nullptr).bytes() : 0;
  }
};

}  // namespace nvfp4::sm100
