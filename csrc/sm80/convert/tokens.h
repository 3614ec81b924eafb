// What is done to 16-bit tokens before a product.
#pragma once

#include <cuda_runtime_api.h>

#include "params.h"

namespace nvfp4 {

constexpr int kFitWorkspaceFloats = 1024;

// scale[0] = max |x| / top, or 1 if that is 0. `x` is whole blocks, compact and aligned to 16
// bytes. A large one needs the workspace.
void fit_global_scale(const void* x, FloatType type, int64_t count, float top, float* scale,
                      float* workspace, cudaStream_t stream);
bool fit_needs_workspace(int64_t count);

// Rows that are aligned to 16 bytes.
struct Tokens {
  DenseMatrix x;
  int64_t count;
  int64_t k;
};

// With `offsets`, the batches of `global_scales` are the experts. With `fitted_scales` instead,
// each token gets the global scale that fits it alone, which is written there.
struct ScaledTokens : Tokens {
  RowValues global_scales;
  float* fitted_scales;
  const int32_t* offsets;
  int experts;
};

// products[i] = row_scales[i] * the tokens' one global scale.
struct ScaleProducts {
  RowValues row_scales;
  float* products;
  int64_t count;
};

// Rounds to NVFP4, and leaves codes times block scales in compact `values`, of the type of x.
void round_tokens(const ScaledTokens& tokens, void* values, const ScaleProducts& products,
                  cudaStream_t stream);

// To compact codes and blocked scales, with each expert's from its first_band_of().
void pack_tokens(const ScaledTokens& tokens, uint8_t* codes, uint8_t* scales, cudaStream_t stream);

}  // namespace nvfp4
