// The epilogue's activations (params.h), on sums that have their scales and their bias.
#pragma once

#include "common/epilogue/values.cuh"

namespace nvfp4 {

constexpr float kLog2E = 1.4426950409f;

// __expf and __fdividef spend more on subnormals than on the rest.
__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float squared_relu(float sum) {
  const float positive = max_keeping_nan(sum, 0);
  return positive * positive;
}

__device__ inline float clipped(float value, float limit) {
  return min_keeping_nan(max_keeping_nan(value, -limit), limit);
}

// Near 0 the exponentials would cancel, so a series serves there.
__device__ inline float tanh_over_argument(float x) {
  const float size = fabsf(x), fall = power_of_two(-2 * kLog2E * size), square = x * x;
  const float series = fmaf(square, fmaf(square, 2.0f / 15, -1.0f / 3), 1);
  return size < 0.15f ? series : (1 - fall) * reciprocal(fmaf(size, fall, size));
}

// Each of these leaves a gate and a value that a plain Gate finishes.
struct HardLimits {
  const Epilogue& e;

  __device__ void operator()(float& gate, float& value) const {
    gate = min_keeping_nan(gate, e.gate_clamp);
    value = clipped(value, e.clamp) + e.offset;
  }
};

// The sigmoid sees the gate uncapped, so the gate's cap goes to the value, as a factor.
struct SoftCaps {
  static constexpr float kSaturated = 0x1p40f;  // stands in for infinity
  const Epilogue& e;

  __device__ void operator()(float& gate, float& value) const {
    gate = clipped(gate, kSaturated);
    value = clipped(value, kSaturated);
    value = fmaf(value, tanh_over_argument(value * reciprocal(e.clamp)), e.offset) *
            tanh_over_argument(gate * reciprocal(e.gate_clamp));
  }
};

// All that comes ahead of the gating. `for_each(body)` calls body(a, b) for the sums of each two
// neighbouring rows.
template <bool kMayLimit, class ForEach>
__device__ __forceinline__ void apply_late_activation(const Epilogue& e, ForEach for_each) {
  if (e.activation == Activation::kSquaredRelu) {
    for_each([](float& a, float& b) { a = squared_relu(a), b = squared_relu(b); });
  } else if (kMayLimit && e.activation == Activation::kSoftCapped) {
    for_each(SoftCaps{e});
  } else if (kMayLimit && e.has_limits) {
    for_each(HardLimits{e});
  }
}

// SiLU and GELU are both the gate times a sigmoid.
class Gate {
 public:
  __device__ explicit Gate(const Epilogue& e)
      : is_gelu_(e.activation == Activation::kGeluTanh),
        slope_(-kLog2E * (is_gelu_ ? 1.5957691216f : e.slope)) {}

  __device__ float operator()(float gate, float value) const {
    const float slope = is_gelu_ ? fmaf(-kLog2E * 0.0713548163f * gate, gate, slope_) : slope_;
    return gate * reciprocal(1 + power_of_two(slope * gate)) * value;
  }

 private:
  bool is_gelu_;
  float slope_;
};

}  // namespace nvfp4
