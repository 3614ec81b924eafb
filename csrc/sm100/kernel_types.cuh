// The collective-builder kernels.
//
// A cluster of one or two CTAs owns a 128- or 256-row by 128-column tile of one batch, and walks
// K in steps of 256. TMA brings codes and scales, and tcgen05.mma applies the scales itself.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "params.h"

namespace nvfp4::sm100 {

constexpr int kSharedMemoryLimit = 232448;

template <int kSmCount, FloatType kOutput>
struct KernelTypes {
  using Operand = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Output =
      cute::conditional_t<kOutput == FloatType::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;
  using Tile = cute::Shape<cute::Int<128 * kSmCount>, cute::_128, cute::_256>;
  using Cluster = cute::Shape<cute::Int<kSmCount>, cute::_1, cute::_1>;
  using MainloopSchedule =
      cute::conditional_t<kSmCount == 1, cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
                          cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100>;
  using EpilogueSchedule =
      cute::conditional_t<kSmCount == 1, cutlass::epilogue::TmaWarpSpecialized1Sm,
                          cutlass::epilogue::TmaWarpSpecialized2Sm>;
  static constexpr int kOperandAlignment = 32;  // 16 bytes each
  static constexpr int kOutputAlignment = 8;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Output,
      cutlass::layout::RowMajor, kOutputAlignment, Output, cutlass::layout::RowMajor,
      kOutputAlignment, EpilogueSchedule>::CollectiveOp;

  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Operand,
      cutlass::layout::RowMajor, kOperandAlignment, Operand, cutlass::layout::ColumnMajor,
      kOperandAlignment, float, Tile, Cluster, Stages, MainloopSchedule>::CollectiveOp;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Arguments = typename Gemm::Arguments;

  // CUTLASS 4.2's automatic stage count can overrun shared memory.
  static_assert(Kernel::SharedStorageSize <= kSharedMemoryLimit);
};

}  // namespace nvfp4::sm100
