// One product's variants have a source each, so that they compile side by side.
#pragma once

#include "params.h"
#include "sm90a/mainloop/config.h"

namespace nvfp4::sm90a {

void launch_stream_k(const LinearParams& p, const WgmmaConfig& config, const Call& call);
void launch_shuffled(const LinearParams& p, const WgmmaConfig& config, const Call& call);

// How many clusters of `size` CTAs the current device runs at once. A cluster cannot span two
// groups of SMs, and those differ from one GPU to the next.
int cluster_capacity(int size);

}  // namespace nvfp4::sm90a
