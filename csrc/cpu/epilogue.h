// The epilogue (params.h) of one task.
#pragma once

#include <algorithm>
#include <bitset>
#include <cmath>

#include "cpu/instruction_set.h"
#include "cpu/values.h"

namespace nvfp4::cpu {

using TokenSet = std::bitset<kTaskTokens>;  // counted from a task's first

// std::min and std::max keep a NaN that comes first.
inline float gated(const Epilogue& e, float gate, float value) {
  const auto capped = [](float x, float limit) {
    return limit < INFINITY ? limit * std::tanh(x / limit) : x;
  };
  const bool is_soft = e.activation == Activation::kSoftCapped;
  if (!is_soft) gate = std::min(gate, e.gate_clamp);
  value = is_soft ? capped(value, e.clamp) : std::max(std::min(value, e.clamp), -e.clamp);
  const float slope =
      e.activation == Activation::kGeluTanh ? 1.5957691216f + 0.0713548163f * gate * gate : e.slope;
  return (is_soft ? capped(gate, e.gate_clamp) : gate) / (1 + std::exp(-slope * gate)) *
         (value + e.offset);
}

// `sums` has kTaskRows for each token, and is overwritten.
template <class Output>
void store_task(const LinearParams& p, int64_t batch, int64_t token, int tokens,
                const TokenSet& skipped, int64_t row, int rows, float* sums) {
  float scales[kTaskRows], biases[kTaskRows];
  for (int r = 0; r < rows; ++r) {
    scales[r] = p.alpha * value_of(p.row_scales, batch, row + r, 1);
    biases[r] = value_of(p.bias, batch, row + r, 0);
  }
  const int64_t step = p.out.column_stride;
  for (int t = 0; t < tokens; ++t, ++token, sums += kTaskRows) {
    if (skipped[t]) continue;
    Output* out = static_cast<Output*>(p.out.data) + batch * p.out.batch_stride +
                  token * p.out.row_stride + (row >> p.gated) * step;
    const float token_scale = value_of(p.token_scales, batch, token, 1);
    for (int r = 0; r < rows; ++r) sums[r] = sums[r] * (token_scale * scales[r]) + biases[r];
    for (int r = 0; r < rows && p.beta != 0; ++r) sums[r] += p.beta * float(out[r * step]);
    if (p.activation == Activation::kSquaredRelu) {
      for (int r = 0; r < rows; ++r) sums[r] = std::max(sums[r], 0.0f) * std::max(sums[r], 0.0f);
    } else if (p.gated) {
      for (int r = 0; r < rows / 2; ++r) sums[r] = gated(p, sums[2 * r], sums[2 * r + 1]);
    }
    for (int r = 0; r < rows >> p.gated; ++r) out[r * step] = Output(sums[r]);
  }
}

}  // namespace nvfp4::cpu
