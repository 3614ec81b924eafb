// The warp-specialised wgmma kernel.
//
// A CTA owns a tile of 128 weight rows by up to 256 tokens. One warpgroup produces (producers.cuh);
// two consume 64 rows each (mainloop.cuh). Clusters are persistent, and take Works in turn from a
// schedule. Within a cluster, two CTAs of neighbouring rows may share each load of x. Where tiles
// are too few to fill the GPU, several CTAs split each one's K, and a cluster takes only one Work.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "sm90a/producers.cuh"
#include "sm90a/tile_output.cuh"

namespace nvfp4::sm90a {

template <class Schedule, class Body>
__device__ void for_each_tile(const Schedule& schedule, const Teamwork& team, Body body) {
  const int clusters = gridDim.x / team.cluster_size();
#pragma unroll 1
  for (int index = blockIdx.x / team.cluster_size(); index < schedule.size(); index += clusters) {
    body(Tile(schedule[index], team));
  }
}

template <class Schedule>
__device__ void produce(const Schedule& schedule, const Teamwork& team, int warp, Pipe weights,
                        Pipe tokens) {
  WaitOnce wait(warp == 0 || !schedule.static_weight());
  if (warp >= 2) {
    for_each_tile(schedule, team, [&](const Tile& tile) { copy_scales(tile, weights, wait); });
    wait_for_own_copies();
  } else if (warp == 1) {
    if (elect_one())
      for_each_tile(schedule, team, [&](const Tile& tile) { copy_codes(tile, weights, wait); });
  } else if (elect_one()) {
    for_each_tile(schedule, team, [&](const Tile& tile) { copy_tokens(tile, team, tokens, wait); });
  }
}

template <FloatType kType, int kTokens, class Schedule>
__device__ void consume(const Schedule& schedule, const Teamwork& team, const Pipe& weights,
                        const Pipe& tokens, float4* scratch) {
  Mainloop<kType, kTokens> mainloop(team, weights, tokens);
  bool first = true;
  for_each_tile(schedule, team, [&](const Tile& tile) {
    if (first) {
      const LinearParams& p = tile.problem->params;
      if (!(team.config.flags & 2))
        prefetch_rows(p.weight, tile.batch, tile.row, min(kTileRows, int(p.n) - tile.row),
                      tile.k_begin, min(tile.k_end, int(p.k)), kConsumers);
      wait_for_earlier_kernels();
      first = false;
    }
    const TileOutput output(tile, HalfDecoder<kType>::kRescale);
    float sums[kTokens / 2];
    mainloop.multiply(tile, sums);
    if (team.config.splits == 1) {
      store_tile(tile, output, sums);
    } else {
      reduce_and_store(output, team, sums, scratch);
    }
  });
}

template <FloatType kType, int kTokens, class Schedule>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_kernel(const __grid_constant__ Schedule schedule, const __grid_constant__ Teamwork team) {
  extern __shared__ __align__(1024) uint8_t tile_memory[];
  let_next_kernel_start();
  auto& barriers = *reinterpret_cast<Barriers*>(tile_memory);
  uint8_t* stages = tile_memory + sizeof(Barriers);
  const int weight_stages = team.config.weight_stages;
  barriers.weights.init(weight_stages, kScaleCopiers + 1, kConsumerWarps);
  barriers.tokens.init(team.token_slots, 1, kConsumerWarps * team.config.sharers);
  const Pipe weights(barriers.weights, stages, sizeof(WeightStage), weight_stages);
  const Pipe tokens(barriers.tokens, stages + weight_stages * sizeof(WeightStage),
                    steps_per_slot(kTokens) * step_bytes(kTokens), team.token_slots);
  if (team.config.sharers == 1) {
    __syncthreads();
  } else {
    cluster_arrive();
    cluster_wait();
  }

  const int warp = warp_index();
  if (warp >= kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    produce(schedule, team, warp - kConsumerWarps, weights, tokens);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume<kType, kTokens>(schedule, team, weights, tokens, reinterpret_cast<float4*>(stages));
    // The others may still read this CTA's sums, or arrive at its barriers.
    if (team.cluster_size() > 1) {
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
      cluster_wait();
    }
  }
}

template <FloatType kType, int kTokens, class Schedule>
void launch_tiles(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                  cudaStream_t stream) {
  require(config.splits >= 1 && (config.sharers == 1 || config.sharers == 2) &&
              config.splits * config.sharers <= kMaxCluster && works <= 1 << 27,
          "invalid configuration for the wgmma kernel");
  const int bytes = current_device().shared_bytes_per_cta;
  const int room = bytes - sizeof(Barriers) - config.weight_stages * sizeof(WeightStage);
  const Teamwork team{config,
                      std::min(kMaxSlots, room / (steps_per_slot(kTokens) * step_bytes(kTokens)))};
  const unsigned cluster = team.cluster_size();
  const int64_t clusters =
      config.splits > 1 ? works : std::min<int64_t>(works, wgmma_cluster_capacity(cluster));
  launch_dependent<wgmma_kernel<kType, kTokens, Schedule>>(
      {unsigned(clusters * cluster), kThreads, bytes, cluster}, stream, schedule, team);
}

// Runs `works` Works of a schedule, with the kernel for the configuration's tile.
template <FloatType kType, class Schedule>
void launch_schedule(const Schedule& schedule, int64_t works, const WgmmaConfig& config,
                     cudaStream_t stream) {
  switch (config.tile_tokens) {
    case 32:
      return launch_tiles<kType, 32>(schedule, works, config, stream);
    case 64:
      return launch_tiles<kType, 64>(schedule, works, config, stream);
    case 96:
      return launch_tiles<kType, 96>(schedule, works, config, stream);
    case 128:
      return launch_tiles<kType, 128>(schedule, works, config, stream);
    case 160:
      return launch_tiles<kType, 160>(schedule, works, config, stream);
    case 192:
      return launch_tiles<kType, 192>(schedule, works, config, stream);
    case 256:
      return launch_tiles<kType, 256>(schedule, works, config, stream);
    default:
      throw std::invalid_argument("the wgmma kernel has no tile of that many tokens");
  }
}

}  // namespace nvfp4::sm90a
