// How long a CTA's steps take, in microseconds on an H100. Only the ratios matter: stream-K cuts
// its runs by them, and experts are cut into pieces by them.
#pragma once

#include "params.h"

namespace nvfp4::sm90a {

struct Cost {
  float fixed;
  float per_token;  // of the tile

  NVFP4_ANYWHERE constexpr float operator()(float tokens) const {
    return fixed + per_token * tokens;
  }
};

// A stage takes the longer of these two.
constexpr Cost kDequantizingStage{0.78f, 0.0058f};
constexpr Cost kMultiplyingStage{0.45f, 0.0081f};
constexpr Cost kStore{1.0f, 0.004f};
// A tile's sums, through L2.
constexpr Cost kSend{0.7f, 0.009f};
constexpr Cost kCollect{0.2f, 0.006f};
// The same for narrow tiles.
constexpr Cost kNarrowStage{0.56f, 0.01f};
constexpr Cost kNarrowStore{0.3f, 0.0f};
constexpr Cost kNarrowSend{0.15f, 0.0f};
constexpr Cost kNarrowCollect{0.15f, 0.0f};

}  // namespace nvfp4::sm90a
