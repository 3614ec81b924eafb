// Experts with so few tokens in all that a table of their work would take longer than it saves.
//
// The grid's z is a run of 32 tokens. Up to eight neighbours with one expert are a pool. The CTAs
// along x go evenly to the run's pools, and a pool's take even runs of its expert's rows, which
// token_ring.cuh divides. One warp of each CTA works that out from the offsets.
#include "common/work/experts.cuh"
#include "sm90/ring/token_ring.cuh"

namespace nvfp4::ring {
namespace {

constexpr int kRunTokens = 32;
constexpr int kPoolTokens = 8;
constexpr int kWindow = 256;
constexpr int kPrefetchingWarps = kPrefetchStages * kStageRows / 8;

// A warp's view of the offsets, a window at a time. Every CTA asks for the same few lines of L2, so
// each line is asked for once, and a guess may take it from L1.
class Offsets {
 public:
  __device__ Offsets(const ExpertParams& params, bool is_guess)
      : data_(params.offsets), experts_(params.linear.batches), is_guess_(is_guess) {}

  // A bit for each token of this run at which an expert ends. An offset that falls adds a needless
  // one, which only cuts a pool in two.
  __device__ uint32_t ends_from(int first_token) {
    uint32_t bits = 0;
#pragma unroll 1
    for (int first = (experts_ - 1) / kWindow * kWindow; first >= 0; first -= kWindow) {
      load(first);
#pragma unroll
      for (unsigned end : ends_) bits |= end - first_token < 32 ? 1u << (end - first_token) : 0;
    }
    return __reduce_or_sync(kWholeWarp, bits);
  }

  // The first whose offset is past the token, or -1. It follows `ends_from`.
  __device__ int expert_of(int token) {
#pragma unroll 1
    for (int first = 0;; load(first)) {
      unsigned expert = ~0u;
#pragma unroll
      for (int i = kWindow / 32 - 1; i >= 0; --i)
        expert = ends_[i] > token ? first + 32 * i + threadIdx.x % 32 : expert;
      expert = __reduce_min_sync(kWholeWarp, expert);
      first += kWindow;
      if (int(expert) >= 0 || first >= experts_) return expert;
    }
  }

  // This follows `expert_of`, and leaves the first window if there is no other.
  __device__ void write_to(int (&window)[kWindow]) const {
#pragma unroll
    for (int i = 0; i < kWindow / 32; ++i) window[32 * i + threadIdx.x % 32] = ends_[i];
  }

  // Whether one window holds them all, and is as `write_to` left it by the time `await` returns.
  template <class Await>
  __device__ bool match(const int (&window)[kWindow], Await await) {
    if (experts_ <= kWindow) load(0);
    await();
    if (experts_ > kWindow) return false;
    bool is_same = true;
#pragma unroll
    for (int i = 0; i < kWindow / 32; ++i) is_same &= window[32 * i + threadIdx.x % 32] == ends_[i];
    return __all_sync(kWholeWarp, is_same);
  }

 private:
  __device__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kWindow / 32; ++i) {
      const int expert = first + 32 * i + threadIdx.x % 32;
      ends_[i] = 0;
      if (expert < experts_)
        ends_[i] = is_guess_ ? load_bytes<4>(data_ + expert) : load_afresh<4>(data_ + expert);
    }
  }

  const int32_t* data_;
  int experts_;
  bool is_guess_;
  int ends_[kWindow / 32];
};

class alignas(16) PoolJobs {
 public:
  static constexpr bool kMayHaveOneToken = true;

  // Called by a whole warp, whose lanes stand for the run's tokens.
  __device__ PoolJobs(Offsets& offsets, int all_tokens, unsigned octets) {
    const int lane = threadIdx.x % 32, first_token = blockIdx.z * kRunTokens;
    const int tokens = min(all_tokens - first_token, kRunTokens);
    const uint32_t starts = (offsets.ends_from(first_token) | 0x01010101) & ~0u >> (32 - tokens);
    const unsigned pools = __popc(starts), pool = __popc(starts & ~0u >> (31 - lane)) - 1;
    const unsigned share = gridDim.x / pools, more = gridDim.x % pools;
    const unsigned ctas = share + (pool < more), rank = blockIdx.x - pool * share - min(pool, more);
    const uint32_t own = __ballot_sync(kWholeWarp, lane < tokens && rank < ctas);
    const int first = __ffs(own) - 1;
    token_ = first_token + first;
    tokens_ = __popc(own);
    expert_ = offsets.expert_of(token_);
    // Each busy CTA reads all the pool's tokens, so with many it takes a whole stage at least.
    const bool is_thin = tokens_ > 2 && octets < 2 * ctas;
    const unsigned run = is_thin ? 2 : octets / ctas, longer = is_thin ? 0 : octets % ctas;
    const unsigned begin = rank * run + min(rank, longer);
    octet_ = __shfl_sync(kWholeWarp, begin, first);
    octet_end_ = __shfl_sync(kWholeWarp, min(begin + run + (rank < longer), octets), first);
  }

  __device__ bool has_expert() const { return expert_ >= 0; }
  __device__ bool has_one_token() const { return tokens_ == 1; }
  __device__ bool done() const { return octet_ >= octet_end_; }
  __device__ int row_of_x(const Job& job, int token) const { return job.token + token; }

  __device__ Job peek() const {
    return {{expert_, 8 * octet_, min(octet_end_ - octet_, kPanelOctets)}, token_, tokens_};
  }

  __device__ Job next() {
    const Job job = peek();
    octet_ += kPanelOctets;
    return job;
  }

  // For tokens past the last offset. Every thread calls it.
  __device__ void store_zeros(const LinearParams& p) const {
    const int end = min(8 * int64_t(octet_end_), p.n) >> p.gated;
#pragma unroll 1
    for (int token = token_; token < token_ + tokens_; ++token) {
#pragma unroll 1
      for (int column = (8 * octet_ >> p.gated) + threadIdx.x; column < end; column += blockDim.x)
        store_output(p.out, 0, token, column, 0);
    }
  }

 private:
  int expert_;
  int token_;
  int tokens_;
  int octet_;
  int octet_end_;
};

// It lies just ahead of the stages.
struct Finding {
  PoolJobs jobs;
  int offsets[kWindow];  // from which they were guessed
};

// Called by every thread, ahead of a barrier. The first warps guess from the offsets as they are
// while earlier kernels still run, and prefetch. The last then only has to find them unchanged.
__device__ void find_jobs(const Source& source, const ExpertParams& params, Finding& found) {
  const bool is_sure = is_producer(source, kProducers - 1);
  if (!is_sure && warp_index() >= kPrefetchingWarps) return;
  Offsets offsets(params, !is_sure);
  if (is_sure) {
    prefetch_map(source.codes);
    wait_for_earlier_kernels();
    if (offsets.match(found.offsets, [] { sync_threads(1, 64); })) return;
  }
  const PoolJobs jobs(offsets, params.linear.tokens, source.partition.batch_octets);
  const bool tells = warp_index() == kPrefetchingWarps - 1;
  if ((is_sure || tells) && elect_one()) found.jobs = jobs;
  __syncwarp();
  if (tells) {
    offsets.write_to(found.offsets);
    arrive_among_threads(1, 64);
  }
  if (!is_sure && jobs.has_expert()) prefetch_start(source, jobs.peek(), kPrefetchStages);
  __syncwarp();
}

template <FloatType kType>
__global__ void __launch_bounds__(kThreadBound<1>, 1)
    direct_ring_kernel(const __grid_constant__ Source source,
                       const __grid_constant__ ExpertParams params,
                       const __grid_constant__ Layout layout) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  auto& found = *(reinterpret_cast<Finding*>(shared + source.stages_offset) - 1);
  find_jobs(source, params, found);
  const TokenRing<kType, 1, PoolJobs> ring(source, layout, shared);
  __syncthreads();

  const PoolJobs jobs = found.jobs;
  if (jobs.has_expert()) return ring.run(params.linear, jobs);
  jobs.store_zeros(params.linear);
}

void launch_call(const ExpertParams& params, const Call& call) {
  const auto [warps, stages, workers] = call.config<3>();
  const LinearParams& p = params.linear;
  check_experts(params);
  const RingConfig ring{warps, stages, 1, workers};
  const int runs = ceil_div(p.tokens, kRunTokens);
  require(runs <= 65535, "too many tokens for the grid");
  const Layout layout{std::min<int>(p.tokens, kPoolTokens), warps, 1, 2};
  check_tokens(layout.tokens, ring, layout.slots);
  Launch launch = plan_launch(p.weight, p.n, p.k, p.batches, ring,
                              partition_for(p.n, 1, ring, false), layout.bytes() + sizeof(Finding));
  launch.shape.grid = dim3(std::max(workers / runs, kRunTokens), 1, runs);
  const auto launcher =
      p.x.type == FloatType::kFloat16
          ? launch_dependent<direct_ring_kernel<FloatType::kFloat16>, Source, ExpertParams, Layout>
          : launch_dependent<direct_ring_kernel<FloatType::kBFloat16>, Source, ExpertParams,
                             Layout>;
  launcher(launch.shape, call.stream, launch.source, params, layout);
}
const Registered<ExpertParams> kRegistered("ring_direct", launch_call);

}  // namespace
}  // namespace nvfp4::ring
