// The template behind cutlass_gemm.h. Each instantiation has its own file: it is slow to compile.
#pragma once

#include "sm100/stock/arguments.cuh"
#include "sm100/stock/cutlass_gemm.h"
#include "sm100/stock/host_walk.cuh"

namespace nvfp4 {
namespace sm100 {

template <class Types>
size_t workspace_bytes(const ProductParams& p) {
  // The first launch is the largest, and launches on one stream can share a workspace.
  return Types::Gemm::get_workspace_size(plan_launches<Types>(p).front());
}

template <class Types>
void launch(const ProductParams& p, void* workspace, cudaStream_t stream) {
  for (const auto& arguments : plan_launches<Types>(p)) {
    typename Types::Gemm gemm;
    check_cutlass(gemm.initialize(arguments, workspace, stream), "initialising a CUTLASS GEMM");
    check_cutlass(gemm.run(stream), "launching a CUTLASS GEMM");
  }
}

template <class Types>
void walk_on_host(const ProductParams& p) {
  for (const auto& arguments : plan_launches<Types>(p)) walk_arguments<Types>(arguments);
}

}  // namespace sm100

template <int kSmCount, FloatType kOutput>
CutlassGemm cutlass_gemm() {
  using Types = sm100::KernelTypes<kSmCount, kOutput>;
  return {sm100::workspace_bytes<Types>, sm100::launch<Types>, sm100::walk_on_host<Types>};
}

}  // namespace nvfp4
