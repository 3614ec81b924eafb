#pragma once

namespace nvfp4 {

// The shape of a TMA ring (ring.cuh).
struct RingConfig {
  int warps = 16;   // consumers, from 1 to 16; a slab is 128 k for each
  int stages = 4;   // from 2 to 8, or as many of them as fit
  int splits = 1;   // CTAs that share a panel's K, up to 8
  int workers = 0;  // CTAs, or clusters of `splits`, that run at once; 0 is one for each SM
};

}  // namespace nvfp4
