// What the epilogues of SM100 and SM120 share. They take the place of CUTLASS's own, so that one
// instantiation serves both output types, any strides, row scales, a bias and gating.
#pragma once

#include "cutlass/prelude.cuh"
// The rest of CUTLASS comes after that.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_epilogue.hpp>

#include "common/epilogue/fragment.cuh"
#include "common/format/addressing.cuh"
#include "common/format/convert.cuh"

namespace nvfp4::block_scaled {

// One batched product. With `splits`, CUTLASS's batches are equal parts of K instead.
struct Dense {
  PackedParams params;
  int splits;
  uint8_t* workspace;

  __device__ const PackedParams& params_of(int) const { return params; }
  __device__ int batch_of(int l) const { return splits > 1 ? 0 : l; }
};

// Products of one batch each, in device memory.
struct Grouped {
  const PackedParams* entries;
  static constexpr int splits = 1;

  __device__ const PackedParams& params_of(int l) const { return entries[l]; }
  __device__ int batch_of(int) const { return 0; }
};

// The part of a collective epilogue that CUTLASS asks for, and that has nothing to do here.
template <class Products>
struct EpilogueBase {
  using ElementC = void;
  using ElementD = float;
  using InternalStrideC = cute::Stride<int64_t, cute::_1, int64_t>;
  using InternalStrideD = InternalStrideC;
  using StrideC = InternalStrideC;
  using StrideD = InternalStrideC;
  using GmemTiledCopyC = void;
  using GmemTiledCopyD = void;
  using ThreadEpilogueOp = cutlass::epilogue::thread::LinearCombination<float, 1>;
  using DispatchPolicy = cutlass::gemm::EpilogueDefault;
  using Arguments = Products;
  using Params = Products;
  struct SharedStorage {};

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& arguments, void*) {
    return arguments;
  }
  template <class... T>
  static size_t get_workspace_size(const T&...) {
    return 0;
  }
  template <class... T>
  static cutlass::Status initialize_workspace(const T&...) {
    return cutlass::Status::kSuccess;
  }
  template <class... T>
  static bool can_implement(const T&...) {
    return true;
  }

  const Products& products;
};

static __device__ __noinline__ float sum_by_plain_loads(const PackedParams& p, int batch, int token,
                                                        int row) {
  const uint8_t *x = code_row(p.packed_x, batch, token), *weight = code_row(p.weight, batch, row);
  float sum = 0;
#pragma unroll 1
  for (int block = 0; block < p.k / kBlockSize; ++block) {
    const auto scale = [&](const Fp4Matrix& matrix, int index) {
      return __low2float(
          scale_pair(load_bytes<1>(scale_row(matrix, batch, index) + scale_column(matrix, block))));
    };
    int dot = 0;
#pragma unroll
    for (int at = 8 * block; at < 8 * block + 8; at += 2) {
      dot = __dp4a(int(signed_bytes(load_bytes<2>(x + at))),
                   int(signed_bytes(load_bytes<2>(weight + at))), dot);
    }
    sum = fmaf(0.25f * dot, scale(p.packed_x, token) * scale(p.weight, row), sum);
  }
  return sum;
}

// Where K is no multiple of 64 the MMA also reads the scales' padding. That meets zeros, so only a
// NaN there does harm, and such a sum is worked out again.
__device__ inline float mended(const PackedParams& p, int batch, int token, int row, float sum) {
  const bool is_suspect = isnan(sum) && token < p.tokens && row < p.n;
  return is_suspect ? sum_by_plain_loads(p, batch, token, row) : sum;
}

__device__ inline RowTerms terms_of(const PackedParams& p, int batch, int row) {
  return RowTerms::finish(p, RowTerms::load(p, batch, row), read_scale(p.input_scales, batch, 0));
}

}  // namespace nvfp4::block_scaled
