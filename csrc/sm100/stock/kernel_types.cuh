// The collective-builder kernels.
//
// A cluster of one or two CTAs owns a 128- or 256-row by 128-column tile of one batch, and walks
// K in steps of 256. TMA brings codes and scales, and tcgen05.mma applies the scales itself. The
// grouped kernel is persistent, and reads each group's shape, pointers and strides from arrays.
#pragma once

#include "cutlass/prelude.cuh"
// The rest of CUTLASS comes after that.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <tuple>

#include "params.h"

namespace nvfp4::sm100 {

constexpr int kSharedMemoryLimit = 232448;

template <int kSmCount, FloatType kOutput, bool kGrouped = false>
struct KernelTypes {
  using Operand = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
  using Output =
      cute::conditional_t<kOutput == FloatType::kFloat16, cutlass::half_t, cutlass::bfloat16_t>;
  using Tile = cute::Shape<cute::Int<128 * kSmCount>, cute::_128, cute::_256>;
  using Cluster = cute::Shape<cute::Int<kSmCount>, cute::_1, cute::_1>;
  template <class One, class Two, class GroupedOne, class GroupedTwo>
  using Variant = std::tuple_element_t<2 * kGrouped + kSmCount - 1,
                                       std::tuple<One, Two, GroupedOne, GroupedTwo>>;
  using MainloopSchedule = Variant<cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
                                   cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100,
                                   cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
                                   cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100>;
  // Always through shared memory: CUTLASS 4.2's direct grouped epilogue has a fault.
  using EpilogueSchedule =
      Variant<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm,
              cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
              cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>;
  using RowMajor =
      cute::conditional_t<kGrouped, cutlass::layout::RowMajor*, cutlass::layout::RowMajor>;
  using ColumnMajor =
      cute::conditional_t<kGrouped, cutlass::layout::ColumnMajor*, cutlass::layout::ColumnMajor>;
  using ProblemShape =
      cute::conditional_t<kGrouped, cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                          cute::Shape<int, int, int, int>>;
  static constexpr int kOperandAlignment = 32;  // 16 bytes each
  static constexpr int kOutputAlignment = 8;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Output, RowMajor,
      kOutputAlignment, Output, RowMajor, kOutputAlignment, EpilogueSchedule>::CollectiveOp;

  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
      sizeof(typename Epilogue::SharedStorage))>;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, Operand, RowMajor,
      kOperandAlignment, Operand, ColumnMajor, kOperandAlignment, float, Tile, Cluster, Stages,
      MainloopSchedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<ProblemShape, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Arguments = typename Gemm::Arguments;

  // CUTLASS 4.2's automatic stage count can overrun shared memory.
  static_assert(Kernel::SharedStorageSize <= kSharedMemoryLimit);
};

}  // namespace nvfp4::sm100
