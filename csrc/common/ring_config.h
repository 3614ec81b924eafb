#pragma once

namespace nvfp4 {

// The shape of a TMA ring (ring.cuh).
struct RingConfig {
  int warps = 16;  // consumers, from 1 to 16; a slab is 128 k for each
  int stages = 4;  // from 2 to 8, or as many of them as fit
  int ctas_per_sm = 1;
};

}  // namespace nvfp4
