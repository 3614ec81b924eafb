// Applying factors and rounding results.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/math.h"
#include "common/ptx.cuh"
#include "params.h"

namespace nvfp4 {

__device__ inline void prefetch_factor(const Factor& factor) {
  if (factor.pointer && threadIdx.x == 0) prefetch_to_l2(factor.pointer);
}

__device__ inline float read_factor(const Factor& factor) {
  return factor.pointer ? __uint_as_float(load_bytes<4>(factor.pointer)) : factor.value;
}

// Types are a run-time choice here: outputs are few, and it saves many kernels.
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

__device__ inline int64_t output_index(const OutputMatrix& out, int64_t batch, int64_t row,
                                       int64_t column) {
  return batch * out.batch_stride + row * out.row_stride + column * out.column_stride;
}

__device__ inline void store_output(const OutputMatrix& out, int64_t batch, int64_t row,
                                    int64_t column, float value) {
  static_cast<uint16_t*>(out.data)[output_index(out, batch, row, column)] =
      round_pair(out.type, value, 0);
}

__device__ inline float squared_relu(float value) { return value < 0 ? 0 : value * value; }

// Whether two neighbouring rows' outputs make an aligned word that needs no loads.
__host__ __device__ inline bool has_pairs_of_rows(const LinearParams& p) {
  return p.is_by_row() && p.out.column_stride == 1 && aligned_to(4, p.out.data) &&
         aligned_to(2, p.out.batch_stride, p.out.row_stride, p.n);
}

// A thread's outputs, counted from its first token and its first weight row.
class Outputs {
 public:
  __device__ Outputs(const Epilogue& epilogue, int64_t batch, int64_t token, int64_t row)
      : out_(epilogue.out),
        is_gelu_(epilogue.activation == Activation::kGeluTanh),
        first_(static_cast<uint16_t*>(out_.data) +
               output_index(out_, batch, token, row >> epilogue.gated)) {}

  __device__ void store(int token, int column, float value, bool wanted) const {
    const uint16_t bits = round_pair(out_.type, value, 0);
    if (wanted) first_[token * out_.row_stride + column * out_.column_stride] = bits;
  }

  __device__ void store_gated(int token, int row, float gate, float value, bool wanted) const {
    // Both are the gate times a sigmoid.
    const float argument = is_gelu_ ? gate * fmaf(0.0713548163f * gate, gate, 1.5957691216f) : gate;
    store(token, row / 2, __fdividef(gate, 1 + __expf(-argument)) * value, wanted);
  }

  // For whole warps, in which the next row's value is kLanes lanes on.
  template <int kLanes>
  __device__ void store_gated(int token, int row, float own, bool wanted) const {
    store_gated(token, row, own, __shfl_down_sync(kWholeWarp, own, kLanes),
                wanted && threadIdx.x / kLanes % 2 == 0);
  }

 private:
  const OutputMatrix& out_;
  bool is_gelu_;
  uint16_t* first_;
};

// What turns the sums of one weight row into outputs.
struct RowEpilogue {
  float scale;
  float bias;

  // As loaded. Nothing waits for the loads until `finish`.
  struct Raw {
    float scale;
    uint32_t bias;
  };

  __device__ static void prefetch(const LinearParams& p, int64_t batch, int64_t row) {
    if (row >= p.n) return;
    if (p.row_scales.data) prefetch_to_l2(row_value_at(p.row_scales, batch, row));
    if (p.bias.data) prefetch_to_l2(row_value_at(p.bias, batch, row));
  }

  // Rows past the end read nothing.
  __device__ static Raw load(const LinearParams& p, int64_t batch, int64_t row) {
    Raw raw{};
    if (row < p.n) {
      raw.scale = read_scale(p.row_scales, batch, row);
      if (p.bias.data) raw.bias = load_bits(row_value_at(p.bias, batch, row), p.bias.type);
    }
    return raw;
  }

  // `rescale` undoes the decoder's power of two.
  __device__ static RowEpilogue finish(const Epilogue& p, const Raw& raw, float rescale) {
    return {rescale * p.alpha * raw.scale, float_of(raw.bias, p.bias.type)};
  }

  // All there is to do where the epilogue is_by_row().
  __device__ float apply(float sum) const { return fmaf(sum, scale, bias); }

  __device__ void store(const Epilogue& p, int64_t batch, int64_t token, int64_t row,
                        float sum) const {
    float value = apply(sum * read_scale(p.token_scales, batch, token));
    if (p.beta != 0) {
      const void* old = element_at(p.out.data, p.out.type, output_index(p.out, batch, token, row));
      value += p.beta * float_of(load_bytes<2>(old), p.out.type);
    }
    if (p.activation == Activation::kSquaredRelu) value = squared_relu(value);
    store_output(p.out, batch, token, row, value);
  }
};

}  // namespace nvfp4
