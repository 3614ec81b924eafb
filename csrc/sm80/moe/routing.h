// An MoE layer's way from tokens to rows sorted by expert, and back.
#pragma once

#include "sm80/convert/tokens.h"

namespace nvfp4 {

// Optional: a value for each token, which goes along with it.
struct SortedScales {
  const float* of_tokens;
  float* of_rows;
};

// Writes the routing's offsets and places, and copies each pair's token to its compact row.
void sort_tokens(const Tokens& tokens, const Routing& routing, int experts, void* rows,
                 const SortedScales& scales, cudaStream_t stream);

// Compact out[token] = the sum of weights[token, i] * rows[places[token, i]], over places >= 0.
void weighted_sums(const Tokens& rows, const int32_t* places, const DenseMatrix& weights,
                   int64_t tokens, int top_k, void* out, cudaStream_t stream);

}  // namespace nvfp4
