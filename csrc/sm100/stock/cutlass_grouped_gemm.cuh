// The template behind CutlassGroupedGemm.
//
// CUTLASS reads its groups from arrays in device memory, with an entry for each batch of each of
// ours. A set-up kernel, which gets the groups by value, fills them with a thread for each entry.
#pragma once

#include "common/work/groups.cuh"
#include "sm100/stock/arguments.cuh"
#include "sm100/stock/cutlass_gemm.h"
#include "sm100/stock/host_walk.cuh"

namespace nvfp4 {
namespace sm100 {

using EntryList = GroupList<ProductParams>;

inline EntryList list_entries(const CutlassGroupedGemm::Groups& groups) {
  require(!groups.empty() && groups.size() <= kMaxGroups, "a CUTLASS launch takes 1 to 16 groups");
  EntryList list{};
  for (const ProductParams& p : groups) {
    check_problem(p);
    require(list.size() + p.batches <= 1 << 24, "too many batches for a grouped CUTLASS launch");
    list.add(p, p.batches);
  }
  return list;
}

template <class Types>
struct GroupArrays {
  using Kernel = typename Types::Kernel;
  using Mainloop = typename Types::Mainloop;
  using Shape = typename Types::ProblemShape::UnderlyingProblemShape;

  Shape* shapes;
  const typename Pointers<Types>::Code **a, **b;
  const typename Pointers<Types>::Scale **sfa, **sfb;
  typename Types::Output** out;
  typename Kernel::InternalStrideA *a_strides, *b_strides;
  typename Kernel::InternalStrideD* out_strides;
  typename Mainloop::InternalLayoutSFA *sfa_layouts, *sfb_layouts;
  const float** alpha_pointers;
  float* alphas;
  size_t bytes = 0;  // CUTLASS's own workspace follows

  GroupArrays(void* workspace, int entries) {
    const auto place = [&](auto*&... arrays) {
      ((arrays = reinterpret_cast<std::remove_reference_t<decltype(arrays)>>(uintptr_t(workspace) +
                                                                             bytes),
        bytes += (entries * sizeof(*arrays) + 255) / 256 * 256),
       ...);
    };
    place(shapes, a, b, sfa, sfb, out, a_strides, b_strides, out_strides, sfa_layouts, sfb_layouts,
          alpha_pointers, alphas);
  }

  __host__ __device__ void fill(const EntryList& list, int entry) const {
    int batch = entry;
    const ProductParams& p = list.find(batch);
    const Pointers<Types> at(p, batch);
    const auto shape = cute::make_shape(int(p.m), int(p.n), int(p.k), 1);
    shapes[entry] = {int(p.m), int(p.n), int(p.k)};
    a[entry] = at.a;
    b[entry] = at.b;
    sfa[entry] = at.sfa;
    sfb[entry] = at.sfb;
    out[entry] = at.out;
    // CUTLASS counts 4-bit elements.
    a_strides[entry] = {2 * p.a.row_stride, cute::_1{}, cute::_0{}};
    b_strides[entry] = {2 * p.b.row_stride, cute::_1{}, cute::_0{}};
    out_strides[entry] = {p.out.row_stride, cute::_1{}, cute::_0{}};
    sfa_layouts[entry] = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFA(shape);
    sfb_layouts[entry] = Mainloop::Sm1xxBlkScaledConfig::tile_atom_to_shape_SFB(shape);
    alphas[entry] = p.alpha.value;
    alpha_pointers[entry] = p.alpha.pointer ? p.alpha.pointer : alphas + entry;
  }
};

template <class Types>
__global__ void fill_group_arrays(const __grid_constant__ EntryList list,
                                  const GroupArrays<Types> arrays) {
  const int entry = blockIdx.x * blockDim.x + threadIdx.x;
  if (entry < list.size()) arrays.fill(list, entry);
}

// Checked arguments, and what they point to.
template <class Types>
struct GroupedLaunch {
  EntryList list;
  GroupArrays<Types> arrays;
  std::vector<typename GroupArrays<Types>::Shape> host_shapes;
  typename Types::Arguments arguments;

  GroupedLaunch(const CutlassGroupedGemm::Groups& groups, int sm_count, void* workspace)
      : list(list_entries(groups)), arrays(workspace, list.size()) {
    for (const ProductParams& p : groups) {
      // can_implement sees the shapes alone.
      require((p.a.row_stride | p.b.row_stride | p.a.batch_stride | p.b.batch_stride |
               2 * p.out.row_stride | 2 * p.out.batch_stride) %
                      16 ==
                  0,
              "the CUTLASS kernels need strides that are multiples of 16 bytes");
      host_shapes.insert(host_shapes.end(), p.batches, {int(p.m), int(p.n), int(p.k)});
    }
    arguments = {cutlass::gemm::GemmUniversalMode::kGrouped,
                 {list.size(), arrays.shapes, host_shapes.data()},
                 {arrays.a, arrays.a_strides, arrays.b, arrays.b_strides, arrays.sfa,
                  arrays.sfa_layouts, arrays.sfb, arrays.sfb_layouts},
                 {{}, nullptr, arrays.out_strides, arrays.out, arrays.out_strides}};
    arguments.epilogue.thread.alpha_ptr_array = arrays.alpha_pointers;
    arguments.epilogue.thread.dAlpha = {cute::_0{}, cute::_0{}, 1};
    arguments.epilogue.thread.beta = 0;
    arguments.hw_info.sm_count = sm_count;
    check_cutlass(Types::Gemm::can_implement(arguments), "CUTLASS cannot implement these groups");
  }
  GroupedLaunch(const GroupedLaunch&) = delete;
};

template <class Types>
size_t grouped_workspace_bytes(const CutlassGroupedGemm::Groups& groups, int sm_count) {
  const GroupedLaunch<Types> plan(groups, sm_count, nullptr);
  return plan.arrays.bytes + Types::Gemm::get_workspace_size(plan.arguments);
}

template <class Types>
void launch_grouped(const CutlassGroupedGemm::Groups& groups, int sm_count, void* workspace,
                    cudaStream_t stream) {
  const GroupedLaunch<Types> plan(groups, sm_count, workspace);
  fill_group_arrays<Types>
      <<<(plan.list.size() + 127) / 128, 128, 0, stream>>>(plan.list, plan.arrays);
  check_cuda(cudaGetLastError(), "launching the groups' set-up");
  typename Types::Gemm gemm;
  check_cutlass(
      gemm.initialize(plan.arguments, static_cast<uint8_t*>(workspace) + plan.arrays.bytes, stream),
      "initialising a grouped CUTLASS GEMM");
  check_cutlass(gemm.run(stream), "launching a grouped CUTLASS GEMM");
}

template <class Types>
void walk_grouped_on_host(const CutlassGroupedGemm::Groups& groups, int sm_count, void* workspace) {
  const GroupedLaunch<Types> plan(groups, sm_count, workspace);
  for (int entry = 0; entry < plan.list.size(); ++entry) plan.arrays.fill(plan.list, entry);
  walk_grouped_arguments<Types>(plan.arguments);
}

}  // namespace sm100

template <int kSmCount, FloatType kOutput>
CutlassGroupedGemm cutlass_grouped_gemm() {
  using Types = sm100::KernelTypes<kSmCount, kOutput, true>;
  return {sm100::grouped_workspace_bytes<Types>, sm100::launch_grouped<Types>,
          sm100::walk_grouped_on_host<Types>};
}

}  // namespace nvfp4
