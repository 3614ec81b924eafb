// One batched product of few tokens. token_ring.cuh divides the work.
#include "sm90/ring/token_ring.cuh"

namespace nvfp4::ring {
namespace {

// Every panel serves all the tokens.
template <bool kLone>
struct DenseJobs : Panels {
  static constexpr bool kMayHaveOneToken = kLone;

  int tokens;

  __device__ bool has_one_token() const { return kLone; }
  __device__ Job next() { return {Panels::next(), 0, kLone ? 1 : tokens}; }
  __device__ int row_of_x(const Job&, int token) const { return token; }
};

// It takes up to kTokens, which is 1, 8 or 16.
template <FloatType kType, int kTokens, bool kCluster, class Rows>
__global__ void __launch_bounds__(kTokens == 1 ? kThreadBound<1> : kMaxThreads, 1)
    linear_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ LinearParams params,
                       const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  using Jobs = DenseJobs<kTokens == 1>;
  const Jobs jobs{Panels(source.partition), layout.tokens};
  if (is_consumer(source) && layout.prefetches_first)
    prefetch_start<Rows>(source, jobs.peek(), kPrefetchStages);
  __syncwarp();
  const TokenRing<kType, (kTokens + 7) / 8, Jobs, kCluster, Rows> ring(source, layout, shared);
  __syncthreads();
  ring.run(params, jobs, !layout.prefetches_first);
}

template <FloatType kType, int kTokens, class Rows = AlignedRows>
void launch_as(const Launch& launch, const LinearParams& p, const Layout& layout,
               cudaStream_t stream) {
  if (layout.paired || layout.splits > 1) {
    launch_dependent<linear_ring_kernel<kType, kTokens, true, Rows>>(launch.shape, stream,
                                                                     launch.source, p, layout);
  } else {
    launch_dependent<linear_ring_kernel<kType, kTokens, false, Rows>>(launch.shape, stream,
                                                                      launch.source, p, layout);
  }
}

template <FloatType kType>
auto launcher_for(int tokens, bool skewed) {
  return skewed        ? launch_as<kType, 1, SkewedRows>
         : tokens == 1 ? launch_as<kType, 1>
         : tokens <= 8 ? launch_as<kType, 8>
                       : launch_as<kType, 16>;
}

// `token_slots` are slabs of the tokens in shared memory. With `share_tokens`, pairs of CTAs share
// their loads of those, where they can.
void launch_call(const LinearParams& p, const Call& call) {
  const auto [warps, stages, splits, workers, token_slots, share_tokens] = call.config<6>();
  const RingConfig ring{warps, stages, splits, workers};
  check_tokens(p.tokens, ring, token_slots);
  const Partition partition = partition_for(p.n, p.batches, ring, true);
  Layout layout{int(p.tokens), ring.warps, ring.splits, token_slots};
  layout.sums_in_slot = p.tokens > 8 && layout.slots > 1;
  require(!layout.sums_in_slot || ring.splits > 1 || partition.panels <= ring.workers,
          "two slots of more than eight tokens need a CTA for every panel");
  const bool skewed = p.tokens == 1 && p.k % 32 != 0;
  Launch launch =
      plan_launch(p.weight, p.n, p.k, p.batches, ring, partition, layout.bytes(), skewed);
  launch.source.early_loads = p.static_weight;
  // The two CTAs of a pair have to want the same tokens, the same number of times.
  layout.paired = share_tokens && p.tokens > 1 && current_device().major < 12 && ring.splits == 1 &&
                  launch.shape.grid.x % 2 == 0 && partition.batch_panels % 2 == 0;
  const int64_t cta_values = p.batches * p.n * p.k / (ring.workers * ring.splits);
  layout.prefetches_first = p.tokens <= 4 && cta_values >= 3 * kStageRows * kMaxSlabK;
  if (layout.paired) launch.shape.cluster = 2;
  const auto launcher = p.x.type == FloatType::kFloat16
                            ? launcher_for<FloatType::kFloat16>(p.tokens, skewed)
                            : launcher_for<FloatType::kBFloat16>(p.tokens, skewed);
  launcher(launch, p, layout, call.stream);
}

const Registered<LinearParams> kRegistered("ring", launch_call);

}  // namespace
}  // namespace nvfp4::ring
