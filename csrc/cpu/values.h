// Floats of a type that is chosen at run time.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Half.h>

#include "params.h"

namespace nvfp4::cpu {

// Calls `body` with a value of that type.
template <class Body>
void with_type(FloatType type, Body body) {
  if (type == FloatType::kBFloat16) return body(torch::headeronly::BFloat16{});
  if (type == FloatType::kFloat16) return body(torch::headeronly::Half{});
  body(float{});
}

inline float scale_of(uint8_t byte) {
  using Scale = torch::headeronly::Float8_e4m3fn;
  return Scale(byte, Scale::from_bits());
}

inline float value_of(const RowValues& values, int64_t batch, int64_t row, float otherwise) {
  if (!values.data) return otherwise;
  with_type(values.type, [&](auto zero) {
    otherwise = static_cast<const decltype(zero)*>(
        values.data)[batch * values.batch_stride + row * values.row_stride];
  });
  return otherwise;
}

}  // namespace nvfp4::cpu
