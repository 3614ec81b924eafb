// Launches one batched product on a CUTLASS kernel. `Types` has its Kernel, and kWeightIsA.
#pragma once

#include <climits>

#include "cutlass/epilogue.cuh"
// After CUTLASS's first header.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "common/host/device.h"
#include "common/host/registry.h"

namespace nvfp4::block_scaled {

// Stages are counted by hand: CUTLASS 4.2's automatic count can overrun shared memory.
template <class Products>
struct Form {
  static constexpr bool kGrouped = std::is_same_v<Products, Grouped>;
  template <class Layout>
  using Each = std::conditional_t<kGrouped, Layout*, Layout>;
  using Nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;

  template <class Arch, class Tile, int kSms, int kStages, class Schedule, class Epilogue>
  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      std::conditional_t<kGrouped, cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                         cute::Shape<int, int, int, int>>,
      typename cutlass::gemm::collective::CollectiveBuilder<
          Arch, cutlass::arch::OpClassBlockScaledTensorOp, Nvfp4, Each<cutlass::layout::RowMajor>,
          32, Nvfp4, Each<cutlass::layout::ColumnMajor>, 32, float, Tile,
          cute::Shape<cute::Int<kSms>, cute::_1, cute::_1>,
          cutlass::gemm::collective::StageCount<kStages>, Schedule>::CollectiveOp,
      Epilogue>;
};

inline void check_params(const PackedParams& p) {
  require(p.tokens > 0 && p.n > 0 && p.k > 0 && p.k % 32 == 0 && p.batches > 0,
          "the CUTLASS kernels need a non-empty problem, and K a multiple of 32");
  for (const auto& [x, rows] : {std::pair(p.packed_x, p.tokens), std::pair(p.weight, p.n)}) {
    require(x.scale_layout == ScaleLayout::kBlocked &&
                aligned_to(16, x.codes, x.row_stride, x.batch_stride, x.scales),
            "the CUTLASS kernels need blocked scales, and operands aligned to 16 bytes");
    require(rows <= 1 << 30 && ceil_div(rows, 128) * x.scale_row_stride <= INT_MAX &&
                p.batches * x.scale_batch_stride <= INT_MAX,
            "the CUTLASS kernels take under 2 GiB of scales");
  }
}

// An operand in CUTLASS's types, which count 4-bit elements.
template <class Types>
struct Operand {
  using Mainloop = typename Types::Kernel::CollectiveMainloop;
  using Code = cutlass::float_e2m1_t;
  using Scale = typename Mainloop::ElementSF;

  const Fp4Matrix& matrix;
  int rows;

  __host__ __device__ static Operand a(const PackedParams& p) { return of(p, Types::kWeightIsA); }
  __host__ __device__ static Operand b(const PackedParams& p) { return of(p, !Types::kWeightIsA); }
  __host__ __device__ static Operand of(const PackedParams& p, bool is_weight) {
    return {is_weight ? p.weight : p.packed_x, int(is_weight ? p.n : p.tokens)};
  }

  __host__ __device__ auto codes() const { return reinterpret_cast<const Code*>(matrix.codes); }
  __host__ __device__ auto scales() const { return reinterpret_cast<const Scale*>(matrix.scales); }

  // A's and B's have one form.
  __host__ __device__ auto scale_layout(int k, int batches) const {
    using Config = typename Mainloop::Sm1xxBlkScaledConfig;
    return Config::tile_atom_to_shape_SFA(cute::make_shape(rows, rows, k, batches));
  }

  auto stride(int k, int splits) const {
    return cute::make_stride(2 * matrix.row_stride, cute::_1{},
                             splits > 1 ? int64_t{k} : 2 * matrix.batch_stride);
  }

  // A split's scales lie in the bands of the whole of K.
  auto split_scale_layout(int k, int batches, int splits) const {
    auto layout = scale_layout(k, batches);
    if (splits > 1) {
      cute::get<0, 1>(layout.stride()) = matrix.scale_row_stride;
      cute::get<2, 1>(layout.stride()) = k / 64 * 512;
    }
    return layout;
  }
};

// GCC and nvcc's front end can disagree on a type within SM120's mainloop (C<16u> or C<16>). If
// that type named the kernel or its argument, the host would launch one that was never registered.
template <class Types>
struct Named : Types::Kernel {
  struct Params : Types::Kernel::Params {
    Params() = default;
    Params(const typename Types::Kernel::Params& given) : Types::Kernel::Params(given) {}
  };
};

template <class Types>
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Named<Types>>;

template <class Types>
void require_implementable(const typename Types::Kernel::Arguments& arguments) {
  static_assert(Types::Kernel::SharedStorageSize <= Types::kSharedBytes);
  check_cutlass(Gemm<Types>::can_implement(arguments), "CUTLASS cannot implement this problem");
}

template <class Types>
void run(const typename Types::Kernel::Arguments& arguments, void* workspace, cudaStream_t stream) {
  Gemm<Types> gemm;
  check_cutlass(gemm.initialize(arguments, workspace, stream), "initialising a CUTLASS GEMM");
  check_cutlass(gemm.run(stream), "launching a CUTLASS GEMM");
}

template <class Types>
void launch_dense(const PackedParams& p, const Call& call) {
  check_params(p);
  const int splits = call.config<1>()[0];
  require(splits == 1 || (splits > 1 && p.batches == 1 && p.k % (64 * splits) == 0 &&
                          Types::split_bytes(p, splits) > 0),
          "split-K needs its tile, one batch, and equal parts of K");
  const auto a = Operand<Types>::a(p), b = Operand<Types>::b(p);
  const int k = p.k / splits, batches = p.batches * splits;
  typename Types::Kernel::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {a.rows, b.rows, k, batches},
      {a.codes(), a.stride(k, splits), b.codes(), b.stride(k, splits), a.scales(),
       a.scale_layout(k, batches), b.scales(), b.scale_layout(k, batches)},
      {p, splits, splits > 1 ? call.workspace(Types::split_bytes(p, splits)) : nullptr}};
  arguments.hw_info.sm_count = current_device().sm_count;
  require(Types::Kernel::get_workspace_size(arguments) == 0, "CUTLASS wants a workspace");
  // CUTLASS checks for compact scales, though its tensor maps take any strides.
  require_implementable<Types>(arguments);
  arguments.mainloop.layout_SFA = a.split_scale_layout(k, batches, splits);
  arguments.mainloop.layout_SFB = b.split_scale_layout(k, batches, splits);
  run<Types>(arguments, nullptr, call.stream);
}

}  // namespace nvfp4::block_scaled
