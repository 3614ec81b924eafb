#include "sm100/stock/cutlass_gemm.cuh"

template nvfp4::CutlassGemm nvfp4::cutlass_gemm<2, nvfp4::FloatType::kBFloat16>();
