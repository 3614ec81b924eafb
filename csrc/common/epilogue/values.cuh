// Reading factors, and rounding results, whose type is a run-time choice.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/math.h"
#include "common/ptx/sm80.cuh"
#include "params.h"

namespace nvfp4 {

__device__ inline void prefetch_factor(const Factor& factor) {
  if (factor.pointer && threadIdx.x == 0) prefetch_to_l2(factor.pointer);
}

__device__ inline float read_factor(const Factor& factor) {
  return factor.pointer ? __uint_as_float(load_bytes<4>(factor.pointer)) : factor.value;
}

// Outputs are few, and a choice at run time saves many kernels.
__device__ inline const void* element_at(const void* data, FloatType type, int64_t index) {
  return static_cast<const uint8_t*>(data) + index * (type == FloatType::kFloat32 ? 4 : 2);
}

__device__ inline uint32_t load_bits(const void* address, FloatType type) {
  return type == FloatType::kFloat32 ? load_bytes<4>(address) : load_bytes<2>(address);
}

__device__ inline float float_of(uint32_t bits, FloatType type) {
  if (type == FloatType::kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(type == FloatType::kFloat32 ? bits : bits << 16);
}

__device__ inline const void* row_value_at(const RowValues& values, int64_t batch, int64_t row) {
  return element_at(values.data, values.type,
                    batch * values.batch_stride + row * values.row_stride);
}

__device__ inline float read_value(const RowValues& values, int64_t batch, int64_t row) {
  return float_of(load_bits(row_value_at(values, batch, row), values.type), values.type);
}

// Scales are always float32.
__device__ inline float read_scale(const RowValues& scales, int64_t batch, int64_t row) {
  if (!scales.data) return 1.0f;
  const int64_t index = batch * scales.batch_stride + row * scales.row_stride;
  return __uint_as_float(load_bytes<4>(static_cast<const float*>(scales.data) + index));
}

__device__ inline uint32_t round_pair(FloatType type, float low, float high) {
  return type == FloatType::kFloat16 ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                                     : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ inline uint16_t* address_of(const OutputMatrix& out, int64_t batch, int64_t row,
                                       int64_t column) {
  return static_cast<uint16_t*>(out.data) +
         (batch * out.batch_stride + row * out.row_stride + column * out.column_stride);
}

__device__ inline void store_output(const OutputMatrix& out, int64_t batch, int64_t row,
                                    int64_t column, float value) {
  *address_of(out, batch, row, column) = round_pair(out.type, value, 0);
}

}  // namespace nvfp4
