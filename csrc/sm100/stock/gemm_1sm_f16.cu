#include "sm100/stock/cutlass_gemm.cuh"

template nvfp4::CutlassGemm nvfp4::cutlass_gemm<1, nvfp4::FloatType::kFloat16>();
