// How soon L2 gives up a weight's codes.
#pragma once

#include "common/math.h"
#include "params.h"

namespace nvfp4 {

// The operands of PTX's L2::cache_hint, as `createpolicy` makes them.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

constexpr int kLineBytes = 128;

// For codes that one CTA reads once. Otherwise they would push out all that is used again, and
// memory would turn from reading them to writing sums back. But a line that is evicted first seldom
// waits for a second request, so rows have to be whole `units`.
inline Eviction eviction_of_stream(const Fp4Matrix& matrix, int unit = kLineBytes) {
  const bool is_whole = aligned_to(unit, matrix.codes, matrix.row_stride, matrix.batch_stride);
  return is_whole ? Eviction::kFirst : Eviction::kNormal;
}

}  // namespace nvfp4
