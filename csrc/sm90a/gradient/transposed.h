#pragma once

#include "params.h"

namespace nvfp4 {

// out[tokens, n] = x[tokens, k] x weight[k, n]: the gradient of a layer's input. So `k` counts the
// weight's rows. The only term is `row_scales`, which are those rows'.
struct TransposedParams : LinearParams {};

}  // namespace nvfp4
