// Conversions to and from NVFP4, and between the scale layouts.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "params.h"

namespace nvfp4 {

// Quantises compact, 16-byte aligned x[rows, k] to compact codes and linear scales, with the
// arithmetic of docs/formats.md. With `search`, a block takes the best of nine scales.
void quantize(const void* x, FloatType type, int64_t rows, int64_t k,
              const RowValues& global_scales, uint8_t* codes, uint8_t* scales, cudaStream_t stream,
              bool search = false);

struct DequantizeParams {
  Fp4Matrix matrix;  // codes aligned to 4 bytes
  RowValues global_scales;
  void* out;  // compact [batches, rows, k], aligned to 16 bytes
  FloatType type;
  int64_t rows;
  int64_t k;
  int64_t batches;
};

// An optional side job, which saves `gemm` a launch: *product = *first * *second.
struct JointScale {
  const float* first;
  const float* second;
  float* product;
};

void dequantize(const DequantizeParams& params, const JointScale& joint, cudaStream_t stream);

// Up to kMaxGroups matrices to bfloat16, in one launch.
// If `shuffled`, k is in the order of common/format/shuffled_tokens.cuh.
void dequantize_groups(const std::vector<DequantizeParams>& groups, const JointScale& joint,
                       cudaStream_t stream, bool shuffled);

// Linear scales with any strides, in bytes.
struct LinearScales {
  uint8_t* data;
  int64_t rows, columns, batches;
  int64_t row_stride, column_stride, batch_stride;
};

// `blocked` is compact. Its padding is written as zeros, and never read.
void to_blocked(const LinearScales& linear, uint8_t* blocked, cudaStream_t stream);
void from_blocked(const uint8_t* blocked, const LinearScales& linear, cudaStream_t stream);

}  // namespace nvfp4
