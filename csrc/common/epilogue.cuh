// Applying factors and rounding results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/ptx.cuh"
#include "params.h"

namespace nvfp4 {

__device__ inline float read_factor(const Factor& factor) {
  return factor.pointer ? __uint_as_float(load_bytes<4>(factor.pointer)) : factor.value;
}

// Types are a run-time choice here: outputs are few, and it saves many kernels.
__device__ inline float load_float(const void* data, FloatType type, int64_t index) {
  if (type == FloatType::kFloat32) {
    return __uint_as_float(load_bytes<4>(static_cast<const float*>(data) + index));
  }
  const uint32_t bits = load_bytes<2>(static_cast<const uint16_t*>(data) + index);
  return type == FloatType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                     : __uint_as_float(bits << 16);
}

__device__ inline float read_row_value(const RowValues& values, int64_t batch, int64_t row,
                                       float otherwise) {
  if (!values.data) return otherwise;
  return load_float(values.data, values.type,
                    batch * values.batch_stride + row * values.row_stride);
}

__device__ inline uint32_t round_pair(FloatType type, float low, float high) {
  return type == FloatType::kFloat16 ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                                     : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ inline int64_t output_index(const OutputMatrix& out, int64_t batch, int64_t row,
                                       int64_t column) {
  return batch * out.batch_stride + row * out.row_stride + column * out.column_stride;
}

__device__ inline void store_output(const OutputMatrix& out, int64_t batch, int64_t row,
                                    int64_t column, float value) {
  static_cast<uint16_t*>(out.data)[output_index(out, batch, row, column)] =
      round_pair(out.type, value, 0);
}

// What turns the sums of one weight row into outputs.
struct RowEpilogue {
  float scale;
  float bias;

  // `rescale` undoes the decoder's power of two. Rows past the end read nothing.
  __device__ static RowEpilogue load(const LinearParams& p, int64_t batch, int64_t row,
                                     float rescale) {
    if (row >= p.n) return {};
    return {rescale * p.alpha * read_row_value(p.row_scales, batch, row, 1.0f),
            read_row_value(p.bias, batch, row, 0.0f)};
  }

  __device__ void store(const LinearParams& p, int64_t batch, int64_t token, int64_t row,
                        float sum) const {
    float value = fmaf(sum * read_row_value(p.token_scales, batch, token, 1.0f), scale, bias);
    if (p.beta != 0) {
      value += p.beta * load_float(p.out.data, p.out.type, output_index(p.out, batch, token, row));
    }
    store_output(p.out, batch, token, row, value);
  }
};

}  // namespace nvfp4
