// Turns a problem into checked CUTLASS arguments. The launch and the host walk both start here.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "common/error.h"
#include "sm100/stock/kernel_types.cuh"

namespace nvfp4::sm100 {

constexpr int64_t kGridLimitYZ = 65535;

// CUTLASS derives the scales' strides from the problem's shape, and holds them in 32 bits.
inline int64_t blocked_batch_bytes(int64_t rows, int64_t k) {
  return (rows + 127) / 128 * ((k + 63) / 64) * 512;
}

inline void check_operand(const Fp4Matrix& operand, int64_t rows, const ProductParams& p) {
  const int64_t batch_bytes = blocked_batch_bytes(rows, p.k);
  require(operand.scale_layout == ScaleLayout::kBlocked &&
              operand.scale_row_stride == blocked_batch_bytes(1, p.k) &&
              (p.batches == 1 || operand.scale_batch_stride == batch_bytes),
          "the CUTLASS kernels need compact blocked scales");
  require(rows <= INT_MAX && batch_bytes <= INT_MAX,
          "the CUTLASS kernels take at most 2 GiB of scales a batch");
  require(
      (reinterpret_cast<uintptr_t>(operand.codes) | reinterpret_cast<uintptr_t>(operand.scales)) %
              16 ==
          0,
      "the CUTLASS kernels need 16-byte aligned operands");
}

inline void check_problem(const ProductParams& p) {
  require(p.m > 0 && p.n > 0 && p.k > 0 && p.k <= INT_MAX && p.batches > 0,
          "the CUTLASS kernels need a non-empty problem with K below 2^31");
  check_operand(p.a, p.m, p);
  check_operand(p.b, p.n, p);
  require(p.out.column_stride == 1 && reinterpret_cast<uintptr_t>(p.out.data) % 16 == 0,
          "the CUTLASS kernels need a row-major, 16-byte aligned output");
}

// One batch's pointers, in CUTLASS's types.
template <class Types>
struct Pointers {
  using Code = typename Types::Mainloop::ArrayElementA;
  using Scale = typename Types::Mainloop::ElementSF;
  const Code *a, *b;
  const Scale *sfa, *sfb;
  typename Types::Output* out;

  __host__ __device__ Pointers(const ProductParams& p, int64_t batch)
      : a(reinterpret_cast<const Code*>(p.a.codes + batch * p.a.batch_stride)),
        b(reinterpret_cast<const Code*>(p.b.codes + batch * p.b.batch_stride)),
        sfa(reinterpret_cast<const Scale*>(p.a.scales + batch * p.a.scale_batch_stride)),
        sfb(reinterpret_cast<const Scale*>(p.b.scales + batch * p.b.scale_batch_stride)),
        out(static_cast<typename Types::Output*>(p.out.data) + batch * p.out.batch_stride) {}
};

template <class Types>
typename Types::Arguments make_arguments(const ProductParams& p, int64_t first_batch, int batches) {
  using ScaleConfig = typename Types::Mainloop::Sm1xxBlkScaledConfig;
  const Pointers<Types> at(p, first_batch);
  // CUTLASS counts 4-bit elements.
  const auto stride = [](const Fp4Matrix& x) {
    return cute::make_stride(2 * x.row_stride, cute::_1{}, 2 * x.batch_stride);
  };
  const auto shape = cute::make_shape(int(p.m), int(p.n), int(p.k), batches);
  const auto out_stride = cute::make_stride(p.out.row_stride, cute::_1{}, p.out.batch_stride);

  typename Types::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      shape,
      {at.a, stride(p.a), at.b, stride(p.b), at.sfa, ScaleConfig::tile_atom_to_shape_SFA(shape),
       at.sfb, ScaleConfig::tile_atom_to_shape_SFB(shape)},
      {{}, at.out, out_stride, at.out, out_stride}};
  arguments.epilogue.thread.alpha = p.alpha.value;
  arguments.epilogue.thread.alpha_ptr = p.alpha.pointer;
  arguments.epilogue.thread.beta = p.beta;  // at 0 the epilogue loads no source tile
  // The scheduler's heuristic keeps a long M out of the grid's y, but not a long N.
  if (p.n > kGridLimitYZ * 128) {
    arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongN;
  }
  return arguments;
}

// The part of the kernel's parameters that decides its grid. The rest needs a driver.
template <class Types>
typename Types::Kernel::Params schedule_of(const typename Types::Arguments& arguments) {
  using Kernel = typename Types::Kernel;
  typename Kernel::Params params{};
  params.problem_shape = arguments.problem_shape;
  params.hw_info = arguments.hw_info;
  params.scheduler = Kernel::TileScheduler::to_underlying_arguments(
      arguments.problem_shape, typename Kernel::TileShape{}, typename Kernel::AtomThrShapeMNK{},
      typename Kernel::ClusterShape{}, arguments.hw_info, arguments.scheduler);
  return params;
}

// One launch takes the whole batch, unless it overflows the grid's z or a 32-bit scale offset.
template <class Types>
std::vector<typename Types::Arguments> plan_launches(const ProductParams& p) {
  check_problem(p);
  const int64_t step =
      std::min(kGridLimitYZ, INT_MAX / blocked_batch_bytes(std::max(p.m, p.n), p.k));
  std::vector<typename Types::Arguments> launches;
  for (int64_t first = 0; first < p.batches; first += step) {
    const auto arguments = make_arguments<Types>(p, first, int(std::min(step, p.batches - first)));
    check_cutlass(Types::Gemm::can_implement(arguments), "CUTLASS cannot implement this problem");
    const dim3 grid = Types::Kernel::get_grid_shape(schedule_of<Types>(arguments));
    require(grid.x <= INT_MAX && grid.y <= kGridLimitYZ && grid.z <= kGridLimitYZ,
            "the problem is too large for a CUTLASS grid");
    launches.push_back(arguments);
  }
  return launches;
}

}  // namespace nvfp4::sm100
