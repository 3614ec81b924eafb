#include "sm100/stock/cutlass_grouped_gemm.cuh"

template nvfp4::CutlassGroupedGemm nvfp4::cutlass_grouped_gemm<2, nvfp4::FloatType::kBFloat16>();
