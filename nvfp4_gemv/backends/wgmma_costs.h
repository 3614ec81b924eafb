// What the wgmma kernel's steps cost: microseconds on an H100, of which only the ratios matter.
// csrc/sm90a includes this. wgmma_costs.py reads it, and so chooses with no binary at hand.
#pragma once

namespace nvfp4::sm90a {

struct Cost {
  float fixed;
  float per_token;  // of the tile

  constexpr float operator()(int tokens) const { return fixed + per_token * tokens; }
};

// A stage takes the longer of these two.
constexpr Cost kDecodingStage{0.78f, 0.0058f};
constexpr Cost kMultiplyingStage{0.45f, 0.0081f};
constexpr Cost kStore{1.0f, 0.004f};
// A tile's sums, through L2 and within a cluster.
constexpr Cost kSend{0.7f, 0.009f};
constexpr Cost kCollect{0.2f, 0.006f};
constexpr Cost kExchange{0.6f, 0.004f};
// The same for narrow tiles, whose sums go in parcels.
constexpr Cost kNarrowStage{0.56f, 0.01f};
constexpr Cost kNarrowStore{0.3f, 0.0f};
constexpr Cost kNarrowSend{0.15f, 0.0f};
constexpr Cost kNarrowCollect{0.15f, 0.0f};

}  // namespace nvfp4::sm90a
