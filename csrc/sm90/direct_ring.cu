// Experts with so few tokens in all that a table of their work would take longer than it saves.
//
// The grid's z is a token, which has the CTAs along its x. One warp of each looks up its expert.
// Up to eight tokens of one expert pool their CTAs, which then take even runs of its rows.
// token_ring.cuh divides such a run.
#include "common/experts.cuh"
#include "sm90/token_ring.cuh"

namespace nvfp4 {
namespace {

using namespace ring;

constexpr int kPoolTokens = 8;
constexpr int kPrefetchingWarps = kPrefetchStages * kStageRows / 8;

struct Pool {
  int expert;  // -1 past the last offset
  int token;
  int tokens;
};

// Called by a whole warp. An offset that falls counts as the largest one before it. Every CTA asks
// for the same few lines of L2, so each is asked for once, and a guess may take it from L1.
__device__ Pool own_pool(const ExpertParams& params, bool is_sure) {
  constexpr int kInFlight = 8;
  const int token = blockIdx.z, experts = params.linear.batches;
  int begin = 0;
#pragma unroll 1
  for (int first = 0; first < experts; first += 32 * kInFlight) {
    const int own = first + threadIdx.x % 32;
    int ends[kInFlight] = {}, expert = kMaxExperts, end = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t* offset = params.offsets + own + 32 * i;
      if (own + 32 * i < experts)
        ends[i] = is_sure ? load_afresh<4>(offset) : load_bytes<4>(offset);
    }
#pragma unroll
    for (int i = kInFlight - 1; i >= 0; --i) expert = ends[i] > token ? own + 32 * i : expert;
    expert = __reduce_min_sync(kWholeWarp, expert);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (own + 32 * i < expert) begin = max(begin, ends[i]);
      if (own + 32 * i == expert) end = ends[i];
    }
    if (expert == kMaxExperts) continue;
    begin = __reduce_max_sync(kWholeWarp, begin);
    end = min(__reduce_max_sync(kWholeWarp, end), int(gridDim.z));
    const int start = token - unsigned(token - begin) % kPoolTokens;
    return {expert, start, min(end - start, kPoolTokens)};
  }
  return {-1, token, 1};
}

class alignas(16) PoolJobs {
 public:
  __device__ PoolJobs(const Pool& pool, unsigned octets) : pool_(pool) {
    const unsigned ctas = pool.tokens * gridDim.x,
                   rank = (blockIdx.z - pool.token) * gridDim.x + blockIdx.x;
    // Each busy CTA reads all the pool's tokens, so with many it takes a whole stage at least.
    const bool is_thin = pool.tokens > 2 && octets < 2 * ctas;
    const unsigned share = is_thin ? 2 : octets / ctas, longer = is_thin ? 0 : octets % ctas;
    octet_ = rank * share + min(rank, longer);
    octet_end_ = min(octet_ + share + (rank < longer), octets);
  }

  __device__ bool has_expert() const { return pool_.expert >= 0; }
  __device__ bool done() const { return octet_ >= octet_end_; }
  __device__ int row_of_x(const Job& job, int token) const { return job.token + token; }

  __device__ Job peek() const {
    const Panel panel{pool_.expert, 8 * octet_, min(octet_end_ - octet_, kPanelOctets)};
    return {panel, pool_.token, pool_.tokens};
  }

  __device__ Job next() {
    const Job job = peek();
    octet_ += kPanelOctets;
    return job;
  }

 private:
  Pool pool_;
  int octet_;
  int octet_end_;
};

template <FloatType kType>
__global__ void __launch_bounds__(kThreadBound<1>, 1)
    direct_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ ExpertParams params,
                       const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  auto& found = *(reinterpret_cast<PoolJobs*>(shared + source.stages_offset) - 1);
  const bool is_sure = is_producer(source, 3);
  if (is_sure) {
    prefetch_map(source.codes);
    wait_for_earlier_kernels();
  }
  // The first warps guess from the offsets as they are while earlier kernels still run.
  if (is_sure || warp_index() < kPrefetchingWarps) {
    const PoolJobs jobs(own_pool(params, is_sure), source.partition.batch_octets);
    if (!is_sure && jobs.has_expert()) prefetch_start(source, jobs.peek(), kPrefetchStages);
    __syncwarp();
    if (is_sure && elect_one()) found = jobs;
    __syncwarp();
  }
  const TokenRing<kType, 1> ring(source, layout, shared);
  __syncthreads();

  const LinearParams& p = params.linear;
  const PoolJobs jobs = found;
  if (jobs.has_expert()) return ring.run(p, jobs);
#pragma unroll 1
  for (int column = blockIdx.x * blockDim.x + threadIdx.x; column < p.n >> p.gated;
       column += gridDim.x * blockDim.x)
    store_output(p.out, 0, blockIdx.z, column, 0);
}

void launch_call(const ExpertParams& params, const Call& call) {
  const auto [warps, stages, workers] = call.config<3>();
  const LinearParams& p = params.linear;
  if (p.tokens == 0 || p.n == 0) return;
  check_experts(params);
  const RingConfig ring{warps, stages, 1, workers};
  require(p.tokens <= 65535, "the grid holds at most 65,535 tokens");
  const Layout layout{std::min<int>(p.tokens, kPoolTokens), warps, 1, 2};
  check_tokens(layout.tokens, ring, layout.slots);
  Launch launch =
      plan_launch(p.weight, p.n, p.k, p.batches, ring, partition_for(p.n, 1, ring, false),
                  layout.bytes() + sizeof(PoolJobs));
  launch.shape.grid = dim3(std::max<int>(workers_of(ring) / p.tokens, 1), 1, p.tokens);
  launch.shape.threads += kFactorThreads;
  const auto launcher =
      p.x.type == FloatType::kFloat16
          ? launch_dependent<direct_ring_kernel<FloatType::kFloat16>, Source, ExpertParams, Layout>
          : launch_dependent<direct_ring_kernel<FloatType::kBFloat16>, Source, ExpertParams,
                             Layout>;
  launcher(launch.shape, call.stream, launch.source, params, layout);
}
const Registered<ExpertParams> kRegistered("ring_direct", launch_call);

}  // namespace
}  // namespace nvfp4
