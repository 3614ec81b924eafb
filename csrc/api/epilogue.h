// Python's Epilogue (nvfp4_gemv/core/epilogue.py) as one argument of an operator.
//
// A schema has no structs, so it lists the fields, and `Stack` gathers them again.
#pragma once

#include "api/operators.h"

namespace nvfp4::api {

struct EpilogueArguments {
  static constexpr char kSchema[] =
      "Tensor(a!) out, float alpha, Tensor? row_scales, Tensor? token_scales, Tensor? bias, "
      "float beta, bool gated, int activation, float clamp, float gate_clamp, float slope, "
      "float offset";

  Stack& stack;
  Tensor out = stack.take<Tensor>();
  double alpha = stack.take<double>();
  MaybeTensor row_scales = stack.take<MaybeTensor>();
  MaybeTensor token_scales = stack.take<MaybeTensor>();
  MaybeTensor bias = stack.take<MaybeTensor>();
  double beta = stack.take<double>();
  bool gated = stack.take<bool>();
  int64_t activation = stack.take<int64_t>();
  double clamp = stack.take<double>();
  double gate_clamp = stack.take<double>();
  double slope = stack.take<double>();
  double offset = stack.take<double>();

  // `p` has its sizes and its output already.
  template <class Params>
  Params added_to(Params p) const {
    p.has_limits = clamp < INFINITY || gate_clamp < INFINITY || offset != 0;
    require(gated ? beta == 0 : !p.has_limits && slope == 1,
            "a gate has no beta, and limits and a slope need a gate");
    p.alpha = float(alpha);
    p.row_scales = api::row_scales(row_scales, p.n, p.batches, out);
    p.token_scales = api::row_scales(token_scales, p.tokens, p.batches, out);
    p.bias = row_values(bias, p.n, p.batches, out);
    p.beta = float(beta);
    p.activation = Activation(activation);
    p.clamp = float(clamp);
    p.gate_clamp = float(gate_clamp);
    p.slope = float(slope);
    p.offset = float(offset);
    return p;
  }
};

template <>
inline EpilogueArguments Stack::take() {
  return {*this};
}

}  // namespace nvfp4::api
