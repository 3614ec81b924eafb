// Layers whose weight is stored in e4m3, with a scale for each block of rows and columns.
#pragma once

#include <cuda_runtime_api.h>

#include "common/math.h"
#include "params.h"

namespace nvfp4 {

// K and the columns of a block are multiples of this.
constexpr int kFp8LeastColumns = 32;

struct Fp8Weight {
  const uint8_t* codes;  // compact, and aligned to 16 bytes
  int n;
  int k;
  const void* scales;    // compact
  FloatType scale_type;  // here kFloat8 is e8m0
  int scale_row_stride;
  Divisor block_rows;
  Divisor block_columns;
};

struct Fp8LinearParams {
  Fp8Weight weight;
  DenseMatrix x;  // 16-bit, with rows aligned to 16 bytes
  RowValues bias;
  void* out;  // compact, and of the type of x
  int tokens;
};

// out = x * weight^T + bias, in float32. It reads the weight once for every 16 tokens.
void fp8_linear(const Fp8LinearParams& params, cudaStream_t stream);

// Some rows and columns of a weight. Columns start and end at multiples of 8.
struct Fp8SliceParams {
  Fp8Weight weight;
  int first_row;
  int first_column;
  int rows;
  int columns;
  void* out;       // compact, and aligned to 16 bytes
  FloatType type;  // 16-bit
  bool scaled;     // or else it gets the bare codes, which are exact
};

void dequantize_fp8(const Fp8SliceParams& params, cudaStream_t stream);

}  // namespace nvfp4
