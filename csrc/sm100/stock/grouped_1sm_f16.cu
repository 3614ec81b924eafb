#include "sm100/stock/cutlass_grouped_gemm.cuh"

template nvfp4::CutlassGroupedGemm nvfp4::cutlass_grouped_gemm<1, nvfp4::FloatType::kFloat16>();
