// Products that take their tokens one at a time, for every GPU (single_tokens.cuh).
#pragma once

#include "params.h"

namespace nvfp4 {

// A whole mixture. `first` has a row of output for each pair of a token and an id, in their own
// order, and `second` reads those as x, and has a row of output for each token.
struct MixtureParams {
  LinearParams first;
  LinearParams second;
  Routing routing;  // only its ids
  DenseMatrix weights;
};

}  // namespace nvfp4
