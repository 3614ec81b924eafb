// Launches groups, or an MoE layer's experts, on a grouped CUTLASS kernel.
//
// That kernel reads its products from arrays in device memory. A set-up kernel fills them, with a
// thread for each entry: a batch of a group, or an expert with the tokens that its offsets give it.
#pragma once

#include "common/host/launch.cuh"
#include "common/work/experts.cuh"
#include "common/work/groups.cuh"
#include "cutlass/dense.cuh"

namespace nvfp4::block_scaled {

constexpr int kSetUpThreads = 128;

template <class Types>
struct Entries {
  using Kernel = typename Types::Kernel;
  using Side = Operand<Types>;

  struct Arrays {
    const typename Side::Code** codes;
    typename Kernel::InternalStrideA* strides;
    const typename Side::Scale** scales;
    typename Side::Mainloop::InternalLayoutSFA* layouts;

    __device__ void fill(int entry, const Side& side, int k) const {
      codes[entry] = side.codes();
      strides[entry] = {2 * side.matrix.row_stride, cute::_1{}, cute::_0{}};
      scales[entry] = side.scales();
      layouts[entry] = side.scale_layout(k, 1);
    }
  };

  int count;
  PackedParams* params;
  typename Kernel::ProblemShape::UnderlyingProblemShape* shapes;
  Arrays a, b;
  uint8_t* end;  // CUTLASS's own workspace follows

  Entries(const Call& call, int count) : count(count) {
    place_from(0);
    const size_t bytes = uintptr_t(end) + Kernel::get_workspace_size(arguments());
    place_from(uintptr_t(call.workspace(bytes)));
    require_implementable<Types>(arguments());
  }

  void place_from(uintptr_t address) {
    const auto place = [&](auto*&... arrays) {
      ((arrays = reinterpret_cast<std::remove_reference_t<decltype(arrays)>>(address),
        address += ceil_div(count * sizeof(*arrays), 128) * 128),
       ...);
    };
    place(params, shapes, a.codes, a.strides, a.scales, a.layouts, b.codes, b.strides, b.scales,
          b.layouts, end);
  }

  __device__ void fill(int entry, const PackedParams& p) const {
    params[entry] = p;
    shapes[entry] = {Side::a(p).rows, Side::b(p).rows, int(p.k)};
    a.fill(entry, Side::a(p), p.k);
    b.fill(entry, Side::b(p), p.k);
  }

  auto arguments() const {
    typename Kernel::Arguments result{
        cutlass::gemm::GemmUniversalMode::kGrouped,
        {count, shapes, nullptr},
        {a.codes, a.strides, b.codes, b.strides, a.scales, a.layouts, b.scales, b.layouts},
        {params}};
    result.hw_info.sm_count = current_device().sm_count;
    return result;
  }
};

__device__ inline PackedParams one_batch(PackedParams p, int batch) {
  const auto advance = [&](Fp4Matrix& matrix) {
    matrix.codes += batch * matrix.batch_stride;
    matrix.scales += batch * matrix.scale_batch_stride;
  };
  const auto advance_values = [&](RowValues& values) {
    if (values.data) values.data = row_value_at(values, batch, 0);
  };
  advance(p.packed_x);
  advance(p.weight);
  advance_values(p.row_scales);
  advance_values(p.token_scales);
  advance_values(p.input_scales);
  advance_values(p.bias);
  p.out.data = address_of(p.out, batch, 0, 0);
  p.batches = 1;
  return p;
}

template <class Types>
__global__ void set_up_groups_kernel(const __grid_constant__ GroupList<PackedParams> list,
                                     const Entries<Types> entries) {
  const int entry = blockIdx.x * kSetUpThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (entry >= entries.count) return;
  int batch = entry;
  const PackedParams& group = list.find(batch);
  entries.fill(entry, one_batch(group, batch));
}

// It also zeroes the rows past the last offset.
template <class Types>
__global__ void set_up_experts_kernel(const __grid_constant__ PackedExpertParams experts,
                                      const Entries<Types> entries) {
  __shared__ ExpertTable table;
  table.build_early(experts.packed, experts.offsets, 1, [] {});
  const int expert = blockIdx.x * kSetUpThreads + threadIdx.x;
  if (expert >= entries.count) return;
  const int first = table.begin_of(expert);
  PackedParams p = one_batch(experts.packed, expert);
  p.tokens = table.begin_of(expert + 1) - first;
  p.packed_x.codes += first * p.packed_x.row_stride;
  p.packed_x.scales += first_band_of(expert, first) * p.packed_x.scale_row_stride;
  p.out.data = address_of(p.out, 0, first, 0);
  if (p.token_scales.data) p.token_scales.data = row_value_at(p.token_scales, 0, first);
  entries.fill(expert, p);
}

template <class Types>
void launch_groups(const std::vector<PackedParams>& groups, const Call& call) {
  GroupList<PackedParams> list{};
  for (const PackedParams& p : groups) {
    check_params(p);
    list.add(p, p.batches);
  }
  require(list.size() > 0 && list.size() <= 1 << 20, "expected 1 to 2^20 batches in all");
  const Entries<Types> entries(call, list.size());
  launch_dependent<set_up_groups_kernel<Types>>(
      {unsigned(ceil_div(list.size(), kSetUpThreads)), kSetUpThreads}, call.stream, list, entries);
  run<Types>(entries.arguments(), entries.end, call.stream);
}

template <class Types>
void launch_experts(const PackedExpertParams& experts, const Call& call) {
  PackedParams one = experts.packed;
  check_experts({one, experts.offsets});
  one.batches = 1;
  check_params(one);
  const Entries<Types> entries(call, experts.packed.batches);
  const int ctas = std::max(ceil_div(entries.count, kSetUpThreads), current_device().sm_count);
  launch_dependent<set_up_experts_kernel<Types>>({unsigned(ctas), kSetUpThreads}, call.stream,
                                                 experts, entries);
  run<Types>(entries.arguments(), entries.end, call.stream);
}

template <class Types>
struct RegisteredGroups {
  explicit RegisteredGroups(const char* name) {
    Registered<std::vector<PackedParams>>(name, launch_groups<Types>);
    Registered<PackedExpertParams>(name, launch_experts<Types>);
  }
};

}  // namespace nvfp4::block_scaled
