// One batched product on the wide kernel (kernel.cuh), by stream-K.
#include "sm90a/schedule/dense.cuh"
#include "sm90a/wide/kernel.cuh"
#include "sm90a/wide/variants.h"

namespace nvfp4::sm90a {

void launch_stream_k(const LinearParams& p, const WgmmaConfig& config, const Call& call) {
  const StreamKSchedule schedule(make_problem(p, config),
                                 call.workspace(stream_k_bytes(config.tile_tokens)));
  launch_schedule<OrderedReader>(schedule, config, call.stream);
}

}  // namespace nvfp4::sm90a
