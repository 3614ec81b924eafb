// Code for sm_120f that checks the emulation itself, with what no kernel of csrc uses yet.
#include "cutlass/prelude.cuh"
// The rest of CUTLASS comes after that.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace probes {

using namespace cute;
using Operand = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
using Rows = cutlass::layout::RowMajor;
using TileShape = Shape<_128, _128, _128>;
using Single = Shape<_1, _1, _1>;
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, TileShape, Single,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, half_t, Rows, 8, half_t, Rows, 8,
    cutlass::epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm120, cutlass::arch::OpClassBlockScaledTensorOp, Operand, Rows, 32, Operand,
    cutlass::layout::ColumnMajor, 32, float, TileShape, Single,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    cutlass::gemm::collective::KernelScheduleAuto>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>>;

// A thread rounds two values.
__global__ void round_kernel(const float2* values, uint8_t* codes) {
  uint16_t byte;
  asm("{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u16.u8 %0, pair;}"
      : "=h"(byte)
      : "f"(values[threadIdx.x].y), "f"(values[threadIdx.x].x));
  codes[threadIdx.x] = byte;
}

__global__ void idle_kernel() {}

}  // namespace probes

using namespace probes;

// Each returns 0 on success.
extern "C" {

// CUTLASS's own SM120 GEMM is known to be right: out [m, n] = alpha a [m, k] b [n, k]^T.
int sm120_gemm(cutlass::float_e2m1_t* a, cutlass::float_e2m1_t* b, cutlass::float_ue4m3_t* sfa,
               cutlass::float_ue4m3_t* sfb, half_t* out, int m, int n, int k, float alpha) {
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  const auto shape = make_shape(m, n, k, 1);
  const Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                  shape,
                                  {a,
                                   {k, _1{}, 0},
                                   b,
                                   {k, _1{}, 0},
                                   sfa,
                                   Scales::tile_atom_to_shape_SFA(shape),
                                   sfb,
                                   Scales::tile_atom_to_shape_SFB(shape)},
                                  {{alpha, 0.f}, out, {n, _1{}, 0}, out, {n, _1{}, 0}}};
  return int(Gemm{}.run(arguments));
}

int round_to_e2m1(const float2* values, uint8_t* codes, int pairs) {
  round_kernel<<<1, pairs>>>(values, codes);
  return cudaGetLastError();
}

int launch_with_shared_memory(int bytes) {
  cudaFuncSetAttribute(idle_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  idle_kernel<<<1, 1, bytes>>>();
  return cudaGetLastError();
}

}  // extern "C"
