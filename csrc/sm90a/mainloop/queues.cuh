// The wgmma kernels' shared memory: a header, the weight's stages, the tokens' slots, and the sums
// that the other CTAs of a split send.
#pragma once

#include "sm90a/schedule/tile_walk.cuh"

namespace nvfp4::sm90a {

struct Slots {
  int weights;
  int tokens;
  int lead;  // of the weight's Pipe
  int token_bytes;
  int weight_bytes = sizeof(WeightStage);
};

struct Queues {
  Barriers& barriers;
  Pipe weights;
  Pipe tokens;
  float4* received;
};

// Called by every thread, ahead of a barrier. The counts are of the threads that fill a slot.
template <class Schedule>
__device__ Queues open_queues(const Slots& slots, int scale_copiers, int token_writers) {
  uint8_t* memory = kept_shared(tile_memory);
  auto& barriers = *reinterpret_cast<Barriers*>(memory);
  uint8_t* weights = kept_shared(tile_memory + kHeaderBytes<Schedule>);
  uint8_t* tokens = weights + slots.weights * slots.weight_bytes;
  barriers.weights.init(slots.weights, scale_copiers + 1, kConsumers);
  barriers.tokens.init(slots.tokens, token_writers, kConsumerWarps);
  barriers.inbox.open();
  return {barriers,
          {barriers.weights, weights, slots.weight_bytes, slots.weights, slots.lead},
          {barriers.tokens, tokens, slots.token_bytes, slots.tokens},
          reinterpret_cast<float4*>(tokens + slots.tokens * slots.token_bytes)};
}

}  // namespace nvfp4::sm90a
