// CUTLASS's block-scaled GEMM for compute capability 10.x, behind an interface free of CUTLASS.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include "params.h"

namespace nvfp4 {

// Needs blocked scales, K a multiple of 32, N a multiple of 8, a row-major output, and pointers
// and strides that are multiples of 16 bytes. Where K is not a multiple of 64 the MMA also reads
// the scales' padding columns, which must not be NaN.
struct CutlassGemm {
  size_t (*workspace_bytes)(const ProductParams&);
  void (*launch)(const ProductParams&, void* workspace, cudaStream_t);
  // Computes the product on the host, from the arguments that `launch` would pass to the GPU.
  void (*walk_on_host)(const ProductParams&);
};

// kSmCount SMs share each MMA: 1 (tile 128x128x256) or 2 (tile 256x128x256).
template <int kSmCount, FloatType kOutput>
CutlassGemm cutlass_gemm();

// Up to kMaxGroups problems, each as above with a beta of 0, in one launch after a set-up kernel.
struct CutlassGroupedGemm {
  using Groups = std::vector<ProductParams>;
  size_t (*workspace_bytes)(const Groups&, int sm_count);
  void (*launch)(const Groups&, int sm_count, void* workspace, cudaStream_t);
  // `workspace` is host memory here.
  void (*walk_on_host)(const Groups&, int sm_count, void* workspace);
};

template <int kSmCount, FloatType kOutput>
CutlassGroupedGemm cutlass_grouped_gemm();

}  // namespace nvfp4
